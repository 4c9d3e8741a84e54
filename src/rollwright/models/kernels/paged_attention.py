"""Attention of each row's one new token over the blocks of a paged cache, which it reads where they lie."""

import functools
import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from rollwright.models.blockwise import Scoring
from rollwright.models.out_of_memory import is_out_of_memory

log = logging.getLogger(__name__)


class PagedAttend(Protocol):
    """Serves one decode step, layer after layer."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, *, scoring: Scoring
    ) -> Tensor:
        """Store the new `key` and `value` [rows, kv_heads, dim] in the layer's cache, and return [rows, heads, dim].

        `keys` is [blocks, kv_heads, dim, block size], and `values` is [blocks, kv_heads, block size, dim].
        """


PagedKernel = Callable[[Tensor, Tensor], PagedAttend]
"""It takes the block table [rows, width] and the lengths [rows], which count the new token. Both are int32."""


class GatheringAttention:
    """Plain operators of fixed shapes, which serve any device. They copy each row's keys and values."""

    def __init__(self, table: Tensor, lengths: Tensor) -> None:
        self._table, self._lengths = table.long(), lengths.long()
        self._newest: tuple[Tensor, Tensor] | None = None
        self._masks: dict[int | None, Tensor] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, *, scoring: Scoring
    ) -> Tensor:
        self._store(key, value, keys, values)
        scores = self._scores((query.float() * scoring.scale).unflatten(1, (key.shape[1], -1)), keys)
        scores = scoring.capped_(scores).add_(self._mask(scoring.window, scores.shape[-1]))
        weights = scores.softmax(-1)
        if scoring.sinks is not None:  # the keys keep the share of the softmax that the sink leaves
            weights *= (scores.logsumexp(-1, keepdim=True) - scoring.sinks.view(key.shape[1], -1, 1)).sigmoid()
        return self._sums(weights, values).flatten(1, 2).to(query.dtype)

    def _scores(self, query: Tensor, keys: Tensor) -> Tensor:
        """[rows, kv_heads, group, dim] to [rows, kv_heads, group, places], in float32 as the learner's kernels do."""
        return query @ keys[self._table].permute(0, 2, 3, 1, 4).flatten(3).float()

    def _sums(self, weights: Tensor, values: Tensor) -> Tensor:
        return weights.to(values.dtype) @ values[self._table].transpose(1, 2).flatten(2, 3)

    def _store(self, key: Tensor, value: Tensor, keys: Tensor, values: Tensor) -> None:
        if self._newest is None:
            newest, size = self._lengths - 1, keys.shape[3]
            self._newest = self._table.gather(1, newest[:, None] // size)[:, 0], newest % size
        blocks, places = self._newest
        keys[blocks, :, :, places], values[blocks, :, places] = key.to(keys.dtype), value.to(values.dtype)

    def _mask(self, window: int | None, places: int) -> Tensor:
        """[rows, 1, 1, places]: 0 where the new token may look, else -inf."""
        if window not in self._masks:
            behind = self._lengths[:, None] - 1 - torch.arange(places, device=self._lengths.device)
            visible = behind >= 0 if window is None else (behind >= 0) & (behind < window)
            self._masks[window] = torch.where(visible, 0.0, -torch.inf)[:, None, None]
        return self._masks[window]


class _Bags(NamedTuple):
    """A bag of a table's rows for each of [rows, kv_heads, group, width]. Those past a row's last block are empty."""

    indices: Tensor
    used: Tensor
    """Which bags are not empty."""
    offsets: Tensor
    """How many of them come before each bag."""


class BagAttention(GatheringAttention):
    """For a CPU, in float32: both products are weighted sums of the cache's rows, which `embedding_bag` copies nowhere.

    A block's scores are the sum of its transposed keys' rows, weighted by the query. That is why they are transposed.
    """

    def __init__(self, table: Tensor, lengths: Tensor) -> None:
        super().__init__(table[:, : int(table.count_nonzero(1).max().clamp(min=1))], lengths)
        self._bags: dict[tuple[int, ...], _Bags] = {}

    def _scores(self, query: Tensor, keys: Tensor) -> Tensor:
        (rows, kv_heads, group, dim), size = query.shape, keys.shape[3]
        bags = self._bags_for(kv_heads, group, dim, size)
        weights = query.reshape(-1, dim).index_select(0, bags.used // self._table.shape[1])
        return _weighted_sums(keys, bags.indices, bags.offsets * dim, weights).view(rows, kv_heads, group, -1)

    def _sums(self, weights: Tensor, values: Tensor) -> Tensor:
        (rows, kv_heads, group, _), size = weights.shape, values.shape[2]
        bags = self._bags_for(kv_heads, group, size, size)
        offsets = bags.offsets[:: self._table.shape[1]] * size
        weights = weights.view(-1, size).index_select(0, bags.used)
        return _weighted_sums(values, bags.indices, offsets, weights).view(rows, kv_heads, group, -1)

    def _bags_for(self, kv_heads: int, group: int, bag_size: int, block_size: int) -> _Bags:
        if (bags := self._bags.get((kv_heads, group, bag_size))) is None:
            shape = len(self._table), kv_heads, group, self._table.shape[1]
            is_used = torch.arange(shape[3]) * block_size < self._lengths[:, None]
            is_used = is_used[:, None, None].expand(shape).flatten()
            heads = self._table[:, None, None] * kv_heads + torch.arange(kv_heads)[:, None, None]
            used = is_used.nonzero()[:, 0]
            indices = (heads.expand(shape).flatten()[used, None] * bag_size).int() + torch.arange(bag_size).int()
            offsets = (is_used.cumsum(0) - is_used.long()).int()
            bags = self._bags[kv_heads, group, bag_size] = _Bags(indices.flatten(), used, offsets)
        return bags


def _weighted_sums(cached: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(indices, cached.flatten(0, 2), offsets, mode="sum", per_sample_weights=weights.flatten())


def _in_triton(table: Tensor, lengths: Tensor) -> PagedAttend:
    from rollwright.models.kernels.triton_attention import paged_attention

    return partial(paged_attention, table=table, lengths=lengths)


@functools.cache
def paged_kernel(device: torch.device, dtype: torch.dtype, shapes: frozenset[tuple[int, ...]]) -> PagedKernel:
    """Return the fastest kernel that is right for layers of these (heads, kv_heads, key_dim, value_dim, block size)."""
    if device.type != "cuda":
        return BagAttention if device.type == "cpu" else GatheringAttention
    try:
        for shape in shapes:
            _try(_in_triton, device, dtype, *shape)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        log.warning("Triton cannot serve this model's attention (%s), so it decodes with plain operators.", reason)
        return GatheringAttention
    return _in_triton


def _try(kernel: PagedKernel, device: torch.device, dtype: torch.dtype, *shape: int) -> None:
    heads, kv_heads, key_dim, value_dim, size = shape
    generator = torch.Generator().manual_seed(0)
    sizes: list[tuple[int, ...]] = [(2, heads, key_dim), (2, kv_heads, key_dim), (2, kv_heads, value_dim)]
    sizes += [(5, kv_heads, key_dim, size), (5, kv_heads, size, value_dim)]
    tensors = [torch.randn(each, generator=generator).to(device, dtype) for each in sizes]
    table = torch.tensor([[3, 1, 4], [3, 2, 0]], dtype=torch.int32, device=device)
    lengths = torch.tensor([2 * size + 1, 2 * size], dtype=torch.int32, device=device)
    ours, plain = (
        each(table, lengths)(*map(torch.clone, tensors), scoring=Scoring(key_dim**-0.5))
        for each in (kernel, GatheringAttention)
    )
    if not (gap := float((ours.float() - plain.float()).abs().max())) <= (1e-4 if dtype == torch.float32 else 0.05):
        raise ValueError(f"it differs from plain operators by {gap:.2g}")
