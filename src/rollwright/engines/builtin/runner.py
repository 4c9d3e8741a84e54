"""From a batch of jobs to their next logits. A runner owns the cache."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rollwright.core.routes import Routes
from rollwright.engines.builtin.cache import Rows
from rollwright.engines.builtin.decoding import DecodeAttention
from rollwright.engines.builtin.job import Job
from rollwright.engines.builtin.prefix_cache import Entry, PrefixCache, Stretch
from rollwright.engines.builtin.scheduler import Budget, Footprint
from rollwright.models.costs import Flops
from rollwright.models.language_model import LanguageModel, PackedInputs, PackedModel, PlainModel
from rollwright.models.packing import Context, Pack
from rollwright.models.recurrence import RememberingRecurrence, SteppingRecurrence


class Runner(Protocol):
    flops: float
    """Of its passes so far."""

    def logits(self, jobs: Sequence[Job], footprint: Footprint) -> tuple[Tensor, list[Routes | None]]:
        """[jobs, vocabulary], and the new routes of what each job read to get them.

        A job is either new, or was in the last call and has gained one token since.
        """

    def shelve(self, jobs: Sequence[Job]) -> None:
        """Keep what these jobs have read for their next turns. They ended with the last call."""


def make_runner(policy: LanguageModel, budget: Budget, shelf: PrefixCache) -> Runner:
    if isinstance(policy, PackedModel):
        return PackedRunner(policy, budget, shelf)
    assert isinstance(policy, PlainModel)
    return PlainRunner(policy)


@dataclass(frozen=True)
class _Reading:
    """Where the model stands once it has read some tokens."""

    hidden: Tensor
    routes: Routes | None
    next_position: int
    states: Sequence[Tensor] = ()


class PackedRunner:
    def __init__(self, policy: PackedModel, budget: Budget, shelf: PrefixCache) -> None:
        self._policy, self._budget, self._shelf, self._device = policy, budget, shelf, policy.model.device
        self._prefixes: Rows[bytes] = Rows(policy.layers, (), policy.model.dtype, self._device)
        self._responses: Rows[Job] = Rows(policy.layers, policy.states, policy.model.dtype, self._device)
        self._held, self._costs, self.flops = Footprint(), Flops(policy), 0.0
        self._openings: dict[bytes, _Reading] = {}
        """For cached prefixes, what gives any further response to them its first token."""
        self._positions: dict[Job, int] = {}

    def logits(self, jobs: Sequence[Job], footprint: Footprint) -> tuple[Tensor, list[Routes | None]]:
        prefixes = {job.prefix for job in jobs}
        self._responses.keep(set(jobs))
        self._prefixes.keep(prefixes)
        self._openings = {key: reading for key, reading in self._openings.items() if key in prefixes}
        self._reserve(footprint)

        readings = self._decode() if self._responses.owners else {}
        readings |= self._admit([job for job in jobs if job not in readings])
        self._positions = {job: reading.next_position for job, reading in readings.items()}
        hidden = torch.stack([readings[job].hidden for job in jobs])
        self.flops += self._costs.of_pass([], [], len(jobs))
        return self._policy.logits(hidden), [readings[job].routes for job in jobs]

    def shelve(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            keys = job.read.keys
            prefix = self._shelf.prefix_like(keys[: job.start])
            prefix = prefix or Stretch(self._prefixes.copy_of(job.prefix, job.start)[0])
            own, states = self._responses.copy_of(job, len(keys) - job.start)
            self._shelf.put(Entry(job.request.conversation_id, keys, prefix, Stretch(own), states))
        self._make_room()

    def _make_room(self) -> None:
        self._shelf.shrink_to(self._budget.tokens - self._held.tokens(self._budget.state_tokens))

    def _reserve(self, needed: Footprint) -> None:
        """Grow the cache to hold `needed`. It shrinks only where growing alone would pass the budget."""
        grown = Footprint(*map(max, astuple(self._held), astuple(needed)))
        if grown != self._held:
            self._held = held = grown if self._budget.holds(grown) else needed
            self._make_room()
            self._prefixes.resize(held.prefixes, held.prefix_length)
            self._responses.resize(held.responses, held.response_length)

    def _decode(self) -> dict[Job, _Reading]:
        jobs = self._responses.owners
        flat = PackedInputs(np.array([job.ids[-1] for job in jobs]), np.array([self._positions[job] for job in jobs]))
        self.flops += self._costs.of_pass([1] * len(jobs), [job.length for job in jobs], 0)
        attend = DecodeAttention(self._prefixes, self._responses, self._device)
        hidden, routing = self._policy.hidden(flat, attend, SteppingRecurrence(self._responses.states))
        routes = [None] * len(jobs) if routing is None else routing.used()[:, None]
        rows = zip(jobs, hidden, routes, strict=True)
        return {job: _Reading(state, route, self._positions[job] + 1) for job, state, route in rows}

    def _admit(self, jobs: Sequence[Job]) -> dict[Job, _Reading]:
        """Give each new job a row, and read what no earlier job has read for it."""
        rows = {job: row for row, job in enumerate(jobs, len(self._responses.owners))}
        self._responses.owners += jobs
        fresh = {job.opening: job for job in jobs if job.opening == job.prefix and job.opening not in self._openings}
        if unread := [*fresh.values(), *(job for job in jobs if job.opening != job.prefix)]:
            shelved = {job: found for job in unread if (found := self._shelf.find(job))}
            if anew := [job for job in unread if job not in shelved]:
                self._prefill(anew, rows, *self._policy.lay_out([job.context for job in anew]), ())
            if shelved:
                rests = [(job.context, count) for job, (_, count) in shelved.items()]
                self._prefill(list(shelved), rows, *self._policy.lay_out_rests(rests), list(shelved.values()))
        for job, row in rows.items():
            for stored, state in zip(self._responses.states, self._openings[job.opening].states, strict=True):
                stored[row] = state
        return {job: self._openings[job.opening] for job in jobs}

    def _prefill(
        self,
        jobs: Sequence[Job],
        rows: dict[Job, int],
        tokens: Pack,
        flat: PackedInputs,
        known: Sequence[tuple[Entry, int]],
    ) -> None:
        """As one pack, so that a prompt, and even a system message that prompts share, is computed once.

        `known` is empty, or has for each job the entry that holds its first tokens, and how many they are.
        """
        prefix_paths, own_paths = {}, {}
        for job, path in zip(jobs, tokens.paths, strict=True):
            own_paths[rows[job]] = path[job.start :]
            if job.prefix not in self._prefixes.owners:
                prefix_paths[len(self._prefixes.owners)] = path[: job.start]
                self._prefixes.owners.append(job.prefix)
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

        def attend_and_store(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            key, value = with_known(key), with_known(value)
            for store in stores:
                store(key, value)
            return attend(query, key, value, scale, window)

        hidden, routing = self._policy.hidden(flat, attend_and_store, recur)
        used = None if routing is None else routing.used()
        for job, path, states in zip(jobs, tokens.paths, recur.states, strict=True):
            replayed = 0 if job.request.routes is None else len(job.request.routes)
            routes = None if used is None else used[path[replayed:]]
            position = int(flat.positions[:, path[path < tokens.size]].max()) + 1
            self._openings[job.opening] = _Reading(hidden[path[-1]].clone(), routes, position, states)


class PlainRunner:
    """For models off the fast path: a forward pass and a cache of the model's own kind for each job."""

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
                self.flops += self._costs.of_pass([1], [job.length], 1)
                continue
            if job.opening not in prefilled:
                self.flops += self._costs.of_pass(
                    [job.length], [job.length], job.length, filter(None, [job.request.pixels])
                )
                prefilled[job.opening] = self._policy.extend(job.context, None)
            states[job] = copy.deepcopy(prefilled[job.opening])
        self._caches = {job: cache for job, (_, cache) in states.items()}
        return torch.stack([logits for logits, _ in states.values()]), [None] * len(jobs)

    def shelve(self, jobs: Sequence[Job]) -> None:
        """Such a cache takes one token at a time, so reading a conversation again is faster."""
