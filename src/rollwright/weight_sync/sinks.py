"""The two ways to stream: a broadcast to servers on other GPUs, and handles for servers on the learner's own."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import distributed as dist
from torch.multiprocessing.reductions import reduce_tensor

from rollwright.core.errors import EngineDown, RunError
from rollwright.core.protocols import WeightSink
from rollwright.engines.config import EngineConfig
from rollwright.engines.servers.client import Call, Client, Server
from rollwright.engines.servers.processes import Running
from rollwright.engines.servers.spec import ServerSpec
from rollwright.weight_sync.groups import ProcessGroup
from rollwright.weight_sync.wires import WIRES, Bucket, Handle, Wire


@dataclass
class _Sink:
    """After a failure a server may hold part of the weights, and must be started again."""

    checkpoint_layout: ClassVar[bool] = True
    key: str
    wire: Wire
    servers: Sequence[Server]
    seconds: float

    def _tell(self, calls: Sequence[Call]) -> None:
        for call in calls:
            self._together([call] * len(self.servers))

    def _together(self, calls: Sequence[Call], *own_part: Callable[[], None]) -> None:
        """A call to each server, beside a collective that would wait for ever for one that has failed."""
        posts = [_in_thread(partial(_post, *each, self.seconds)) for each in zip(self.servers, calls, strict=True)]
        done, late = wait([*posts, *map(_in_thread, own_part)], self.seconds, FIRST_EXCEPTION)
        for future in done:
            if isinstance(error := future.exception(), RunError):
                raise error
            if error is not None:
                raise EngineDown(f"Streaming weights failed at {calls[0].path}: {error}") from error
        if late:
            raise EngineDown(f"Streaming weights stood still at {calls[0].path} for {self.seconds:g} s.")


@dataclass
class BroadcastSink(_Sink):
    """Rank 0 sends each bucket once, to all the servers' GPUs."""

    _group: ProcessGroup | None = None

    def write(self, rank: int, buckets: Iterator[Bucket]) -> None:
        try:
            if rank == 0:
                self._send(buckets)
        except RunError:
            if self._group is not None:
                _in_thread(self._group.abort)  # which can itself hang
            self._group = None
            _exhaust(buckets)
            raise
        _exhaust(buckets)

    def _send(self, buckets: Iterator[Bucket]) -> None:
        for number, bucket in enumerate(buckets):
            tensors = [tensor.contiguous() for tensor in bucket.values()]
            device = tensors[0].device
            _synchronize(device)
            group = self._group or self._connect(device)
            if number == 0:
                self._tell(self.wire.begin)
            calls = [self.wire.receive(group, bucket)] * len(self.servers)
            self._together(calls, partial(_on, device, partial(group.broadcast, tensors)))
        self._tell(self.wire.end(self._group))

    def _connect(self, device: torch.device) -> ProcessGroup:
        *firsts, size = accumulate((server.gpus for server in self.servers), initial=1)
        self._group = group = self.wire.group(size, device, self.servers[0].url, self.seconds)
        self._together([self.wire.join(group, first) for first in firsts], partial(_on, device, group.connect))
        return group


@dataclass
class SharingSink(_Sink):
    """CUDA IPC. Each rank lends its copy of a bucket to the server on its GPU, and rank 0 makes the calls."""

    def write(self, rank: int, buckets: Iterator[Bucket]) -> None:
        failure: RunError | None = None
        wanted = {gpu for server in self.servers for gpu in server.gpu_ids}
        for number, bucket in enumerate(buckets):
            if failure is not None:
                continue
            tensors = [tensor.detach().contiguous() for tensor in bucket.values()]
            _synchronize(tensors[0].device)
            # Exactly one handle for each reader: memory that was lent is not freed until it has been read.
            gpu = gpu_of(tensors[0].device)
            lent = dict(_gather((gpu, [lend(tensor) for tensor in tensors if gpu in wanted])))
            failure = self._first_rank(rank, partial(self._share, bucket, lent, is_first=number == 0))
        failure = failure or self._first_rank(rank, partial(self._tell, self.wire.end(None)))
        if torch.cuda.is_initialized():
            torch.cuda.ipc_collect()
        if failure is not None:
            raise failure

    def _share(self, bucket: Bucket, lent: dict[str, list[Handle]], *, is_first: bool) -> None:
        if alone := [server.url for server in self.servers if not lent.keys() >= set(server.gpu_ids or [""])]:
            raise RunError(f"The server at {alone[0]} has a GPU that no rank of the learner is on.")
        if is_first:
            self._tell([*self.wire.prepare_sharing, *self.wire.begin])
        self._together([self.wire.share(bucket, {gpu: lent[gpu] for gpu in each.gpu_ids}) for each in self.servers])

    def _first_rank(self, rank: int, work: Callable[[], None]) -> RunError | None:
        """The others wait for it, holding their tensors, and hear how it went."""
        failure = None
        if rank == 0:
            try:
                work()
            except RunError as error:
                failure = error
        heard: RunError | None = _gather(failure)[0]
        return heard


def gpu_of(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def lend(tensor: torch.Tensor) -> Handle:
    handle: Handle = reduce_tensor(tensor)
    return handle


def _gather(own: object) -> list[Any]:
    if not dist.is_initialized():
        return [own]
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    return gathered


def _exhaust(buckets: Iterator[Bucket]) -> None:
    """The ranks gather each bucket together."""
    for _ in buckets:
        pass


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _on(device: torch.device, work: Callable[[], None]) -> None:
    if device.type == "cuda":  # each thread has a current device of its own
        torch.cuda.set_device(device)
    work()


def _post(server: Server, call: Call, seconds: float) -> None:
    async def post() -> None:
        client = Client()
        try:
            await client.post(server, call, seconds)
        finally:
            await client.close()

    asyncio.run(post())


def _in_thread(work: Callable[[], None]) -> Future[None]:
    """Not an executor's thread, which the interpreter would wait for at its exit."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            work()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    return future


def stream_sink(config: EngineConfig, spec: ServerSpec, replicas: Sequence[Any]) -> WeightSink | None:
    """For these replicas as they are `running` now, so ask anew for each publication. None if there is no stream."""
    if spec.device != "cuda" or not replicas:
        return None
    lives: list[Running] = [replica.running for replica in replicas]
    kind = SharingSink if spec.colocated else BroadcastSink
    servers = [server for running in lives for server in running.servers]
    return kind("+".join(running.life for running in lives), WIRES[config.name], servers, config.start_timeout)
