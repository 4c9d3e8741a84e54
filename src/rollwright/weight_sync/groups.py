"""Rank 0 of a collective group whose other ranks are servers. It is apart from the learner's own groups."""

import base64
import ctypes
import secrets
import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from rollwright.core.errors import EngineDown


class ProcessGroup(ABC):
    """`connect` and `broadcast` return only once the servers have been asked to do their part, and have done it."""

    invitation: dict[str, Any]
    """What a server needs to join."""

    def __init__(self, size: int, device: torch.device, peer_url: str, seconds: float) -> None:
        self.name = f"weights-{secrets.token_hex(8)}"  # a server remembers the names of a dead learner's groups
        self._size, self._device, self._timeout = size, device, timedelta(seconds=seconds)
        self._open(peer_url)

    @abstractmethod
    def _open(self, peer_url: str) -> None: ...

    @abstractmethod
    def connect(self) -> None: ...

    @abstractmethod
    def broadcast(self, tensors: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """Free the device of a broadcast that nobody will receive."""


class TorchGroup(ProcessGroup):
    """For SGLang and LMDeploy, which make a group as `torch.distributed` does."""

    _backend: Any = None

    def _open(self, peer_url: str) -> None:
        peer = urlsplit(peer_url)
        family, _, _, _, place = socket.getaddrinfo(peer.hostname, peer.port or 80, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(place)  # this sends nothing, and shows which of our addresses faces the server
            address = probe.getsockname()[0]
        listener = socket.create_server((address, 0), family=family)  # the store's own would listen on all of them
        port = listener.getsockname()[1]
        self._store = c10d.TCPStore(
            address, port, self._size, True, self._timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self.invitation = {
            "master_address": address,
            "master_port": port,
            "world_size": self._size,
            "group_name": self.name,
            "backend": "nccl" if self._device.type == "cuda" else "gloo",
        }

    def connect(self) -> None:
        store: c10d.Store = self._store
        for prefix in (self.name, f"{self.name}/", f"{self._device.type}/"):  # the server's, then torch's two
            store = c10d.PrefixStore(prefix, store)
        if self._device.type == "cuda":
            options = c10d.ProcessGroupNCCL.Options()
            options._timeout = self._timeout
            self._backend = c10d.ProcessGroupNCCL(store, 0, self._size, options)
        else:
            self._backend = c10d.ProcessGroupGloo(store, 0, self._size, self._timeout)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        for work in [self._backend.broadcast(tensor, 0) for tensor in tensors]:
            work.wait()
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def abort(self) -> None:
        if self._backend is not None:
            self._backend.abort()


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


_NCCL_TYPES = {torch.uint8: 1, torch.int32: 2, torch.int64: 4, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
_NCCL_SUM = 0


class NcclGroup(ProcessGroup):
    """For vLLM, which calls NCCL itself. The library is the one that torch has loaded."""

    def _open(self, peer_url: str) -> None:
        self._library, self._id, self._comm = ctypes.CDLL("libnccl.so.2"), _UniqueId(), ctypes.c_void_p()
        self._call("ncclGetUniqueId", ctypes.byref(self._id))
        self.invitation = {"nccl_unique_id_b64": base64.b64encode(bytes(self._id)).decode(), "world_size": self._size}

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
        for tensor in tensors:
            data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
            how = _NCCL_TYPES[tensor.dtype], root_or_operation, self._comm, ctypes.c_void_p(stream.cuda_stream)
            self._call(collective, data, data, count, *how)
        stream.synchronize()

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise EngineDown(f"{function} failed with status {status}. NCCL_DEBUG=WARN shows why.")
