"""Rotary frequencies that depend on a sequence's length. transformers takes that length from the whole batch.

LongRoPE has one set of frequencies up to a *switch* and another for all the tokens of a longer sequence. Here, as in
Phi-3's own `generate`, a token is predicted with the set that suits the tokens before it. So a sequence that crosses
the switch is read twice: up to there as a short one, and whole as a long one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

SWITCH = "original_max_position_embeddings"

_long_tokens: ContextVar[Tensor | None] = ContextVar("long_tokens", default=None)


def longrope_settings(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """Return the RoPE parameters of a text config that are LongRoPE's. Each kind of layer may have its own."""
    parameters = vars(config).get("rope_parameters") or {}
    candidates = [parameters, *parameters.values()]
    return [each for each in candidates if isinstance(each, dict) and each.get("rope_type") == "longrope"]


def switch_of(config: PreTrainedConfig) -> int | None:
    """Return the length of the longest sequence that has the short frequencies, if there are two sets."""
    return next((int(each[SWITCH]) for each in longrope_settings(config)), None)


def pin_dynamic_rope(model: nn.Module) -> None:
    """Keep dynamic NTK at its first frequencies. It would change them only past the model's context, where runs stop.

    Otherwise a longer sequence would change them for its whole batch, and for later batches too.
    """
    for module in _rotary_embeddings(model):
        if isinstance(module.rope_type, dict):
            module.rope_type = {name: kind.replace("dynamic", "default") for name, kind in module.rope_type.items()}
        elif module.rope_type == "dynamic":
            module.rope_type = "default"


def intercept_rope(decoder: nn.Module, config: PreTrainedConfig) -> None:
    """Make a view's LongRoPE choose its frequencies token by token, inside `marking_long_tokens`."""
    if longrope_settings(config):
        for module in _rotary_embeddings(decoder):
            module.forward = partial(_rotary_forward, module)


@contextmanager
def marking_long_tokens(is_long: Tensor | None) -> Iterator[None]:
    """`is_long` [tokens] says which flat tokens belong to a sequence that has passed the switch."""
    token = _long_tokens.set(is_long)
    try:
        yield
    finally:
        _long_tokens.reset(token)


def _rotary_embeddings(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "rope_type")]


def _rotary_forward(module: Any, /, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The module goes by the largest position that it is given, so it is asked once for each set."""
    forward, is_long, switch = partial(type(module).forward, module, x), _long_tokens.get(), switch_of(module.config)
    if is_long is None or switch is None:
        return forward(position_ids, *args, **kwargs)
    short = forward(position_ids.clamp(max=switch - 1), *args, **kwargs)
    long = forward(nn.functional.pad(position_ids, (0, 1), value=switch), *args, **kwargs)
    return tuple(torch.where(is_long[:, None], far[..., :-1, :], near) for near, far in zip(short, long, strict=True))
