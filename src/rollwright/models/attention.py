"""Attention over a pack, and the hook through which transformers' layers reach it."""

import functools
import inspect
from collections.abc import Callable
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface

from rollwright.models.packing import Pack

IMPLEMENTATION = "rollwright"

# Arguments of transformers' attention interface that change the result, and that no `Attend` implements.
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "alibi")


class Attend(Protocol):
    """One layer's attention over flat tokens. `window` counts the tokens that a query sees, its own included."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """query [tokens, heads, dim]; key and value [tokens, kv_heads, dim]; returns [tokens, heads, dim]."""


Kernel = Callable[[Pack, torch.device], Attend]


class SpanAttention:
    """PyTorch's SDPA, once for each span. It runs everywhere."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self._device = device
        self._sizes = [span.size for span in pack.spans]
        self._lengths = [len(span.path) for span in pack.spans]
        self._context = _context(pack, device)
        self._masks: dict[int | None, list[Tensor | None]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self._masks:
            shapes = zip(self._sizes, self._lengths, strict=True)
            self._masks[window] = [self._mask(size, length, window, query.dtype) for size, length in shapes]
        # One gather and a split: the backward pass of a slice for each span would fill a whole tensor each time.
        keys = key.index_select(0, self._context).split(self._lengths)
        values = value.index_select(0, self._context).split(self._lengths)
        outputs = []
        for *parts, mask in zip(query.split(self._sizes), keys, values, self._masks[window], strict=True):
            q, k, v = (part.transpose(0, 1)[None] for part in parts)
            output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
            outputs.append(output.squeeze(0).transpose(0, 1))
        return torch.cat(outputs)

    def _mask(self, size: int, length: int, window: int | None, dtype: torch.dtype) -> Tensor | None:
        """[size, length], to be added to the scores. None where SDPA's own causal mask is the right one."""
        if size == length and (window is None or window >= length):
            return None
        hidden = torch.full((size, length), -torch.inf, dtype=dtype, device=self._device)
        future = hidden.triu(length - size + 1)
        return future if window is None else future + hidden.tril(length - size - window)


class VarlenAttention:
    """One FlashAttention call for all spans, on CUDA in bfloat16.

    It relies on the kernel aligning its causal mask to the last key; the check at load time confirms that.
    """

    def __init__(self, pack: Pack, device: torch.device) -> None:
        sizes, lengths = [span.size for span in pack.spans], [len(span.path) for span in pack.spans]
        self._context = _context(pack, device)
        self._query_bounds = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device)
        self._key_bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        self._longest = max(sizes), max(lengths)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn  # releases before 2.11 fall back at load time

        options: dict[str, Any] = {"scale": scale, "window_size": (-1 if window is None else window - 1, 0)}
        if _takes_grouped_heads(varlen_attn):
            options["enable_gqa"] = query.shape[1] != key.shape[1]
        else:
            key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        output = varlen_attn(
            query.contiguous(),
            key.index_select(0, self._context),
            value.index_select(0, self._context),
            self._query_bounds,
            self._key_bounds,
            *self._longest,
            **options,
        )
        assert isinstance(output, Tensor)
        return output


@functools.cache
def _takes_grouped_heads(kernel: Callable[..., object]) -> bool:
    """PyTorch 2.11's does not."""
    return "enable_gqa" in inspect.signature(kernel).parameters


def _context(pack: Pack, device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate([span.path for span in pack.spans])).to(device)


def _dispatch(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Hand a layer's [1, heads, tokens, dim] tensors to the `attend` that was passed to the model's forward."""
    features = [name for name in _UNSUPPORTED if kwargs.get(name) is not None]
    if attention_mask is not None:
        features.append("a mask of its own")
    if features:
        raise NotImplementedError(f"its attention uses {' and '.join(features)}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    return attend(query, key, value, scale, sliding_window)[None], None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
