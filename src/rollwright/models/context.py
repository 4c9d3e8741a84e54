"""All that a model reads of one sequence, and when two sequences may share a prefix."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rollwright.types import Ids, Pixels, Routes, Segment


@dataclass(frozen=True, eq=False)
class Context:
    ids: Ids
    pixels: Pixels | None = None
    routes: Routes | None = None
    """To be replayed, for the first `len(routes)` tokens. The others route freely."""

    @classmethod
    def to_score(cls, segment: Segment) -> "Context":
        """The tokens that must be read to score a segment: those before its last trained one."""
        end = np.flatnonzero(segment.mask)[-1]
        return cls(segment.ids[:end], segment.pixels, None if segment.routes is None else segment.routes[:end])

    @cached_property
    def keys(self) -> NDArray[np.uint64]:
        """[tokens]. Two sequences compute the same for as long as their keys are equal; equal ids are not enough."""
        keys = self.ids.astype(np.uint64)
        if self.pixels is not None:
            keys[self.pixels.places] = int(self.pixels.digest[:16], 16)
        if self.routes is not None and len(self.routes):
            experts = self.routes.reshape(len(self.routes), -1)
            factors = np.random.PCG64(0).random_raw(experts.shape[1] + 1)
            keys[: len(experts)] += np.einsum("te,e->t", experts, factors[1:], dtype=np.uint64, casting="unsafe")
            keys[: len(experts)] += factors[0]
        return keys
