"""All that a model reads of one sequence, and when two sequences may share a prefix."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rollwright.core.routes import AnyRoutes, Routes, resolve_routes, route_digests
from rollwright.core.types import Ids, Pixels, Segment


@dataclass(frozen=True, eq=False)
class Context:
    ids: Ids
    pixels: Pixels | None = None
    routes: Routes | None = None
    """To be replayed, for the first `len(routes)` tokens. The others route freely."""

    @classmethod
    def to_score(cls, segment: Segment) -> "Context":
        """The tokens that must be read to score a segment: those before its last trained one."""
        end, routes = _end(segment), resolve_routes(segment.routes)
        return cls(segment.ids[:end], segment.pixels, None if routes is None else routes[:end])

    @cached_property
    def keys(self) -> NDArray[np.uint64]:
        """[tokens]. Two sequences compute the same for as long as their keys are equal; equal ids are not enough."""
        return _keys(self.ids, self.pixels, self.routes)


def keys_to_score(segment: Segment) -> NDArray[np.uint64]:
    """The keys of `Context.to_score(segment)`, for which no handle is resolved."""
    return _keys(segment.ids, segment.pixels, segment.routes)[: _end(segment)]


def _end(segment: Segment) -> int:
    return int(np.flatnonzero(segment.mask)[-1])


def _keys(ids: Ids, pixels: Pixels | None, routes: AnyRoutes | None) -> NDArray[np.uint64]:
    keys = ids.astype(np.uint64)
    if pixels is not None:
        keys[pixels.places] = int(pixels.digest[:16], 16)
    if routes is not None:
        keys[: len(routes)] += route_digests(routes)
    return keys
