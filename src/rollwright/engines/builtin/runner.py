"""Compute the next logits of a batch of jobs. A runner owns the KV cache."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rollwright.core.routes import Routes, join_routes
from rollwright.engines.builtin.cache import KVCache
from rollwright.engines.builtin.decoding import DecodeAttention
from rollwright.engines.builtin.job import Job
from rollwright.engines.builtin.prefix_cache import Block, CachedTurn, PrefixCache
from rollwright.engines.builtin.scheduler import Budget, Footprint
from rollwright.models.blockwise import Scoring
from rollwright.models.costs import Flops
from rollwright.models.language_model import LanguageModel, PackedInputs, PackedModel, PlainModel
from rollwright.models.packing import Context, Pack
from rollwright.models.recurrence import RememberingRecurrence, SteppingRecurrence


class ModelRunner(Protocol):
    @property
    def flops(self) -> float:
        """FLOPs of all forward passes so far."""

    def logits(self, jobs: Sequence[Job], footprint: Footprint) -> tuple[Tensor, list[Routes | None]]:
        """Return logits [jobs, vocabulary], and the routes of the tokens that each job processed to get them.

        A job is either new, or was in the last call and has gained one token since.
        """

    def cache_turns(self, jobs: Sequence[Job]) -> None:
        """Put these jobs, which ended with the last call, in the prefix cache for their next turns."""


def make_runner(policy: LanguageModel, budget: Budget, prefix_cache: PrefixCache) -> ModelRunner:
    if isinstance(policy, PackedModel):
        runner = PackedRunner(policy, budget, prefix_cache)
        return runner if policy.rope_switch is None else SwitchingRunner(runner, policy.rope_switch)
    assert isinstance(policy, PlainModel)
    return PlainRunner(policy)


@dataclass(frozen=True)
class _ModelState:
    """The model's state after prefill or a decode step."""

    hidden: Tensor
    routes: Routes | None
    next_position: int
    states: Sequence[Tensor] = ()


