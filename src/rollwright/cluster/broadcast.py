"""Stream weights from the learner's first rank to built-in engines, by gloo or NCCL."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import ray
import torch
import torch.distributed as dist
from ray.exceptions import RayError
from torch import Tensor
from torch._C._distributed_c10d import TCPStore

from rollwright.cluster.rendezvous import join_store, open_store
from rollwright.core.errors import EngineDown

Manifest = Sequence[tuple[str, torch.Size, torch.dtype]]


@dataclass(frozen=True)
class ProcessGroup:
    """It stands apart from the learner's own process group. The sender is its rank 0."""

    backend: Any
    device: torch.device

    @classmethod
    def form(cls, store: TCPStore, rank: int, size: int, device: torch.device, timeout: float) -> Self:
        kind: Any = getattr(dist, "ProcessGroupNCCL" if device.type == "cuda" else "ProcessGroupGloo")
        return cls(kind(store, rank, size, timedelta(seconds=timeout)), device)

    @classmethod
    def join(cls, address: str, port: int, rank: int, size: int, device: torch.device, timeout: float) -> Self:
        return cls.form(join_store(address, port, timeout), rank, size, device, timeout)

    def send(self, bucket: Mapping[str, Tensor]) -> None:
        for tensor in bucket.values():
            self.backend.broadcast(tensor.contiguous(), 0).wait()

    def receive(self, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
        for name, shape, dtype in manifest:
            self.backend.broadcast(tensor := torch.empty(shape, dtype=dtype, device=self.device), 0).wait()
            yield name, tensor


@dataclass
class BroadcastSink:
    key: str
    engines: Sequence[Any]
    """Ray's handles."""
    address: str
    timeout: float
    checkpoint_layout: bool = False
    _group: ProcessGroup | None = None

    def write(self, rank: int, buckets: Iterator[Mapping[str, Tensor]]) -> None:
        try:
            if rank == 0:  # an engine that is dead by now would be waited for until the timeout
                ray.get([engine.ping.remote() for engine in self.engines], timeout=self.timeout)
            for bucket in buckets:
                if rank == 0:
                    group = self._group = self._group or self._form(next(iter(bucket.values())).device)
                    manifest = [(name, tensor.shape, tensor.dtype) for name, tensor in bucket.items()]
                    received = [engine.call.remote("receive", manifest) for engine in self.engines]
                    group.send(bucket)
                    ray.get(received, timeout=self.timeout)
        except RayError as error:
            if self._group is not None and self._group.device.type == "cuda":
                self._group.backend.abort()  # or all later work on this GPU queues behind the broadcast
            raise EngineDown(f"An engine did not take its weights: {type(error).__name__}.") from None

    def _form(self, device: torch.device) -> ProcessGroup:
        store, size = open_store(self.address, self.timeout), 1 + len(self.engines)
        joined = [
            engine.call.remote("join", self.address, store.port, rank, size, self.timeout)
            for rank, engine in enumerate(self.engines, 1)
        ]
        group = ProcessGroup.form(store, 0, size, device, self.timeout)
        ray.get(joined, timeout=self.timeout)
        return group
