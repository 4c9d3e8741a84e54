"""Weights by CUDA IPC, for servers on the learner's own GPUs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import distributed as dist
from torch.multiprocessing.reductions import reduce_tensor

from rollwright.core.errors import RunError
from rollwright.engines.servers.backend import IpcHandles, ServerBackend
from rollwright.models.weights import Bucket
from rollwright.weight_sync.stream import StreamSink

_HANDLE_ARGUMENT = 7
_CUDA_HANDLE_BYTES = 64


@dataclass
class IpcSink(StreamSink):
    """Each rank lends its copy of a bucket to the server on its GPU, and rank 0 makes the calls."""

    api: ServerBackend
    bare_handles: bool = False
    """Send CUDA's handles without PyTorch's prefix, for a server with an older PyTorch than ours."""

    def write(self, rank: int, buckets: Iterator[Bucket]) -> None:
        wanted = {gpu for server in self.receivers for gpu in server.gpu_ids}
        try:
            for number, bucket in enumerate(buckets):
                tensors = [tensor.detach().contiguous() for tensor in bucket.values()]
                gpu = _finish_work_on(tensors[0].device)
                # Exactly one handle for each reader: memory that was lent is not freed until it has been read.
                own = [reduce_tensor(tensor) for tensor in tensors] if gpu in wanted else []
                own = list(map(_with_bare_handle, own)) if self.bare_handles else own
                handles = dict(_all_gather((gpu, own)))
                _on_rank_zero(rank, partial(self._lend, bucket, handles, is_first=number == 0))
            _on_rank_zero(rank, partial(self.post_to_all, self.api.end(None)))
        finally:
            if torch.cuda.is_initialized():
                torch.cuda.ipc_collect()

    def _lend(self, bucket: Bucket, handles: IpcHandles, *, is_first: bool) -> None:
        for server in self.receivers:
            if not server.gpu_ids or not handles.keys() >= set(server.gpu_ids):
                raise RunError(f"The server at {server.url} has a GPU that no rank of the learner is on.")
        if is_first:
            self.post_to_all([*self.api.prepare_ipc, *self.api.begin])
        by_server = [{gpu: handles[gpu] for gpu in server.gpu_ids} for server in self.receivers]
        self.post_to_each([self.api.open_ipc(bucket, each) for each in by_server])


def _with_bare_handle(shared: Any) -> Any:
    """PyTorch puts its version and the kind of memory before CUDA's handle, and refuses a later version than its own.

    Every release reads CUDA's handle alone. An expandable segment has none, and stays as it is.
    """
    function, arguments = shared
    handle = arguments[_HANDLE_ARGUMENT]
    if handle is None or handle[1:-_CUDA_HANDLE_BYTES] != b"c":
        return shared
    return function, (*arguments[:_HANDLE_ARGUMENT], handle[2:], *arguments[_HANDLE_ARGUMENT + 1 :])


def _finish_work_on(device: torch.device) -> str:
    """Wait until the GPU's tensors are complete, and return its UUID."""
    torch.cuda.synchronize(device)
    return str(torch.cuda.get_device_properties(device).uuid)


def _on_rank_zero(rank: int, work: Callable[[], None]) -> None:
    """The other ranks wait for it, holding their tensors. If it fails, all of them raise."""
    failure = None
    if rank == 0:
        try:
            work()
        except RunError as error:
            failure = error
    failure = _all_gather(failure)[0]
    if failure is not None:
        raise failure


def _all_gather(own: object) -> list[Any]:
    if not dist.is_initialized():
        return [own]
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    return gathered
