"""Attention in plain operators, a block of queries at a time. It serves whatever no fused kernel does.

As in FlashAttention (Dao et al., 2022), the scores are not kept: the backward pass makes them again from the
log-sum-exps. So it saves only its inputs, its output and those sums, and its memory grows linearly with the length.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollwright.models.recompute import recall

BLOCK_BYTES = {"cpu": 4 << 20, "cuda": 64 << 20}
"""The size of one block's scores. The backward pass holds up to three such tensors."""
_FEWEST_QUERIES, _MOST_QUERIES = 16, 512


@dataclass(frozen=True, eq=False)
class Scoring:
    """How one layer turns the products of its queries and keys into weights."""

    scale: float
    window: int | None = None
    """How many tokens a query sees, its own included."""
    softcap: float | None = None
    """A score s becomes softcap x tanh(s / softcap)."""
    sinks: Tensor | None = None
    """[heads]: a further score for each head, which takes its part of the softmax and has no value."""

    def capped_(self, scores: Tensor) -> Tensor:
        """Apply the soft cap to scaled scores, in place."""
        return scores if self.softcap is None else scores.div_(self.softcap).tanh_().mul_(self.softcap)


class Span(NamedTuple):
    """Consecutive queries that end a sequence."""

    start: int
    size: int
    path: Tensor
    """The index of each key of that sequence."""
    is_causal: bool = True
    """If this is false, the queries also see the later ones among them."""


class _Block(NamedTuple):
    queries: slice
    """Among the flat tokens."""
    keys: slice
    """Along the span's path."""
    own: int
    """Where the first query's own key stands among those."""
    is_causal: bool


def blockwise_attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, spans: Sequence[Span]) -> Tensor:
    """query [tokens, heads, dim]; key and value [keys, kv_heads, dim]. It computes in float32, whatever their type."""
    output: Tensor = _Blockwise.apply(query, key, value, scoring.sinks, scoring, spans)  # type: ignore[no-untyped-call]
    return output


class _Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scoring: Scoring, spans: list[Span]
    ) -> Tensor:
        output, totals = recall(lambda: _attend(query, key, value, scoring, spans))
        ctx.save_for_backward(query, key, value, sinks, output, totals)
        ctx.scoring, ctx.spans = scoring, spans
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, totals = ctx.saved_tensors
        scoring, kv_heads = ctx.scoring, key.shape[1]
        of_query, along_output = torch.empty_like(query), torch.empty_like(totals)
        of_key, of_value = (torch.zeros_like(each, dtype=torch.float32) for each in (key, value))
        for span in ctx.spans:
            keys, values = _along(span, key), _along(span, value)
            of_keys, of_values = torch.zeros_like(keys), torch.zeros_like(values)
            for block in _blocks(span, query, scoring.window):
                rows, seen = block.queries, block.keys
                along_output[rows] = (grads[0][rows].float() * output[rows]).sum(-1, keepdim=True)
                queries, of_output, total, along = (
                    _grouped(each[rows], kv_heads) for each in (query, grads[0], totals, along_output)
                )
                scores = scoring.capped_((queries * scoring.scale) @ keys[:, seen].mT)
                slope = None if scoring.softcap is None else (scores / scoring.softcap).square_().neg_().add_(1)
                weights = _masked_(scores, block, scoring.window).sub_(total).exp_()
                of_scores = (of_output @ values[:, seen].mT).sub_(along).mul_(weights)
                if slope is not None:
                    of_scores.mul_(slope)
                of_values[:, seen] += weights.mT @ of_output
                of_keys[:, seen].add_(of_scores.mT @ queries, alpha=scoring.scale)
                of_query[rows] = _ungrouped(of_scores @ keys[:, seen] * scoring.scale, query.shape[1])
            of_key.index_add_(0, span.path, of_keys.transpose(0, 1))
            of_value.index_add_(0, span.path, of_values.transpose(0, 1))
        of_sinks = None
        if sinks is not None:
            of_sinks = -((sinks[:, None] - totals).exp() * along_output).sum((0, 2)).to(sinks.dtype)
        return of_query, of_key.to(key.dtype), of_value.to(value.dtype), of_sinks, None, None


def _attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, spans: Sequence[Span]) -> list[Tensor]:
    """Return the output [tokens, heads, dim] and its log-sum-exps [tokens, heads, 1]."""
    (tokens, heads, _), kv_heads = query.shape, key.shape[1]
    output = query.new_empty(tokens, heads, value.shape[2])
    totals = query.new_empty(tokens, heads, 1, dtype=torch.float32)
    for span in spans:
        keys, values = _along(span, key), _along(span, value)
        for block in _blocks(span, query, scoring.window):
            rows, seen = block.queries, block.keys
            scores = scoring.capped_((_grouped(query[rows], kv_heads) * scoring.scale) @ keys[:, seen].mT)
            peak = _masked_(scores, block, scoring.window).amax(-1, keepdim=True)
            weights = scores.sub_(peak).exp_()
            total = _ungrouped(weights.sum(-1, keepdim=True).log_().add_(peak), heads)
            if scoring.sinks is not None:
                total = torch.logaddexp(total, scoring.sinks.float()[:, None])
            output[rows] = _ungrouped(weights @ values[:, seen], heads) * (_ungrouped(peak, heads) - total).exp()
            totals[rows] = total
    return [output, totals]


def _blocks(span: Span, query: Tensor, window: int | None) -> Iterator[_Block]:
    """Cut a span's queries into blocks, each with the keys that any of its queries sees."""
    length, room = len(span.path), BLOCK_BYTES.get(query.device.type, BLOCK_BYTES["cpu"])
    widest = length if window is None else min(length, window + _MOST_QUERIES)
    step = min(max(room // (4 * query.shape[1] * widest), _FEWEST_QUERIES), _MOST_QUERIES)
    borrowed = length - span.size
    for first in range(0, span.size, step):
        end = min(first + step, span.size)
        oldest = 0 if window is None else max(0, borrowed + first + 1 - window)
        keys = slice(oldest, borrowed + end if span.is_causal else length)
        yield _Block(slice(span.start + first, span.start + end), keys, borrowed + first - oldest, span.is_causal)


def _masked_(scores: Tensor, block: _Block, window: int | None) -> Tensor:
    """Hide from each query, in place, the keys after it and those that have left its window."""
    queries, keys = block.queries.stop - block.queries.start, scores.shape[2]
    by_query = scores.view(-1, queries, keys)
    everything = torch.ones(queries, queries, dtype=torch.bool, device=scores.device)
    if block.is_causal:
        by_query[..., block.own :].masked_fill_(everything.triu(1), -torch.inf)
    if window is not None and window < block.own + queries:
        by_query[..., :queries].masked_fill_(everything.tril(block.own - window), -torch.inf)
    return scores


def _along(span: Span, tensor: Tensor) -> Tensor:
    """Return a sequence's keys or values as [kv_heads, length, dim], in float32."""
    return tensor.transpose(0, 1).index_select(1, span.path).float()


def _grouped(tensor: Tensor, kv_heads: int) -> Tensor:
    """[queries, heads, n] to [kv_heads, group x queries, n] in float32, so that no key is repeated for a group."""
    return tensor.transpose(0, 1).reshape(kv_heads, -1, tensor.shape[2]).float()


def _ungrouped(tensor: Tensor, heads: int) -> Tensor:
    return tensor.view(heads, -1, tensor.shape[2]).transpose(0, 1)
