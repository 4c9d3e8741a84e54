"""Attention over a pack, and the hook through which transformers' layers reach it.

A kernel hands each layer that it cannot serve to the next: FlashAttention to SDPA, and SDPA to plain operators. None
holds a tensor of queries x keys.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import cuda
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from rollwright.models.blockwise import Scoring, Span, blockwise_attention
from rollwright.models.packing import Pack

IMPLEMENTATION = "rollwright"

_WIDEST_FLASH_HEAD = 256
# Tensors that layers pass along to transformers' attention interface, and that do not change its result.
_IGNORED_TENSORS = ("position_ids", "cache_position")


class Attend(Protocol):
    """One layer's attention over flat tokens."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """query [tokens, heads, dim]; key and value [tokens, kv_heads, dim]; returns [tokens, heads, dim]."""


Kernel = Callable[[Pack, torch.device], Attend]


class BlockAttention:
    """Plain operators, which serve any layer on any device."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self._sizes = [span.size for span in pack.spans]
        self._lengths = [len(span.path) for span in pack.spans]
        self._context = torch.from_numpy(np.concatenate([span.path for span in pack.spans])).to(device)
        starts = accumulate(self._sizes[:-1], initial=0)
        self._spans = list(map(Span, starts, self._sizes, self._context.split(self._lengths)))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        return blockwise_attention(query, key, value, scoring, self._spans)

    def _is_plainly_causal(self, scoring: Scoring) -> bool:
        sees_all = scoring.window is None or scoring.window >= max(self._lengths)
        return sees_all and scoring.softcap is None and scoring.sinks is None


class SpanAttention(BlockAttention):
    """SDPA's memory-efficient kernel, once for each span. It runs on any CUDA card, in float32 too.

    SDPA would take its quadratic kernel for `enable_gqa`, and a mask as a tensor is quadratic itself. So the key heads
    are given as a batch, each expanded to its group without a copy, and the mask is given by name.
    """

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        def batched(*parts: Tensor) -> list[Tensor]:
            """[tokens, heads or kv_heads, dim] to [kv_heads, group, tokens, dim]."""
            grouped = (part.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3) for part in parts)
            return [part.expand(-1, query.shape[1] // key.shape[1], -1, -1) for part in grouped]

        if not (self._is_plainly_causal(scoring) and _has_efficient_kernel(*batched(query, key, value))):
            return super().__call__(query, key, value, scoring)
        # One gather and a split: the backward pass of a slice for each span would fill a whole tensor each time.
        keys = key.index_select(0, self._context).split(self._lengths)
        values = value.index_select(0, self._context).split(self._lengths)
        outputs = []
        for q, k, v in zip(query.split(self._sizes), keys, values, strict=True):
            mask = causal_lower_right(1, 1)  # given the real sizes, it would allocate host memory for their product
            mask.seq_len_q, mask.seq_len_kv = len(q), len(k)
            q, k, v = batched(q, k, v)
            output = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scoring.scale)
            outputs.append(output.permute(2, 0, 1, 3))
        return torch.cat(outputs).flatten(1, 2)


class VarlenAttention(SpanAttention):
    """One FlashAttention call for all spans, in half precision on Ampere cards and later ones.

    It relies on the kernel aligning its causal mask to the last key; the check at load time confirms that.
    """

    def __init__(self, pack: Pack, device: torch.device) -> None:
        super().__init__(pack, device)
        self._bounds = (
            torch.tensor([0, *accumulate(self._sizes)], dtype=torch.int32, device=device),
            torch.tensor([0, *accumulate(self._lengths)], dtype=torch.int32, device=device),
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn  # releases before 2.11 fall back at load time

        if scoring.softcap is not None or scoring.sinks is not None or query.shape[2] > _WIDEST_FLASH_HEAD:
            return super().__call__(query, key, value, scoring)
        keys, values = key.index_select(0, self._context), value.index_select(0, self._context)
        longest, window = (max(self._sizes), max(self._lengths)), -1 if scoring.window is None else scoring.window - 1

        def flash(queries: Tensor, **options: Any) -> Tensor:
            options |= {"scale": scoring.scale, "window_size": (window, 0)}
            output = varlen_attn(queries.contiguous(), keys, values, *self._bounds, *longest, **options)
            assert isinstance(output, Tensor)
            return output

        if _takes_grouped_heads(varlen_attn):
            return flash(query, enable_gqa=query.shape[1] != key.shape[1])
        # A call for each member of the groups, so that the backward pass keeps the keys and values only once.
        members = query.unflatten(1, (key.shape[1], -1)).unbind(2)
        return torch.stack([flash(member) for member in members], dim=2).flatten(1, 2)


class ImageAttention:
    """Wraps a kernel for models in which an image's tokens see each other both ways, as in Gemma 3 and 4.

    `layer_types` are the kinds of layer in which they do. Those tokens' outputs are computed again, in plain operators.
    """

    def __init__(self, kernel: Kernel, layer_types: Collection[str], pack: Pack, device: torch.device) -> None:
        self._causal, self._layer_types = kernel(pack, device), layer_types
        starts = accumulate((image.size for image in pack.images), initial=0)
        self._spans = [
            Span(start, image.size, torch.from_numpy(image.path).to(device), is_causal=False)
            for start, image in zip(starts, pack.images, strict=False)
        ]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        output = self._causal(query, key, value, scoring)
        layer_type = "full_attention" if scoring.window is None else "sliding_attention"
        if not self._spans or layer_type not in self._layer_types:
            return output
        rows = torch.cat([span.path[-span.size :] for span in self._spans])
        return output.index_copy(0, rows, blockwise_attention(query[rows], key, value, scoring, self._spans))


def _has_efficient_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not (query.is_cuda and cuda.is_built()):
        return False
    return cuda.can_use_efficient_attention(cuda.SDPAParams(query, key, value, None, 0.0, False, False))


@functools.cache
def _takes_grouped_heads(kernel: Callable[..., object]) -> bool:
    """PyTorch 2.11's does not."""
    return "enable_gqa" in inspect.signature(kernel).parameters


def _dispatch(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Hand a layer's [1, heads, tokens, dim] tensors to the `attend` that was passed to the model's forward."""
    if attend is None:
        raise NotImplementedError("its layers do not pass their arguments on to their attention")
    features = [name for name, each in kwargs.items() if isinstance(each, Tensor) and name not in _IGNORED_TENSORS]
    if attention_mask is not None:
        features.append("a mask of its own")
    if features:
        raise NotImplementedError(f"its attention uses {' and '.join(features)}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    return attend(query, key, value, Scoring(scale, sliding_window, softcap, s_aux))[None], None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
