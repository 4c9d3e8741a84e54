"""From a batch of jobs to their next logits. A runner owns the cache."""

import copy
from collections.abc import Sequence
from dataclasses import astuple
from typing import Protocol

import torch
from torch import Tensor

from rollwright.engines.builtin.cache import Rows
from rollwright.engines.builtin.decoding import DecodeAttention
from rollwright.engines.builtin.job import Job
from rollwright.engines.builtin.scheduler import Footprint
from rollwright.models.packing import pack
from rollwright.models.policy import PackedPolicy, PlainPolicy, Policy


class Runner(Protocol):
    def logits(self, jobs: Sequence[Job], footprint: Footprint) -> Tensor:
        """[jobs, vocabulary]. A job is either new, or was in the last call and has gained one token since."""


def make_runner(policy: Policy, cache_tokens: int) -> Runner:
    if isinstance(policy, PackedPolicy):
        return PackedRunner(policy, cache_tokens)
    assert isinstance(policy, PlainPolicy)
    return PlainRunner(policy)


class PackedRunner:
    def __init__(self, policy: PackedPolicy, cache_tokens: int) -> None:
        self._policy, self._cache_tokens, self._device = policy, cache_tokens, policy.model.device
        self._prefixes: Rows[bytes] = Rows(policy.layers, policy.model.dtype, self._device)
        self._responses: Rows[Job] = Rows(policy.layers, policy.model.dtype, self._device)
        self._held = Footprint()
        self._last_hidden: dict[bytes, Tensor] = {}
        """For each cached prefix, the state that gives any response to it its first token."""

    def logits(self, jobs: Sequence[Job], footprint: Footprint) -> Tensor:
        by_prefix = {job.prefix: job for job in jobs}
        self._responses.keep(set(jobs))
        self._prefixes.keep(by_prefix)
        self._last_hidden = {prefix: self._last_hidden[prefix] for prefix in self._prefixes.owners}
        self._reserve(footprint)

        decoded = self._decode() if self._responses.owners else {}
        if unread := [job for prefix, job in by_prefix.items() if prefix not in self._last_hidden]:
            self._prefill(unread)
        self._responses.owners += [job for job in jobs if job not in decoded]
        hidden = [decoded[job] if job in decoded else self._last_hidden[job.prefix] for job in jobs]
        return self._policy.logits(torch.stack(hidden))

    def _reserve(self, needed: Footprint) -> None:
        """Grow the cache to hold `needed`. It shrinks only where growing alone would pass the budget."""
        grown = Footprint(*map(max, astuple(self._held), astuple(needed)))
        if grown != self._held:
            self._held = held = grown if grown.tokens <= self._cache_tokens else needed
            self._prefixes.resize(held.prefixes, held.prefix_length)
            self._responses.resize(held.responses, held.response_length)

    def _decode(self) -> dict[Job, Tensor]:
        jobs = self._responses.owners
        attend = DecodeAttention(self._prefixes, self._responses, self._device)
        hidden = self._policy.hidden([job.ids[-1] for job in jobs], [job.length - 1 for job in jobs], attend)
        return dict(zip(jobs, hidden, strict=True))

    def _prefill(self, jobs: Sequence[Job]) -> None:
        """Read new prefixes as one pack, so that even a system message that they share is computed once."""
        tokens = pack([job.request.ids for job in jobs])
        attend = self._policy.kernel(tokens, self._device)
        first = len(self._prefixes.owners)
        lengths = torch.tensor([len(path) for path in tokens.paths])
        rows = torch.arange(first, first + len(jobs)).repeat_interleave(lengths).to(self._device)
        places = torch.cat([torch.arange(len(path)) for path in tokens.paths]).to(self._device)
        sources = torch.cat([torch.from_numpy(path) for path in tokens.paths]).to(self._device)
        layers = zip(self._prefixes.keys, self._prefixes.values, strict=True)

        def attend_and_store(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            keys, values = next(layers)
            keys[rows, :, places], values[rows, :, places] = key[sources], value[sources]
            return attend(query, key, value, scale, window)

        hidden = self._policy.hidden(tokens.ids, tokens.positions, attend_and_store)
        for job, path in zip(jobs, tokens.paths, strict=True):
            self._prefixes.owners.append(job.prefix)
            self._last_hidden[job.prefix] = hidden[path[-1]].clone()


class PlainRunner:
    """For models off the fast path: a forward pass and a cache of the model's own kind for each job."""

    def __init__(self, policy: PlainPolicy) -> None:
        self._policy = policy
        self._caches: dict[Job, object] = {}

    def logits(self, jobs: Sequence[Job], footprint: Footprint) -> Tensor:
        prefilled: dict[bytes, tuple[Tensor, object]] = {}
        states = {}
        for job in jobs:
            if job in self._caches:
                states[job] = self._policy.extend(job.ids[-1:], self._caches[job])
                continue
            if job.prefix not in prefilled:
                prefilled[job.prefix] = self._policy.extend(job.request.ids, None)
            states[job] = copy.deepcopy(prefilled[job.prefix])
        self._caches = {job: cache for job, (_, cache) in states.items()}
        return torch.stack([logits for logits, _ in states.values()])
