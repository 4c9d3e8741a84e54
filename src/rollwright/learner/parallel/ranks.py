"""This process's place among the learner's ranks, and the process groups that it belongs to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import torch.distributed as dist

from rollwright.models.config import Parallelism

Gather = Callable[[Any], list[Any]]
"""From this rank's value to those of all the shares of the batch."""


@dataclass(frozen=True)
class Ranks:
    """Ranks are numbered by data share, then by context share, then by tensor share. The default is a lone rank."""

    sizes: Parallelism = field(default_factory=Parallelism)
    rank: int = 0
    data: dist.ProcessGroup | None = None
    """One rank of each share of the batch. It carries Python objects."""
    context: dist.ProcessGroup | None = None
    summing: dist.ProcessGroup | None = None
    """The ranks whose gradients of a replicated weight add up to the whole."""

    @classmethod
    def form(cls, sizes: Parallelism) -> Self:
        """Make the process groups. It is a collective."""
        grid = torch.arange(sizes.ranks).view(sizes.shares, sizes.cp, sizes.tp)

        def own_group(rows: torch.Tensor, backend: str | None = None) -> Any:
            return dist.new_subgroups_by_enumeration(rows.tolist(), backend=backend)[0]

        context = own_group(grid.transpose(1, 2).flatten(0, 1)) if sizes.cp > 1 else None
        data = own_group(grid.flatten(1).T, "gloo")
        return cls(sizes, dist.get_rank(), data, context, summing=own_group(grid.flatten(0, 1).T))

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.sizes.shares
        if self.data is not None:
            dist.all_gather_object(values, value, self.data)
        return values