class PackedRunner:
    """Runs all jobs in one forward pass, with one copy of each prompt's keys and values."""

    def __init__(self, policy: PackedModel, budget: Budget, prefix_cache: PrefixCache) -> None:
        self._policy, self._budget, self._prefix_cache, self._device = policy, budget, prefix_cache, policy.model.device
        self._prefixes: KVCache[bytes] = KVCache(policy.layers, (), policy.model.dtype, self._device)
        self._responses: KVCache[Job] = KVCache(policy.layers, policy.states, policy.model.dtype, self._device)
        self._held, self._costs, self.flops = Footprint(), Flops(policy), 0.0
        self._prefilled: dict[bytes, _ModelState] = {}
        """The state after each cached prefix, which gives any further response to it its first token."""
        self._positions: dict[Job, int] = {}

    def logits(self, jobs: Sequence[Job], footprint: Footprint) -> tuple[Tensor, list[Routes | None]]:
        prefixes = {job.prefix_key for job in jobs}
        self._responses.keep(set(jobs))
        self._prefixes.keep(prefixes)
        self._prefilled = {key: output for key, output in self._prefilled.items() if key in prefixes}
        self._reserve(footprint)

        outputs = self._decode() if self._responses.owners else {}
        outputs |= self._admit([job for job in jobs if job not in outputs])
        self._positions = {job: output.next_position for job, output in outputs.items()}
        hidden = torch.stack([outputs[job].hidden for job in jobs])
        self.flops += self._costs.of_pass([], [], len(jobs))
        return self._policy.logits(hidden), [outputs[job].routes for job in jobs]

    def cache_turns(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            keys = job.processed.keys
            prefix = self._prefix_cache.prefix_like(keys[: job.prefix_length])
            prefix = prefix or Block(self._prefixes.copy_of(job.prefix_key, job.prefix_length)[0])
            own, states = self._responses.copy_of(job, len(keys) - job.prefix_length)
            self._prefix_cache.put(CachedTurn(job.request.conversation_id, keys, prefix, Block(own), states))
        self._make_room()

    def _make_room(self) -> None:
        self._prefix_cache.shrink_to(self._budget.tokens - self._held.tokens(self._budget.state_tokens))

    def _reserve(self, needed: Footprint) -> None:
        """Grow the cache to hold `needed`. It shrinks only where growing alone would pass the budget."""
        grown = self._held.union(needed)
        if grown != self._held:
            self._held = held = grown if self._budget.holds(grown) else needed
            self._make_room()
            self._prefixes.resize(held.prefixes, held.prefix_length)
            self._responses.resize(held.responses, held.response_length)

    def _decode(self) -> dict[Job, _ModelState]:
        jobs = self._responses.owners
        ids, positions = np.array([job.ids[-1] for job in jobs]), np.array([self._positions[job] for job in jobs])
        is_long = np.array([job.context.is_long for job in jobs])
        flat = PackedInputs(ids, positions, is_long=is_long if is_long.any() else None)
        self.flops += self._costs.of_pass([1] * len(jobs), [job.length for job in jobs], 0)
        attend = DecodeAttention(self._prefixes, self._responses, self._device)
        hidden, routing = self._policy.hidden(flat, attend, SteppingRecurrence(self._responses.states))
        routes = [None] * len(jobs) if routing is None else routing.used()[:, None]
        rows = zip(jobs, hidden, routes, strict=True)
        return {job: _ModelState(state, route, self._positions[job] + 1) for job, state, route in rows}

    def _admit(self, jobs: Sequence[Job]) -> dict[Job, _ModelState]:
        """Give each new job a row, and prefill what no earlier job has prefilled for it."""
        rows = {job: row for row, job in enumerate(jobs, len(self._responses.owners))}
        self._responses.owners += jobs
        fresh = {
            job.input_key: job
            for job in jobs
            if job.input_key == job.prefix_key and job.input_key not in self._prefilled
        }
        to_prefill = [*fresh.values(), *(job for job in jobs if job.input_key != job.prefix_key)]
        found = {job: self._prefix_cache.find(job) for job in to_prefill}
        hits = {job: hit for job, hit in found.items() if hit is not None}
        misses = [job for job in to_prefill if job not in hits]
        # Many jobs may pass RoPE's switch in one step, and the scheduler has not counted their tokens.
        short, long = ([job for job in misses if job.context.is_long == kind] for kind in (False, True))
        for some in filter(None, [short, *([job] for job in long)]):
            pack, inputs = self._policy.lay_out([job.context for job in some])
            self._prefill(some, rows, pack, inputs, ())
        if hits:
            pack, inputs = self._policy.lay_out_rests([(job.context, count) for job, (_, count) in hits.items()])
            self._prefill(list(hits), rows, pack, inputs, list(hits.values()))
        for job, row in rows.items():
            for stored, state in zip(self._responses.states, self._prefilled[job.input_key].states, strict=True):
                stored[row] = state
        return {job: self._prefilled[job.input_key] for job in jobs}

    def _prefill(
        self,
        jobs: Sequence[Job],
        rows: dict[Job, int],
        tokens: Pack,
        flat: PackedInputs,
        known: Sequence[tuple[CachedTurn, int]],
    ) -> None:
        """Prefill as one pack, so that a prompt, and even a system message that prompts share, is computed once.

        `known` is empty, or has for each job the entry that holds its first tokens, and how many they are.
        """
        prefix_paths, own_paths = {}, {}
        for job, path in zip(jobs, tokens.paths, strict=True):
            own_paths[rows[job]] = path[job.prefix_length :]
            if job.prefix_key not in self._prefixes.owners:
                prefix_paths[len(self._prefixes.owners)] = path[: job.prefix_length]
                self._prefixes.owners.append(job.prefix_key)
        stores = self._prefixes.writer(prefix_paths), self._responses.writer(own_paths)
        attend = self._policy.kernel(tokens, self._device)
        recur = RememberingRecurrence(tokens, self._device, [entry.states for entry, _ in known])
        numbers = itertools.count()
        sizes, lengths = [span.size for span in tokens.spans], [len(span.path) for span in tokens.spans]
        mixed = sum(int((path < tokens.size).sum()) for path in tokens.paths)
        self.flops += self._costs.of_pass(sizes, lengths, 0, flat.images, mixed=mixed)

        def with_known(new: Tensor) -> Tensor:
            number = next(numbers)
            return torch.cat([new, *(entry.first(count, number) for entry, count in known)]) if known else new

        def attend_and_store(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            key, value = with_known(key), with_known(value)
            for store in stores:
                store(key, value)
            return attend(query, key, value, scoring)

        hidden, routing = self._policy.hidden(flat, attend_and_store, recur)
        used = None if routing is None else routing.used()
        for job, path, states in zip(jobs, tokens.paths, recur.states, strict=True):
            replayed = 0 if job.request.routes is None else len(job.request.routes)
            routes = None if used is None else used[path[replayed:]]
            position = int(flat.positions[:, path[path < tokens.size]].max()) + 1
            self._prefilled[job.input_key] = _ModelState(hidden[path[-1]].clone(), routes, position, states)


class _LongJob(Job):
    """Stands in for a job that has passed RoPE's switch. Its request holds all the tokens that the job had then."""

    @cached_property
    def context(self) -> Context:
        return replace(super().context, is_long=True)

    @property
    def processed(self) -> Context:
        return replace(super().processed, is_long=True)


class SwitchingRunner:
    """Reads a job's tokens again when it passes RoPE's switch, since all their keys and values change there."""

    def __init__(self, runner: PackedRunner, switch: int) -> None:
        self._runner, self._switch = runner, switch
        self._long: dict[Job, Job] = {}

    @property
    def flops(self) -> float:
        return self._runner.flops

    def logits(self, jobs: Sequence[Job], footprint: Footprint) -> tuple[Tensor, list[Routes | None]]:
        self._long = {job: self._long.get(job) or self._stand_in(job) for job in jobs if job.length > self._switch}
        jobs = [self._as_read(job) for job in jobs]
        prefixes = len({job.prefix_key for job in jobs})  # a prompt is held twice while its rollouts are on both sides
        return self._runner.logits(jobs, replace(footprint, prefixes=max(prefixes, footprint.prefixes)))

    def cache_turns(self, jobs: Sequence[Job]) -> None:
        self._runner.cache_turns([self._as_read(job) for job in jobs])

    def _stand_in(self, job: Job) -> Job:
        ids, routes = (
            np.append(job.request.ids, np.array(job.ids, np.int32)),
            join_routes(job.context.routes, *job.routes),
        )
        return _LongJob(replace(job.request, ids=ids, routes=routes, prompt_length=job.prefix_length), job.result)

    def _as_read(self, job: Job) -> Job:
        if (long := self._long.get(job)) is None:
            return job
        taken = len(long.request.ids) - len(job.request.ids)
        long.ids, long.routes = job.ids[taken:], job.routes[taken:]
        return long


class PlainRunner:
    """Runs a model that is off the fast path, with a forward pass and a cache of the model's own for each job."""

    def __init__(self, policy: PlainModel) -> None:
        self._policy, self._costs, self.flops = policy, Flops(policy), 0.0
        self._caches: dict[Job, object] = {}

    def logits(self, jobs: Sequence[Job], footprint: Footprint) -> tuple[Tensor, list[Routes | None]]:
        prefilled: dict[bytes, tuple[Tensor, object]] = {}
        states = {}
        for job in jobs:
            if job in self._caches:
                context = Context(np.append(job.request.ids, job.ids), job.request.pixels)
                states[job] = self._policy.extend(context, self._caches[job])
                self.flops += self._costs.of_pass([1 if self._policy.caches else job.length], [job.length], 1)
                continue
            if job.input_key not in prefilled:
                self.flops += self._costs.of_pass([job.length], [job.length], 1, filter(None, [job.request.pixels]))
                prefilled[job.input_key] = self._policy.extend(job.context, None)
            states[job] = copy.deepcopy(prefilled[job.input_key])
        self._caches = {job: cache for job, (_, cache) in states.items()}
        return torch.stack([logits for logits, _ in states.values()]), [None] * len(jobs)

    def cache_turns(self, jobs: Sequence[Job]) -> None:
        """Such a cache takes one token at a time, so prefilling a conversation again is faster."""
