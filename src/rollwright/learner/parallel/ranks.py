"""Who is who among the learner's ranks."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist

from rollwright.models.config import Parallelism


@dataclass(frozen=True)
class Ranks:
    """Ranks are numbered by data share, then by context share, then by tensor share."""

    sizes: Parallelism
    rank: int
    data: dist.ProcessGroup
    """One rank of each share of the batch. It carries Python objects."""
    context: dist.ProcessGroup | None
    summing: dist.ProcessGroup
    """Those whose gradients of a replicated weight add up to the whole."""

    @classmethod
    def form(cls, sizes: Parallelism) -> Self:
        """A collective."""
        grid = torch.arange(sizes.ranks).view(sizes.shares, sizes.cp, sizes.tp)

        def own_of(rows: torch.Tensor, backend: str | None = None) -> Any:
            return dist.new_subgroups_by_enumeration(rows.tolist(), backend=backend)[0]

        context = own_of(grid.transpose(1, 2).flatten(0, 1)) if sizes.cp > 1 else None
        return cls(sizes, dist.get_rank(), own_of(grid.flatten(1).T, "gloo"), context, own_of(grid.flatten(0, 1).T))

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.data.size()
        dist.all_gather_object(values, value, self.data)
        return values
