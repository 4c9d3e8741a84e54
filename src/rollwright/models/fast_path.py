"""Decide, by trying it, whether a model gives its own results when it runs on packed tokens."""

import logging
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollwright.core.types import Generation, Segment
from rollwright.models.attention import IMPLEMENTATION, Kernel, SpanAttention, VarlenAttention
from rollwright.models.blockwise import Scoring
from rollwright.models.kernels.cpu_attention import TreeAttention, has_tree_attention
from rollwright.models.language_model import KeyValueShape, LanguageModel, PackedModel, PlainModel
from rollwright.models.packing import Context
from rollwright.models.parts import decoder_of, layer_types
from rollwright.models.recurrence import RememberingRecurrence, intercept_mixers
from rollwright.models.routing import intercept_routers
from rollwright.models.views import view_of

log = logging.getLogger(__name__)

# The mean gap in logprobs that rounding explains.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.05, torch.bfloat16: 0.15}


class NoFastPath(Exception):
    """Its text says why the model cannot run on packed tokens."""


def wrap_model(model: PreTrainedModel, *, replay: bool = True, with_image: Segment | None = None) -> LanguageModel:
    """Return the model on the fastest path that is right. `with_image` is a sample prompt, if the run has images."""
    try:
        return to_fast_path(view_of(model), replay, with_image)
    except NoFastPath as reason:
        lost = " and without routing replay" if replay and _has_experts(model) else ""
        log.warning("This model takes the slow path, one sequence at a time%s, because %s.", lost, reason)
        return PlainModel(model)


@torch.no_grad()
def to_fast_path(
    model: PreTrainedModel, replay: bool, with_image: Segment | None, run: Callable[..., Any] = operator.call
) -> PackedModel:
    """Switch the model itself to the fastest kernel that keeps its logprobs. Each attempt is passed to `run`."""
    segments = _probe_segments(model, with_image)
    expected, reason = PlainModel(model).score(segments, 1.0).logprobs, ""
    for kernel in _kernels_for(model):
        try:
            policy: PackedModel = run(partial(_try_kernel, model, kernel, replay, segments, expected))
        except Exception as error:  # whatever the cause, the next path is slower and no less right
            reason = str(error).partition("\n")[0] or type(error).__name__
            continue
        if reason:
            log.warning("FlashAttention cannot serve this model (%s), so SDPA runs span by span.", reason)
        if replay and policy.routers is None and _has_experts(model):
            log.warning("This model's routers are of an unknown kind, so their routes are not replayed.")
        return policy
    raise NoFastPath(reason)


def _kernels_for(model: PreTrainedModel) -> list[Kernel]:
    if has_tree_attention(model.device, model.dtype):
        return [TreeAttention]
    is_half = model.device.type == "cuda" and model.dtype != torch.float32
    flash = is_half and torch.cuda.get_device_capability(model.device) >= (8, 0)
    return [VarlenAttention, SpanAttention] if flash else [SpanAttention]


def _try_kernel(
    model: PreTrainedModel, kernel: Kernel, replay: bool, segments: list[Segment], expected: Tensor
) -> PackedModel:
    decoder = decoder_of(model)
    decoder.set_attn_implementation(IMPLEMENTATION)  # a vision tower keeps its own attention
    hybrid, routers = intercept_mixers(decoder), intercept_routers(decoder) if replay else None
    policy = _inspected(PackedModel(model, kernel, hybrid, routers), Context(segments[0].ids))
    gap = float((policy.score(segments, 1.0).logprobs - expected).abs().mean())
    if not gap <= _TOLERANCE[model.dtype]:
        raise NoFastPath(f"packing changes its logprobs by {gap:.2g}")
    return policy


def _inspected(policy: PackedModel, context: Context) -> PackedModel:
    """Note what each layer caches, and refuse what a comparison over a few tokens could miss."""
    config = policy.model.config.get_text_config()
    kinds = set(layer_types(config))
    others = kinds - {"full_attention", "sliding_attention"} - ({"linear_attention"} if policy.hybrid else set())
    if others:
        raise NoFastPath(f"it has layers of the type {', '.join(sorted(others))}")

    tokens, flat = policy.lay_out([context])
    attend, recur = policy.kernel(tokens, policy.model.device), RememberingRecurrence(tokens, policy.model.device)
    layers, windows = [], []

    def watch(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        layers.append(KeyValueShape(key.shape[1], key.shape[2], value.shape[2]))
        windows.append(scoring.window)
        return attend(query, key, value, scoring)

    _, routing = policy.hidden(flat, watch, recur)
    states = [state.to("meta") for state in recur.states[0]]
    if not layers or len(layers) + len(states) // 2 < config.num_hidden_layers:
        raise NoFastPath("not all of its layers use transformers' attention interface")
    if "sliding_attention" in kinds and not any(windows):
        raise NoFastPath("its sliding window is known only to its attention mask")
    routers = policy.routers if routing is not None and routing.is_complete else None
    copies = policy.model.device.type == "cuda"
    return replace(policy, layers=layers, states=states, routers=routers, copies_prefixes=copies)


def _has_experts(model: PreTrainedModel) -> bool:
    return any(name.endswith(".experts") for name, _ in model.named_modules())


def _probe_segments(model: PreTrainedModel, with_image: Segment | None) -> list[Segment]:
    """Return two sequences with a shared prefix, and a third that any leak between neighbours would change."""
    vocabulary = model.config.get_text_config().vocab_size
    first, second, third = np.random.default_rng(0).integers(vocabulary, size=(3, 12), dtype=np.int32)
    second[:5] = first[:5]
    segments = [replace(Segment.of_context(ids), mask=np.arange(len(ids)) > 0) for ids in (first, second, third)]
    if with_image is not None:
        ids = np.setdiff1d(third, with_image.ids, assume_unique=True).tolist()  # so none is a placeholder
        segments.append(with_image.extended(Generation(ids, [0.0] * len(ids), [0] * len(ids), "length")))
    return segments
