"""Record the experts that a mixture-of-experts model chooses, and make it choose them again (R3).

Routers differ in how they score experts and weigh their outputs, but all choose with `topk`. Only that call is
replaced, so each router's own formula gives the gate values, and it still gets a gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rollwright.core.routes import Routes, route_type
from rollwright.models.parts import experts_per_token, layers_in

FREE = -1
"""In place of an expert's number: the router chooses."""


@dataclass(frozen=True)
class RouteShape:
    routers: int
    top_k: int
    experts: int


@dataclass
class _Choice:
    """One router's part of a pass. It does not know which router, so that all layers can share their compiled code."""

    shape: RouteShape
    forced: Tensor | None
    """[tokens, top_k], as are the others."""
    own: Tensor | None = None
    used: Tensor | None = None

    def choose(self, own: Tensor) -> Tensor:
        """Return the experts to use, given the router's `own` choice. They are sorted, so that equal sets are equal."""
        self.own = self.used = own.sort(-1).values
        if self.forced is not None:
            self.used = torch.where(self.forced == FREE, self.own, self.forced.to(own.dtype))
        return self.used


@dataclass
class Routing:
    """One forward pass's routes. It goes to the layers as an argument, so a recomputed layer finds it again."""

    shape: RouteShape
    forced: Tensor | None
    """[tokens, routers, top_k]."""
    _choices: dict[int, _Choice] = field(default_factory=dict)

    @property
    def is_complete(self) -> bool:
        """Whether every router was seen to choose."""
        return sum(each.used is not None for each in self._choices.values()) == self.shape.routers

    def chosen(self) -> Tensor:
        """Return the experts that were used, [tokens, routers, top_k], without waiting for the device."""
        return self._stacked("used")

    def used(self) -> Routes:
        return self.chosen().to(torch.int16).cpu().numpy().astype(route_type(self.shape.experts))

    def differed(self) -> Tensor | None:
        """Return for each token the share of routers that would have chosen otherwise, or None if none was forced."""
        if self.forced is None:
            return None
        return (self.chosen() != self._stacked("own")).any(-1).float().mean(-1)

    def choice_of(self, router: int) -> _Choice:
        if router not in self._choices:
            forced = self.forced
            if forced is not None:  # a copy, since a slice's place in the whole would tell the routers apart
                forced = forced[:, router].clone(memory_format=torch.contiguous_format)
            self._choices[router] = _Choice(self.shape, forced)
        return self._choices[router]

    def _stacked(self, name: str) -> Tensor:
        return torch.stack([getattr(self._choices[router], name) for router in range(self.shape.routers)], dim=1)


def intercept_routers(decoder: nn.Module) -> RouteShape | None:
    """Make a view's layers take a `routing` argument. None if it has no routers of a known kind."""
    layers: list[Any] = layers_in(decoder)
    routers: list[Any] = [module for layer in layers for module in layer.modules() if _sizes(module)]
    sizes: set[Any] = {_sizes(router) for router in routers}
    if len(sizes) != 1:
        return None
    for layer in layers:  # a partial, unlike a closure, is copied with its module, so a view of a view calls its own
        layer.forward = partial(_layer_forward, layer)
        layer.numbered_routers = {routers.index(each): each for each in layer.modules() if _sizes(each)}
    for router in routers:  # compiled code would tell partials apart, but not methods
        router.forward, router.choice = MethodType(_router_forward, router), None
    return RouteShape(len(routers), *sizes.pop())


@contextmanager
def routed(layer: nn.Module, routing: Routing | None) -> Iterator[list[Tensor]]:
    """Hand each router of a layer its part of `routing` for one call. It yields the routes that are forced on them."""
    routers = {} if routing is None else getattr(layer, "numbered_routers", {})
    for index, router in routers.items():
        assert routing is not None
        router.choice = routing.choice_of(index)
    try:
        yield [router.choice.forced for router in routers.values() if router.choice.forced is not None]
    finally:
        for router in routers.values():
            router.choice = None


def _sizes(module: Any) -> tuple[int, int] | None:
    """Return how many experts a router chooses, and of how many. Any other module gives None."""
    top_k, experts = getattr(module, "top_k", None), getattr(module, "num_experts", None)
    if top_k is None and type(module).__name__.endswith("Router") and hasattr(module, "config"):
        top_k, experts = experts_per_token(module.config), getattr(module.config, "num_experts", None)
    if isinstance(top_k, int) and isinstance(experts, int) and not hasattr(module, "experts"):
        return top_k, experts
    return None


def _layer_forward(layer: nn.Module, /, *args: Any, routing: Routing | None = None, **kwargs: Any) -> Any:
    with routed(layer, routing):
        return type(layer).forward(layer, *args, **kwargs)


def _router_forward(router: Any, /, *args: Any, **kwargs: Any) -> Any:
    if router.choice is None:
        return type(router).forward(router, *args, **kwargs)
    with _ReplayTopK(router.choice):
        return type(router).forward(router, *args, **kwargs)


class _ReplayTopK(TorchFunctionMode):
    def __init__(self, choice: _Choice) -> None:
        self._choice = choice

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk):
            return result
        scores, shape = args[0], self._choice.shape
        if (scores.shape[1:], result.indices.shape[1:]) != ((shape.experts,), (shape.top_k,)):
            return result  # DeepSeek first chooses groups of experts
        experts = self._choice.choose(result.indices)
        return _TopK(scores.gather(1, experts), experts)


class _TopK(NamedTuple):
    values: Tensor
    indices: Tensor
