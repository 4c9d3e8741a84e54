"""Attention over a prefix tree on a CPU, in which a shared prefix's keys meet all their queries at once."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollwright.models.attention import BlockAttention
from rollwright.models.blockwise import Scoring
from rollwright.models.packing import Branch, Pack, pack
from rollwright.models.recompute import recall


class TreeAttention(BlockAttention):
    """One call of SDPA's CPU kernel for each branch, with no mask and no copy of a key.

    The parts are joined by their log-sum-exps, as in ring attention (Liu et al., 2023). It computes in float32
    whatever the type, so that a token's result does not depend on where the tree forks.
    """

    def __init__(self, pack: Pack, device: torch.device) -> None:
        super().__init__(pack, device)
        self._branches = pack.branches()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if not self._branches or key.shape != value.shape or not self._is_plainly_causal(scoring):
            return super().__call__(query, key, value, scoring)
        output: Tensor = _BranchAttention.apply(query, key, value, scoring.scale, self._branches)  # type: ignore[no-untyped-call]
        return output


@functools.cache
def has_tree_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `TreeAttention` gives a right answer and a right gradient here. Its kernel is private to PyTorch."""
    if device.type != "cpu" or dtype not in (torch.float32, torch.bfloat16):
        return False
    tokens = pack(list(np.array([[1, 2, 3, 4], [1, 2, 5, 6]], np.uint64)))
    with torch.inference_mode(False), torch.enable_grad():
        inputs = [torch.arange(6.0 * heads * 8).view(6, heads, 8).cos().requires_grad_() for heads in (4, 2, 2)]
        query, key, value = inputs
        try:
            outputs = [
                kind(tokens, device)(query, key, value, Scoring(0.5)) for kind in (TreeAttention, BlockAttention)
            ]
            ours, plain = ([each, *torch.autograd.grad(each.square().sum(), inputs)] for each in outputs)
        except (AttributeError, RuntimeError, TypeError, ValueError):
            return False
    return all(torch.allclose(*pair, atol=1e-4) for pair in zip(ours, plain, strict=True))


class _BranchAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, branches: list[Branch]) -> Tensor:
        query, key, value = (each if each.stride(2) == 1 else each.contiguous() for each in (query, key, value))
        output, totals = recall(lambda: _attend(query, key, value, scale, branches))
        ctx.save_for_backward(query, key, value, output, totals)
        ctx.scale, ctx.branches = scale, branches
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, totals = ctx.saved_tensors
        of_output = grads[0].contiguous()
        of_query, of_key, of_value = (torch.empty_like(each, dtype=torch.float32) for each in (query, key, value))
        for start, end, reach in reversed(ctx.branches):
            queries, keys = slice(start, reach), slice(start, end)
            tensors = of_output[queries], query[queries], key[keys], value[keys], output[queries], totals[queries]
            kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
            parts = kernel(*map(_heads_first, tensors), 0.0, True, scale=ctx.scale)  # no dropout, and causal
            for_query, of_key[start:end], of_value[start:end] = map(_tokens_first, parts)
            of_query[start:end] = for_query[: end - start]
            if reach > end:
                of_query[end:reach] += for_query[end - start :]
        return of_query, of_key, of_value, None, None


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float, branches: Sequence[Branch]) -> list[Tensor]:
    """Return the output [tokens, heads, dim] and its log-sum-exps [tokens, heads], from the leaves up.

    The kernel's causal mask begins at the first key, so queries past the branch's end see all of its keys.
    """
    output, totals = (query.new_empty(shape, dtype=torch.float32) for shape in (query.shape, query.shape[:2]))
    for start, end, reach in reversed(branches):
        parts = map(_heads_first, (query[start:reach], key[start:end], value[start:end]))
        answer = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*parts, 0.0, True, scale=scale)
        part, total = map(_tokens_first, answer)
        output[start:end], totals[start:end] = part[: end - start], total[: end - start]
        if reach > end:
            below, above = totals[end:reach], total[end - start :]
            output[end:reach].lerp_(part[end - start :], (above - below).sigmoid_()[..., None])
            torch.logaddexp(below, above, out=below)
    return [output.to(query.dtype), totals]


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.float().transpose(0, 1)[None]


def _tokens_first(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)
