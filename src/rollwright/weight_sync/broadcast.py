"""Weights by an NCCL or gloo broadcast, for engines on other devices than the learner's."""

import asyncio
import base64
import ctypes
import secrets
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from itertools import accumulate
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from rollwright.core.errors import EngineDown, RunError
from rollwright.models.weights import Bucket
from rollwright.runtime.threads import in_thread, start_thread
from rollwright.weight_sync.stream import StreamSink

_NCCL_TYPES = {torch.uint8: 1, torch.int32: 2, torch.int64: 4, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
_NCCL_SUM = 0


@dataclass
class BroadcastSink(StreamSink):
    """The learner's rank 0 sends each bucket once, to a group of itself and all the receivers' devices."""

    by_gloo: bool = False
    """Use gloo even between GPUs. It is slower, but the two ends need not have the same NCCL."""
    _group: "TorchGroup | NcclGroup | None" = field(default=None, init=False)
    _name: str = field(default="", init=False)

    def write(self, rank: int, buckets: Iterator[Bucket]) -> None:
        if rank != 0:
            return
        try:
            for number, bucket in enumerate(buckets):
                tensors = [tensor.contiguous() for tensor in bucket.values()]
                device = tensors[0].device
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
                group = self._group or self._connect(device)
                if number == 0:
                    self.post_to_all(self.api.begin)
                posts = [self.api.receive(self._name, bucket)] * len(self.receivers)
                self.post_to_each(posts, partial(_in_thread, device, partial(group.broadcast, tensors)))
            self.post_to_all(self.api.end(self._name))
        except RunError:
            if self._group is not None:  # or all later work on this GPU would queue behind the broadcast
                start_thread(self._group.abort)  # which can itself hang
            self._group = None
            raise

    def _connect(self, device: torch.device) -> "TorchGroup | NcclGroup":
        *first_ranks, size = accumulate((receiver.gpus for receiver in self.receivers), initial=1)
        self._name = f"weights-{secrets.token_hex(8)}"  # a server remembers the names of a dead learner's groups
        if self.api.calls_nccl_itself:
            self._group = NcclGroup(size, device)
        else:
            backend = "nccl" if device.type == "cuda" and not self.by_gloo else "gloo"
            self._group = TorchGroup.open(self._name, size, backend, device, self.receivers[0].url, self.seconds)
        posts = [self.api.join(self._group.info, first) for first in first_ranks]
        self.post_to_each(posts, partial(_in_thread, device, self._group.connect))
        return self._group


async def _in_thread(device: torch.device, collective: Callable[[], None]) -> None:
    """Run a collective on a daemon thread, so that one that hangs cannot keep the process alive."""

    def run() -> None:
        if device.type == "cuda":  # each thread has a current device of its own
            torch.cuda.set_device(device)
        collective()

    await asyncio.wrap_future(in_thread(run))


class TorchGroup:
    """One rank of a group that is made as `torch.distributed` makes one, apart from the learner's own groups."""

    def __init__(self, info: Mapping[str, Any], store: c10d.Store, device: torch.device, seconds: float) -> None:
        """`info` is what a rank needs in order to join. On every rank but 0, it has the rank as `rank_offset`."""
        self.info, self._store, self._device = info, store, device
        self._rank, self._timeout = info.get("rank_offset", 0), timedelta(seconds=seconds)
        self._backend: Any = None

    @classmethod
    def open(
        cls, name: str, size: int, backend: str, device: torch.device, peer_url: str, seconds: float
    ) -> "TorchGroup":
        """Make rank 0, which listens on the address that faces the peer."""
        peer = urlsplit(peer_url)
        family, *_, peer_address = socket.getaddrinfo(peer.hostname, peer.port or 80, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(peer_address)  # this sends nothing
            address = probe.getsockname()[0]
        store = open_store(address, seconds)
        info = {
            "master_address": address,
            "master_port": store.port,
            "world_size": size,
            "group_name": name,
            "backend": backend,
        }
        return cls(info, store, device, seconds)

    def connect(self) -> None:
        """Join the group. Like `broadcast`, it returns once every rank has made the call."""
        name, size, store = self.info["group_name"], self.info["world_size"], self._store
        is_nccl = self.info["backend"] == "nccl"
        for prefix in (name, f"{name}/", "cuda/" if is_nccl else "cpu/"):  # the server's, then torch's two
            store = c10d.PrefixStore(prefix, store)
        if is_nccl:
            options = c10d.ProcessGroupNCCL.Options()
            options._timeout = self._timeout
            self._backend = c10d.ProcessGroupNCCL(store, self._rank, size, options)
        else:
            self._backend = c10d.ProcessGroupGloo(store, self._rank, size, self._timeout)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Send these tensors from rank 0, and fill them on the other ranks."""
        works = [self._backend.broadcast(tensor, 0) for tensor in tensors]
        for work in works:
            work.wait()
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def abort(self) -> None:
        if self._backend is not None:
            self._backend.abort()


def open_store(address: str, seconds: float) -> c10d.TCPStore:
    """Start a group's store on a free port of this address alone. By itself PyTorch would listen on all of them."""
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port, timeout = listener.getsockname()[1], timedelta(seconds=seconds)
    return c10d.TCPStore(address, port, None, True, timeout, False, master_listen_fd=listener.detach(), use_libuv=False)


def join_store(address: str, port: int, seconds: float) -> c10d.TCPStore:
    return c10d.TCPStore(address, port, None, False, timedelta(seconds=seconds), use_libuv=False)


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class NcclGroup:
    """Rank 0 of a group whose other ranks call NCCL directly. The library is the one that torch has loaded."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._size, self._device = size, device
        self._library, self._id, self._comm = ctypes.CDLL("libnccl.so.2"), _UniqueId(), ctypes.c_void_p()
        self._call("ncclGetUniqueId", ctypes.byref(self._id))
        self.info = {"nccl_unique_id_b64": base64.b64encode(bytes(self._id)).decode(), "world_size": size}

    def connect(self) -> None:
        self._call("ncclCommInitRank", ctypes.byref(self._comm), self._size, self._id, 0)
        self._run("ncclAllReduce", [torch.zeros(1, device=self._device)], _NCCL_SUM)  # vLLM's ranks begin with one

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        self._run("ncclBroadcast", tensors, 0)

    def abort(self) -> None:
        if self._comm:
            self._library.ncclCommAbort(self._comm)

    def _run(self, collective: str, tensors: Sequence[Tensor], root_or_operation: int) -> None:
        stream = torch.cuda.current_stream(self._device)
        handle = ctypes.c_void_p(stream.cuda_stream)
        for tensor in tensors:
            data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
            self._call(collective, data, data, count, _NCCL_TYPES[tensor.dtype], root_or_operation, self._comm, handle)
        stream.synchronize()

    def _call(self, function: str, *arguments: object) -> None:
        status = getattr(self._library, function)(*arguments)
        if status:
            raise EngineDown(f"{function} failed with status {status}. NCCL_DEBUG=WARN shows why.")
