"""Split a micro-batch's tokens over ranks, as DeepSpeed-Ulysses does (Jacobs et al. 2023, arXiv:2309.14509).

Each rank holds an equal run of the flat tokens. For attention they trade those for all the tokens of some heads, so any
kernel serves unchanged, and the load is even whatever the spans' lengths.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single, wait_tensor
from torch.nn import functional as F

from rollwright.models.attention import Attend
from rollwright.models.blockwise import Scoring
from rollwright.models.language_model import PackedInputs


@dataclass(frozen=True)
class TokenShare:
    """This rank's run of a micro-batch's flat tokens."""

    group: dist.ProcessGroup
    total: int
    """Tokens on all the ranks, without the padding that evens them out."""

    @property
    def size(self) -> int:
        return math.ceil(self.total / self.group.size())

    @property
    def start(self) -> int:
        return self.group.rank() * self.size

    def of(self, flat: PackedInputs) -> PackedInputs:
        own = np.minimum(np.arange(self.start, self.start + self.size), self.total - 1)
        routes = None if flat.routes is None else flat.routes[own]
        rows = None if flat.feature_rows is None else flat.feature_rows[own]
        is_long = None if flat.is_long is None else flat.is_long[own]
        return PackedInputs(flat.ids[own], flat.positions[..., own], routes, flat.images, rows, is_long)

    def spread(self, attend: Attend) -> Attend:
        """Return attention that takes and gives this rank's tokens, and lets them see all the others."""
        ranks = self.group.size()

        def by_head(part: Tensor) -> Tensor:
            """[own tokens, heads, dim] to [all tokens, own heads, dim]. Too few key heads are repeated first."""
            part = part.repeat_interleave(ranks // math.gcd(ranks, part.shape[1]), dim=1)
            received = self._all_to_all(part.unflatten(1, (ranks, -1)).transpose(0, 1))
            return received.flatten(0, 1)[: self.total]

        def across(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            if scoring.sinks is not None:
                scoring = replace(scoring, sinks=scoring.sinks.chunk(ranks)[self.group.rank()])
            output = attend(by_head(query), by_head(key), by_head(value), scoring)
            padded = F.pad(output, (0, 0, 0, 0, 0, ranks * self.size - self.total))
            return self._all_to_all(padded.unflatten(0, (ranks, -1))).transpose(0, 1).flatten(1, 2)

        return across

    def joined(self, own: Tensor, places: Tensor, length: int) -> Tensor:
        """Put every rank's values in their places. Each rank then has the whole loss, and its own part's gradient."""
        placed = own.new_zeros(length).index_copy(0, places, own)
        total = placed.detach().clone()
        dist.all_reduce(total, group=self.group)
        return placed + (total - placed.detach())

    def _all_to_all(self, parts: Tensor) -> Tensor:
        """Send part i of [ranks, ...] to rank i, and put that rank's part for this one in its place."""
        received: Tensor = wait_tensor(all_to_all_single(parts.contiguous(), None, None, self.group))
        return received
