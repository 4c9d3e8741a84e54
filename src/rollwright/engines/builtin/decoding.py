"""Attention for one new token of each response, over a prefix that it shares and the tokens that are its own."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from rollwright.engines.builtin.cache import KVCache
from rollwright.engines.builtin.job import Job
from rollwright.models.blockwise import Scoring


class DecodeAttention:
    """Serves one forward pass, layer after layer, for every job that has a row in `responses`.

    The queries of all the responses to one prefix lie side by side, so its keys are read once for them all.
    """

    def __init__(self, prefixes: KVCache[bytes], responses: KVCache[Job], device: torch.device) -> None:
        self._prefixes, self._responses, self._layer = prefixes, responses, 0
        jobs = responses.owners
        row_of = {prefix: row for row, prefix in enumerate(prefixes.owners)}
        slots, slot_jobs = _assign_slots([row_of[job.prefix_key] for job in jobs], len(row_of))
        starts, newest = [job.prefix_length for job in jobs], [job.length - 1 - job.prefix_length for job in jobs]
        self._prefix_length, self._own_length = max(starts), max(newest) + 1
        self._slot_jobs = torch.tensor(slot_jobs, device=device)
        self._rows, self._slots, self._starts, self._newest = torch.tensor(
            [list(range(len(jobs))), slots, starts, newest], device=device
        )
        self._masks: dict[int | None, Tensor] = {}
        self._places: dict[torch.Size, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """query [jobs, heads, dim]; key and value [jobs, kv_heads, dim]."""
        layer, (jobs, kv_heads, _) = self._layer, key.shape
        self._layer += 1
        own_keys, own_values = self._responses.keys[layer], self._responses.values[layer]
        own_keys[self._rows, :, self._newest] = key
        own_values[self._rows, :, self._newest] = value
        own = (slice(jobs), slice(None), slice(self._own_length))
        shared = (slice(len(self._prefixes.owners)), slice(None), slice(self._prefix_length))

        # Scores are float32 in any compute type, as in the fused kernels that the learner uses.
        query = (query.float() * scoring.scale).reshape(jobs, kv_heads, -1, query.shape[-1])
        shared_scores = self._per_prefix(query, self._prefixes.keys[layer][shared].float().mT)
        scores = scoring.capped_(torch.cat([shared_scores, query @ own_keys[own].float().mT], dim=-1))
        weights = scores.add_(self._mask(scoring.window)).softmax(-1)
        if scoring.sinks is not None:  # the keys keep the share of the softmax that the sink leaves
            weights *= (scores.logsumexp(-1, keepdim=True) - scoring.sinks.view(kv_heads, -1, 1)).sigmoid()
        on_shared, on_own = weights.to(value.dtype).split([self._prefix_length, self._own_length], dim=-1)
        output = self._per_prefix(on_shared, self._prefixes.values[layer][shared])
        return output.add_(self._per_job(on_own, own_values)).flatten(1, 2)

    def _per_job(self, weights: Tensor, values: Tensor) -> Tensor:
        """Multiply `weights` [jobs, kv_heads, group, own_length] by each job's row of the cache's `values`."""
        (jobs, kv_heads, group, length), (*_, room, dim) = weights.shape, values.shape
        if not values.is_cpu or values.dtype != torch.float32:
            return weights @ values[:jobs, :, :length]
        # A BLAS takes twice as long over so many thin products as the kernel for weighted sums of a table's rows.
        if (places := self._places.get(weights.shape)) is None:
            starts = torch.arange(jobs * kv_heads).repeat_interleave(group) * room
            places = self._places[weights.shape] = starts[:, None] + torch.arange(length)
        sums = F.embedding_bag(places, values.view(-1, dim), mode="sum", per_sample_weights=weights.flatten(0, 2))
        return sums.view(jobs, kv_heads, group, dim)

    def _per_prefix(self, left: Tensor, right: Tensor) -> Tensor:
        """Multiply `left` [jobs, kv_heads, group, n] by each job's row of `right` [prefixes, kv_heads, n, m]."""
        (_, kv_heads, group, n), prefixes, m = left.shape, right.shape[0], right.shape[3]
        grouped = left.index_select(0, self._slot_jobs).view(prefixes, -1, kv_heads, group, n).transpose(1, 2)
        product = grouped.flatten(2, 3) @ right
        product = product.view(prefixes, kv_heads, -1, group, m).transpose(1, 2)
        return product.flatten(0, 1).index_select(0, self._slots)

    def _mask(self, window: int | None) -> Tensor:
        """[jobs, 1, 1, prefix_length + own_length]: 0 where the new token may look, else -inf."""
        if window not in self._masks:
            starts, newest = self._starts[:, None], self._newest[:, None]
            in_prefix = torch.arange(self._prefix_length, device=starts.device)
            in_own = torch.arange(self._own_length, device=starts.device)
            visible = torch.cat([in_prefix < starts, in_own <= newest], dim=1)
            if window is not None:
                visible &= torch.cat([starts + newest - in_prefix, newest - in_own], dim=1) < window
            self._masks[window] = torch.where(visible, 0.0, -torch.inf)[:, None, None]
        return self._masks[window]


def _assign_slots(prefix_rows: Sequence[int], prefixes: int) -> tuple[list[int], list[int]]:
    """Each job's slot in a [prefixes, largest group] table, and each slot's job. An empty slot repeats job 0."""
    width = max(Counter(prefix_rows).values())
    slots, slot_jobs, taken = [], [0] * (prefixes * width), [0] * prefixes
    for job, row in enumerate(prefix_rows):
        slots.append(row * width + taken[row])
        slot_jobs[slots[-1]] = job
        taken[row] += 1
    return slots, slot_jobs
