"""A sequence's routes: as an array, or as a handle to pieces that lie in a store."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

Routes = NDArray[np.integer[Any]]
"""[tokens, routers, top_k]: the experts that each token went through, in the smallest type."""


class RouteStore(Protocol):
    """It keeps an array for as long as some process holds its key. Store and keys can be sent to another process."""

    def put(self, routes: Routes) -> object: ...

    def get(self, keys: Sequence[object]) -> list[Routes]:
        """Raises `RoutesLost` if one is gone, and `RunError` if it does not arrive in time."""


@dataclass(frozen=True, eq=False)
class RoutesPiece:
    """All that can be known of one stored array without fetching it."""

    key: object
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    digests: NDArray[np.uint64] = field(repr=False)

    @classmethod
    def of(cls, routes: Routes, key: object) -> Self:
        return cls(key, routes.shape, routes.dtype, route_digests(routes))

    def __deepcopy__(self, memo: object) -> Self:
        """A piece never changes, and a store may not know how to count a copy of its key."""
        return self


@dataclass(frozen=True, eq=False)
class RoutesHandle:
    store: RouteStore
    pieces: tuple[RoutesPiece, ...]

    @classmethod
    def of(cls, routes: Routes, store: RouteStore) -> Self:
        return cls(store, (RoutesPiece.of(routes, store.put(routes)),))

    def __len__(self) -> int:
        return sum(piece.shape[0] for piece in self.pieces)


AnyRoutes = Routes | RoutesHandle


def join_routes(*parts: AnyRoutes | None) -> AnyRoutes | None:
    """Join consecutive routes, without fetching any. The result is a handle if any of the parts is one."""
    known = [each for each in parts if each is not None]
    store = next((each.store for each in known if isinstance(each, RoutesHandle)), None)
    if store is None:
        arrays = [each for each in known if not isinstance(each, RoutesHandle)]
        return np.concatenate(arrays) if arrays else None
    handles = [each if isinstance(each, RoutesHandle) else RoutesHandle.of(each, store) for each in known]
    return RoutesHandle(store, tuple(piece for handle in handles for piece in handle.pieces))


def resolve_routes(routes: AnyRoutes | None) -> Routes | None:
    """Fetch a handle's array. That may wait for another node, so an event loop calls it on a thread."""
    if isinstance(routes, RoutesHandle):
        return np.concatenate(routes.store.get([piece.key for piece in routes.pieces]))
    return routes


def route_type(experts: int) -> type[np.integer[Any]]:
    """Return the smallest type that holds the number of any of so many experts."""
    return np.uint8 if experts <= 256 else np.int16


def route_digests(routes: AnyRoutes) -> NDArray[np.uint64]:
    """Return a hash of each token's experts, [tokens], without fetching them."""
    if isinstance(routes, RoutesHandle):
        return np.concatenate([piece.digests for piece in routes.pieces])
    experts = routes.reshape(len(routes), routes.shape[1] * routes.shape[2])
    factors = np.random.PCG64(0).random_raw(experts.shape[1] + 1)
    digests: NDArray[np.uint64] = np.einsum("te,e->t", experts, factors[1:], dtype=np.uint64, casting="unsafe")
    digests += factors[0]
    return digests
