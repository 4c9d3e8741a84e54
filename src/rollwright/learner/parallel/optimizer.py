"""AdamW on one rank's part of each weight."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from rollwright.learner.config import OptimConfig
from rollwright.learner.optimizer import FILE_BYTES, Optimizer
from rollwright.learner.parallel.ranks import Ranks
from rollwright.models.weights import local, whole, write_tensors


class ShardedOptimizer(Optimizer):
    """Masters, gradients and moments are plain tensors, on the device or offloaded to the CPU.

    A checkpoint holds whole tensors, which the ranks take turns to write. So any number of ranks can read it.
    """

    def __init__(
        self, model: nn.Module, config: OptimConfig, value_head: nn.Module | None, ranks: Ranks, home: torch.device
    ) -> None:
        self._ranks, self._home, self._is_fsdp = ranks, home, isinstance(model, FSDPModule)
        super().__init__(model, config, value_head)

    @torch.no_grad()
    def collect(self) -> None:
        """Move a backward pass's gradients to the masters.

        The weights keep no gradient, which transformers' tensor parallelism would sum over the ranks again.
        """
        for name, weight in self._weights.items():
            if (grad := weight.grad) is not None:
                if isinstance(grad, DTensor) and isinstance(weight, DTensor) and grad.placements != weight.placements:
                    grad = grad.redistribute(placements=weight.placements)
                # FSDP takes the mean, and the losses are shares of one sum.
                is_mean = self._is_fsdp and isinstance(weight, DTensor)
                factor = dist.get_world_size(self._ranks.summing) if is_mean else 1
                self._gradient(name).add_(local(grad).to(self._home), alpha=factor)
                weight.grad = None

    def whole(self, name: str, part: Tensor) -> Tensor:
        """Join the ranks' parts of a weight's master, moment or gradient. It is a collective."""
        weight = self._weights[name]
        if not isinstance(weight, DTensor):
            return part
        layout: dict[str, Any] = {"shape": weight.shape, "stride": weight.stride()}
        return whole(DTensor.from_local(part.to(weight.device), weight.device_mesh, weight.placements, **layout))

    def save(self, folder: Path) -> None:
        held: dict[str, Tensor] = {}
        sizes = [0] * self._ranks.sizes.ranks
        names = (f"state-{self._ranks.rank}-{number}.safetensors" for number in count())
        with ThreadPoolExecutor(1) as background:  # or the others would wait in the next gather for each write
            writing = background.submit(lambda: None)
            for key, part in self._state().items():
                tensor = self.whole(key.partition("/")[2], part) if part.ndim else part
                writer = sizes.index(min(sizes))
                sizes[writer] += tensor.nbytes
                if writer == self._ranks.rank:
                    held[key] = tensor.cpu()
                if sum(each.nbytes for each in held.values()) >= FILE_BYTES:
                    writing.result()
                    writing, held = background.submit(write_tensors, folder / next(names), held), {}
            writing.result()
        write_tensors(folder / next(names), held)

    def _master_of(self, weight: Tensor) -> Tensor:
        return local(weight).to(self._home, torch.float32, copy=True)

    def _part_of(self, name: str, tensor: Tensor) -> Tensor:
        weight = self._weights[name]
        if not isinstance(weight, DTensor) or not tensor.ndim:
            return tensor
        mesh = weight.device_mesh
        if not all(type(each) in (Shard, Replicate) for each in weight.placements):
            return distribute_tensor(tensor, mesh, weight.placements, src_data_rank=None).to_local()
        for axis, placement in enumerate(weight.placements):  # a view, so only this rank's pages of the file are read
            if isinstance(placement, Shard):
                length = tensor.shape[placement.dim]
                size = math.ceil(length / mesh.size(axis))
                start = min(length, size * mesh.get_local_rank(axis))
                tensor = tensor.narrow(placement.dim, start, min(size, length - start))
        return tensor

    def _norm(self) -> Tensor:
        """First sum over the ranks the gradients that FSDP does not manage: of adapters and the value head."""
        device = next(iter(self._weights.values())).device
        squares = torch.zeros((), dtype=torch.float64, device=self._home)
        for name, weight in self._weights.items():
            grad, parts = self._gradient(name), 1
            if isinstance(weight, DTensor):
                placements = enumerate(weight.placements)
                parts = math.prod(weight.device_mesh.size(dim) for dim, each in placements if not each.is_replicate())
            elif dist.get_world_size(self._ranks.summing) > 1:
                total = grad.to(device)
                dist.all_reduce(total, group=self._ranks.summing)
                grad.copy_(total)
            squares += grad.norm().double().square() * parts / self._ranks.sizes.ranks
        squares = squares.to(device)
        dist.all_reduce(squares)
        return squares.sqrt().float().to(self._home)

    def _gradient(self, name: str) -> Tensor:
        master = self.masters[name]
        if master.grad is None:
            master.grad = torch.zeros_like(master)
        return master.grad
