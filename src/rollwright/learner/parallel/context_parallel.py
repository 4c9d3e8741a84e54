"""Split a micro-batch's tokens over ranks, as DeepSpeed-Ulysses does (Jacobs et al. 2023, arXiv:2309.14509).

Each rank holds an equal run of the flat tokens. For attention they trade those for all the tokens of some heads, so any
kernel serves unchanged, and the load is even whatever the spans' lengths.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from rollwright.models.attention import Attend
from rollwright.models.language_model import PackedInputs


@dataclass(frozen=True)
class TokenShare:
    group: dist.ProcessGroup
    total: int
    """Tokens on all the ranks, without the padding that evens them out."""

    @property
    def size(self) -> int:
        return -(-self.total // self.group.size())

    @property
    def start(self) -> int:
        return self.group.rank() * self.size

    def of(self, flat: PackedInputs) -> PackedInputs:
        own = np.minimum(np.arange(self.start, self.start + self.size), self.total - 1)
        routes = None if flat.routes is None else flat.routes[own]
        rows = None if flat.feature_rows is None else flat.feature_rows[own]
        return replace(flat, ids=flat.ids[own], positions=flat.positions[..., own], routes=routes, feature_rows=rows)

    def spread(self, attend: Attend) -> Attend:
        ranks = self.group.size()

        def by_head(part: Tensor) -> Tensor:
            """[own tokens, heads, dim] to [all tokens, own heads, dim]. Too few key heads are repeated first."""
            part = part.repeat_interleave(ranks // math.gcd(ranks, part.shape[1]), dim=1)
            return _trade(part.unflatten(1, (ranks, -1)).transpose(0, 1), self.group).flatten(0, 1)[: self.total]

        def across(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            output = attend(by_head(query), by_head(key), by_head(value), scale, window)
            padded = F.pad(output, (0, 0, 0, 0, 0, ranks * self.size - self.total))
            return _trade(padded.unflatten(0, (ranks, -1)), self.group).transpose(0, 1).flatten(1, 2)

        return across

    def joined(self, own: Tensor, places: Tensor, length: int) -> Tensor:
        """Every rank's values in their places. Each rank then has the same loss, and the gradient of its own part."""
        placed = own.new_zeros(length).index_copy(0, places, own)
        dist.all_reduce(total := placed.detach().clone(), group=self.group)
        return placed + (total - placed.detach())


def _trade(parts: Tensor, group: dist.ProcessGroup) -> Tensor:
    """[ranks, ...]: part i goes to rank i, and in its place comes that rank's part for this one."""
    traded: Tensor = _Trade.apply(parts, group)  # type: ignore[no-untyped-call]
    return traded


class _Trade(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, parts = group, parts.contiguous()
        dist.all_to_all_single(traded := torch.empty_like(parts), parts, group=group)
        return traded

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _trade(grads[0], ctx.group), None
