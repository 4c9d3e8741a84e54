"""Compile transformers' own decoder layers, so that all layers of a kind share a graph for any number of tokens.

Whatever differs between layers or passes stays out of the graph. Attention is an operator that calls the pass's own
`attend`, and so is recurrence, except in a decode step. Routes and recurrent states are bound before the call.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rollwright.models.attention import Attend
from rollwright.models.blockwise import Scoring
from rollwright.models.compiler import Compiled, eager_operator, mark_tokens
from rollwright.models.kernels.experts import group_experts
from rollwright.models.parts import decoder_of, layers_in
from rollwright.models.recurrence import Mixer, Recur, SteppingRecurrence, step
from rollwright.models.routing import Routing, routed


class _Call(NamedTuple):
    """What the operators of the layer that is running call."""

    attend: Attend
    mix: Callable[[Tensor], Tensor] | None


_call: ContextVar[_Call] = ContextVar("call")


def compile_layers(view: nn.Module) -> None:
    """Have a view of a model on the fast path, or of its decoder, compile each layer when it first runs.

    It replaces the layers' `forward`, so it comes before anything that wraps that.
    """
    model: Any = view
    group_experts(view)
    for layer in layers_in(decoder_of(model)):
        kind = tuple(type(module) for module in layer.modules())
        layer.forward = partial(_layer_forward, layer, kind)
        if mixer := getattr(layer, "linear_attn", None):
            mixer.layer_idx = 0  # it is only the key to a cache, and each number would get a graph


def _layer_forward(
    layer: nn.Module,
    kind: tuple[type, ...],
    /,
    hidden: Tensor,
    *args: Any,
    attend: Attend,
    recur: Recur | None = None,
    routing: Routing | None = None,
    **kwargs: Any,
) -> Any:
    if torch.is_grad_enabled() and not hidden.requires_grad:
        # The first layer under LoRA would get a graph of its own, in which a recurrence seemed to need no gradient.
        hidden = hidden.detach().requires_grad_()
    tokens, mixer, state = hidden.shape[1], getattr(layer, "linear_attn", None), None
    if mixer is not None and isinstance(recur, SteppingRecurrence):
        state = recur.next_layer(tokens)
    previous = _call.set(_Call(attend, mixer and partial(mixer, recur=recur)))
    try:
        with routed(layer, routing) as forced:
            for tensor in (*forced, *(state or ())):
                mark_tokens(tensor, 0)
            _mark_all((hidden, args, kwargs), tokens)
            return _compiled_layer(layer, state, (hidden, *args), kwargs, kind=kind)
    finally:
        _call.reset(previous)


def _mark_all(value: object, tokens: int) -> None:
    """Mark the tokens' axis in all tensors. If another is as long by chance, the one after the batch of 1 is taken."""
    if isinstance(value, tuple | list | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            _mark_all(each, tokens)
    elif isinstance(value, Tensor) and tokens in (shape := value.shape):
        axes = [axis for axis, size in enumerate(shape) if size == tokens]
        mark_tokens(value, max(axes, key=lambda axis: axis > 0 and shape[axis - 1] == 1))


def _run_layer(layer: Any, state: tuple[Tensor, Tensor] | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    hooks: dict[str, Any] = {"attend": _attend}
    if hasattr(layer, "linear_attn"):
        hooks["recur"] = _recur if state is None else partial(step, *state)
    return type(layer).forward(layer, *args, **kwargs, **hooks)


def _attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    attention = _attention_operator if torch.compiler.is_dynamo_compiling() else _attention
    return attention(query, key, value, scoring.scale, scoring.window, scoring.softcap, scoring.sinks)


def _recur(mixer: Mixer, hidden: Tensor) -> Tensor:
    recurrence = _recurrence_operator if torch.compiler.is_dynamo_compiling() else _recurrence
    return recurrence(hidden)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    return _call.get().attend(query, key, value, Scoring(scale, window, softcap, sinks)).contiguous()


def _recurrence(hidden: Tensor) -> Tensor:
    mix = _call.get().mix
    assert mix is not None
    return mix(hidden[None])[0].contiguous()


_attention_operator = eager_operator(
    "attention", _attention, lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2])
)
_recurrence_operator = eager_operator("recurrence", _recurrence, lambda hidden: hidden.new_empty(hidden.shape))
_compiled_layer = Compiled(_run_layer)
