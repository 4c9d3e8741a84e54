"""Choose the requests that run in the next pass: first come, first served, under a memory budget.

A request that is over the budget by itself runs alone.
"""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from itertools import chain

from rollwright.engines.builtin.job import Job
from rollwright.models.packing import shared_length

PREFILL_TOKENS = 4096
"""New prompt tokens in one pass, unless a single prompt has more. It bounds the pass's activations."""


@dataclass(frozen=True)
class Footprint:
    """The cache that some jobs need if all of them run to their limit. Holding it, none is ever evicted."""

    prefixes: int = 0
    prefix_length: int = 0
    responses: int = 0
    response_length: int = 0

    def tokens(self, state: int) -> int:
        """Its size in tokens. `state` is the size of one sequence's recurrent state, in tokens."""
        return self.prefixes * (self.prefix_length + state) + self.responses * (self.response_length + state)

    def union(self, other: "Footprint") -> "Footprint":
        return Footprint(*map(max, astuple(self), astuple(other)))

    def plus(self, job: Job, *, new_prefix: bool) -> "Footprint":
        return Footprint(
            self.prefixes + new_prefix,
            max(self.prefix_length, job.prefix_length),
            self.responses + 1,
            max(self.response_length, job.max_own_tokens),
        )


@dataclass(frozen=True)
class Budget:
    tokens: int
    state_tokens: int = 0

    def holds(self, footprint: Footprint) -> bool:
        return footprint.tokens(self.state_tokens) <= self.tokens


@dataclass(frozen=True)
class Limits:
    """What one batch may take."""

    cache: Budget
    running: int
    prefill_tokens: int

    def halved(self) -> "Limits":
        cache = replace(self.cache, tokens=self.cache.tokens // 2)
        return Limits(cache, max(1, self.running // 2), self.prefill_tokens // 2)

    def cut_to(self, footprint: Footprint) -> "Limits":
        cache = replace(self.cache, tokens=min(self.cache.tokens, footprint.tokens(self.cache.state_tokens)))
        return replace(self, cache=cache, running=min(self.running, footprint.responses))


class Scheduler:
    def __init__(self, budget: Budget, max_running: int) -> None:
        self.limits = self._standing = Limits(budget, max_running, PREFILL_TOKENS)
        """After memory has run out, the limits are below the standing ones until the engine is next idle."""
        self._largest = Footprint()
        """It covers every batch since the engine was last idle, as the cache does."""
        self._retried: Job | None = None
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []

    def __iter__(self) -> Iterator[Job]:
        return chain(self._running, self._waiting)

    def add(self, job: Job) -> None:
        self._waiting.append(job)

    def next_batch(self) -> tuple[list[Job], Footprint]:
        """Drop the jobs that are done, and give their places to waiting ones."""
        running = self._running = [job for job in self._running if not job.done]
        footprint, prefixes = Footprint(), set()
        for job in running:
            footprint = footprint.plus(job, new_prefix=job.prefix_key not in prefixes)
            prefixes.add(job.prefix_key)

        prefill, last_prefilled = 0, None
        while self._waiting and len(running) < self.limits.running:
            job = self._waiting[0]
            if not job.done:
                keys, new_prefix = job.context.keys, job.prefix_key not in prefixes
                grown = footprint.plus(job, new_prefix=new_prefix)
                if running and not self.limits.cache.holds(grown):
                    break
                if new_prefix or job.prefix_length < len(keys):
                    prefill += len(keys) - (0 if last_prefilled is None else shared_length(last_prefilled, keys))
                    if last_prefilled is not None and prefill > self.limits.prefill_tokens:
                        break
                    last_prefilled = keys
                footprint = grown
                prefixes.add(job.prefix_key)
                running.append(job)
                job.admitted_at = time.monotonic()
            self._waiting.popleft()
        if running:
            self._largest = self._largest.union(footprint)
        else:
            self._largest, self.limits = Footprint(), self._standing
        return list(running), footprint

    def back_off(self) -> bool:
        """Lower the limits, since memory has run out. Returns False if one job has now run out twice on its own.

        The work in hand gets half of what failed. Later work gets half of the standing limits, since a batch that
        happened to be small says little of what fits.
        """
        failed, self._largest = self._largest, Footprint()
        if failed.responses > 1:
            self.limits, self._standing = self.limits.cut_to(failed).halved(), self._standing.halved()
            return True
        is_first_time, self._retried = self._retried is not self._running[0], self._running[0]
        return is_first_time

    def restart_running(self) -> None:
        for job in self._running:
            job.restart()
        self._waiting.extendleft(reversed(self._running))
        self._running = []
