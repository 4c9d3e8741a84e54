"""Decide, by trying it, whether a model gives its own results when it runs on packed tokens."""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollwright.models.attention import IMPLEMENTATION, Kernel, SpanAttention, VarlenAttention
from rollwright.models.packing import pack
from rollwright.models.policy import KeyValueShape, PackedPolicy, PlainPolicy, Policy
from rollwright.models.views import view_of
from rollwright.types import Segment

log = logging.getLogger(__name__)

# The mean gap in logprobs that rounding explains.
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.15}


def choose_policy(model: PreTrainedModel) -> Policy:
    plain = PlainPolicy(model)
    segments = _probe_segments(model.config.get_text_config().vocab_size)
    flash = model.device.type == "cuda" and model.dtype == torch.bfloat16
    kernels: list[Kernel] = [VarlenAttention, SpanAttention] if flash else [SpanAttention]
    with torch.no_grad():
        expected = plain.score(segments, 1.0).logprobs
        for kernel in kernels:
            try:
                return _packed(model, kernel, segments, expected)
            except Exception as error:  # whatever the cause, the next path is slower and no less right
                reason = str(error).partition("\n")[0] or type(error).__name__
                if kernel is not kernels[-1]:
                    log.warning("FlashAttention cannot serve this model (%s), so SDPA runs span by span.", reason)
    log.warning("This model takes the slow path, one sequence at a time, because %s.", reason)
    return plain


def _packed(model: PreTrainedModel, kernel: Kernel, segments: list[Segment], expected: Tensor) -> PackedPolicy:
    model = view_of(model)
    model.set_attn_implementation(IMPLEMENTATION)
    policy = PackedPolicy(model, kernel)
    layers = _inspect_layers(policy, segments[0])
    gap = float((policy.score(segments, 1.0).logprobs - expected).abs().mean())
    if not gap <= _TOLERANCE[model.dtype]:
        raise NotImplementedError(f"packing changes its logprobs by {gap:.2g}")
    return replace(policy, layers=layers)


def _inspect_layers(policy: PackedPolicy, segment: Segment) -> list[KeyValueShape]:
    """Note what each layer caches, and refuse what a comparison over a few tokens could miss."""
    config = policy.model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"it has layers of the type {', '.join(sorted(others))}")

    tokens = pack([segment.ids])
    attend = policy.kernel(tokens, policy.model.device)
    layers, windows = [], []

    def watch(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        layers.append(KeyValueShape(key.shape[1], key.shape[2], value.shape[2]))
        windows.append(window)
        return attend(query, key, value, scale, window)

    policy.hidden(tokens.ids, tokens.positions, watch)
    if len(layers) < config.num_hidden_layers:
        raise NotImplementedError("not all of its layers use transformers' attention interface")
    slides = "sliding_attention" in kinds or (not kinds and getattr(config, "sliding_window", None))
    if slides and not any(windows):
        raise NotImplementedError("its sliding window is known only to its attention mask")
    return layers


def _probe_segments(vocabulary: int) -> list[Segment]:
    """Two sequences with a shared prefix, and a third that any leak between neighbours would change."""
    first, second, third = np.random.default_rng(0).integers(vocabulary, size=(3, 12), dtype=np.int32)
    second[:5] = first[:5]
    return [replace(Segment.of_context(ids), mask=np.arange(len(ids)) > 0) for ids in (first, second, third)]
