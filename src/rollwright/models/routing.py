"""Record the experts that a mixture-of-experts model chooses, and make it choose them again (R3).

Routers differ in how they score experts and weigh their outputs, but all choose with `topk`. Only that call is
replaced, so each router's own formula gives the gate values, and it still gets a gradient.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rollwright.core.routes import Routes
from rollwright.models.parts import experts_per_token, layers_in

FREE = -1
"""In place of an expert's number: the router chooses."""


@dataclass(frozen=True)
class RouteShape:
    routers: int
    top_k: int
    experts: int


@dataclass
class Routing:
    """One forward pass's routes. It goes to the layers as an argument, so a recomputed layer finds it again."""

    shape: RouteShape
    forced: Tensor | None
    """[tokens, routers, top_k]."""
    _used: dict[int, Tensor] = field(default_factory=dict)
    _own: dict[int, Tensor] = field(default_factory=dict)

    def choose(self, router: int, own: Tensor) -> Tensor:
        """Return the experts to use, given the router's `own` choice. They are sorted, so that equal sets are equal."""
        own = used = own.sort(-1).values
        if self.forced is not None:
            forced = self.forced[:, router]
            used = torch.where(forced == FREE, own, forced.to(own.dtype))
        self._own[router], self._used[router] = own, used
        return used

    @property
    def is_complete(self) -> bool:
        """Whether every router was seen to choose."""
        return len(self._used) == self.shape.routers

    def used(self) -> Routes:
        kind = np.uint8 if self.shape.experts <= 256 else np.int16
        return self._stacked(self._used).to(torch.int16).cpu().numpy().astype(kind)

    def differed(self) -> Tensor | None:
        """Return for each token the share of routers that would have chosen otherwise, or None if none was forced."""
        if self.forced is None:
            return None
        return (self._stacked(self._used) != self._stacked(self._own)).any(-1).float().mean(-1)

    def _stacked(self, chosen: dict[int, Tensor]) -> Tensor:
        return torch.stack([chosen[router] for router in range(self.shape.routers)], dim=1)


_routing: ContextVar[Routing | None] = ContextVar("routing", default=None)


def intercept_routers(decoder: nn.Module) -> RouteShape | None:
    """Make a view's layers take a `routing` argument. None if it has no routers of a known kind."""
    layers = layers_in(decoder)
    routers: list[Any] = [module for layer in layers for module in layer.modules() if _sizes(module)]
    sizes: set[Any] = {_sizes(router) for router in routers}
    if len(sizes) != 1:
        return None
    for layer in layers:  # a partial, unlike a closure, is copied with its module, so a view of a view calls its own
        layer.forward = partial(_layer_forward, layer)
    for index, router in enumerate(routers):
        router.forward = partial(_router_forward, router, index)
    return RouteShape(len(routers), *sizes.pop())


def _sizes(module: Any) -> tuple[int, int] | None:
    """Return how many experts a router chooses, and of how many. Any other module gives None."""
    top_k, experts = getattr(module, "top_k", None), getattr(module, "num_experts", None)
    if top_k is None and type(module).__name__.endswith("Router") and hasattr(module, "config"):
        top_k, experts = experts_per_token(module.config), getattr(module.config, "num_experts", None)
    if isinstance(top_k, int) and isinstance(experts, int) and not hasattr(module, "experts"):
        return top_k, experts
    return None


def _layer_forward(layer: nn.Module, /, *args: Any, routing: Routing | None = None, **kwargs: Any) -> Any:
    token = _routing.set(routing)
    try:
        return type(layer).forward(layer, *args, **kwargs)
    finally:
        _routing.reset(token)


def _router_forward(router: nn.Module, index: int, /, *args: Any, **kwargs: Any) -> Any:
    with _ReplayTopK(_routing.get(), index):
        return type(router).forward(router, *args, **kwargs)


class _ReplayTopK(TorchFunctionMode):
    def __init__(self, routing: Routing | None, router: int) -> None:
        self._routing, self._router = routing, router

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if self._routing is None or func not in (torch.topk, Tensor.topk):
            return result
        scores, shape = args[0], self._routing.shape
        if (scores.shape[1:], result.indices.shape[1:]) != ((shape.experts,), (shape.top_k,)):
            return result  # DeepSeek first chooses groups of experts
        experts = self._routing.choose(self._router, result.indices)
        return torch.return_types.topk((scores.gather(1, experts), experts))
