"""Choose what runs in the next step: first come, first served, and the last to come gives way when the cache is full.

A request that is over the cache's capacity by itself runs alone.
"""

import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollwright.engines.builtin import cache
from rollwright.engines.builtin.batch import DecodeBatch
from rollwright.engines.builtin.blocks import BlockPool, Match
from rollwright.engines.builtin.job import Job

PREFILL_TOKENS = 4096
"""The tokens that one pass of prefill computes, which bounds its activations. A longer prompt is read in chunks."""
CACHED_PER_TOKEN = 8
"""Prefill copies the keys and values that it finds in the cache. So many of those count as one token."""
_TOKENS_PER_STATE = 512
"""Prefill holds each context's recurrent states beside the cache's. They count as so many tokens."""
_JOBS_PER_STEP_OF_DELAY = 16
"""A pass of prefill holds up all who decode. The more they are, the longer arrivals wait to share one."""


@dataclass(frozen=True)
class SchedulerLimits:
    blocks: int
    running: int
    prefill_tokens: int

    def halved(self) -> "SchedulerLimits":
        return SchedulerLimits(self.blocks // 2, max(1, self.running // 2), max(1, self.prefill_tokens // 2))


class Chunk(NamedTuple):
    """The tokens of a job's context that one pass of prefill computes."""

    job: Job
    start: int
    end: int


class Scheduler:
    def __init__(self, limits: SchedulerLimits, batch: DecodeBatch, *, rope_switch: int | None) -> None:
        self.limits, self._is_recurrent, self._rope_switch = limits, bool(batch.cache.states), rope_switch
        self.batch, self.pool = batch, BlockPool(limits.blocks, is_recurrent=self._is_recurrent)
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, None] = {}
        """In the order of their admission. Those that are not in the batch are in `_prefilling`."""
        self._prefilling: list[Job] = []
        self._steps_since_prefill = 0
        self._was_full = False
        """Whether the last pass of prefill took all that it could. Those that it left gain nothing by waiting."""

    def add(self, job: Job) -> None:
        job.context = job.context_of(job.length, self._rope_switch)
        self.waiting.append(job)

    def cancel(self, job: Job) -> None:
        if job in self.running:
            self.remove(job)
        elif job in self.waiting:
            self.waiting.remove(job)

    def schedule(self) -> list[Chunk]:
        """Give the batch the blocks for its next step, and return what to prefill beside it."""
        self.pool.capacity = self.limits.blocks
        while len(rows := self.batch.short_of_blocks()) > max(0, self.pool.available) and len(self.running) > 1:
            self.preempt(next(reversed(self.running)))
        if len(rows):
            self.batch.append_blocks(rows, self.pool.take(len(rows)))
        self._steps_since_prefill += 1
        is_delayed = self._steps_since_prefill <= len(self.batch) // _JOBS_PER_STEP_OF_DELAY
        return [] if is_delayed and not self._was_full else self._chunks()

    def go_on(self, job: Job) -> None:
        """Let a job decode. If it has passed RoPE's switch it is read again, since all its keys and values change."""
        switch = None if job.context.is_long else self._rope_switch
        if switch is not None and job.length > switch:
            self.preempt(job)
        elif job not in self.batch:
            self.batch.add(job, job.max_length if switch is None else min(job.max_length, switch + 1))

    def preempt(self, job: Job) -> None:
        """Take a job's blocks away. It keeps its tokens, and reads them again when it is next admitted."""
        self.remove(job)
        job.context = job.context_of(job.length, self._rope_switch)
        self.waiting.appendleft(job)

    def remove(self, job: Job) -> None:
        """Take out a running job. If it has finished a turn, its blocks are kept for the next one."""
        is_kept = job.request.is_turn and job.finish_reason is not None and bool(self.batch.cache.keys)
        if job in self.batch:
            self.batch.remove(job, with_states=is_kept)
        del self.running[job]
        self.pool.free(job)
        if is_kept:
            job.context, job.computed = job.context_of(job.length - 1, self._rope_switch), job.length - 1
            self.pool.keep_turn(job)
            self.limit_turns()
        else:
            job.states = ()

    def limit_turns(self) -> None:
        """Finished turns hold their recurrent states apart, so those must fit in what the cache has not yet taken."""
        most, tensors = 2 * self.limits.running, self.batch.cache
        if self._is_recurrent:
            budget = self.limits.blocks * tensors.block_bytes + self.limits.running * tensors.row_bytes
            most = min(most, (budget - tensors.nbytes) // tensors.row_bytes)
        self.pool.limit_turns(most)

    def blocks_ahead(self, tokens: int) -> int:
        """Count the blocks that the running jobs take at most in so many more steps."""
        lengths = dict(zip(self.batch.jobs, self.batch.lengths.tolist(), strict=True))
        return sum(cache.blocks_for(min(tokens, job.max_length - lengths.get(job, job.length))) for job in self.running)

    def _chunks(self) -> list[Chunk]:
        """Go on with the prompt that the last pass left unfinished, and then admit jobs while tokens are left.

        Jobs with the same context cost nothing more and come along, so only one context is ever left unfinished.
        """
        budget, chunks = self.limits.prefill_tokens, []
        if unfinished := [job for job in self._prefilling if job in self.running and job.is_prefilling]:
            end = _chunk_end(unfinished[0], unfinished[0].computed + budget)
            chunks += [Chunk(job, job.computed, end) for job in unfinished]
            budget -= self._cost(unfinished[0].computed, end)
        while self.waiting and len(self.running) < self.limits.running:
            match = self.pool.match(job := self.waiting[0])
            is_twin = bool(chunks) and _is_twin(job, match, chunks[-1].job)
            if (budget <= 0 and not is_twin) or not self._has_room(job, match):
                break
            self._admit(match)
            end = chunks[-1].end if is_twin else _chunk_end(job, match.shared + budget)
            chunks.append(Chunk(job, job.computed, end))
            budget -= 0 if is_twin else self._cost(match.shared, end)
        self._prefilling = [chunk.job for chunk in chunks if chunk.end < chunk.job.length]
        self._was_full = budget <= 0
        if chunks:
            self._steps_since_prefill = 0
        return chunks

    def _cost(self, start: int, end: int) -> int:
        """Return the memory that reading a context from `start` to `end` takes, counted in tokens."""
        return end - start + start // CACHED_PER_TOKEN + _TOKENS_PER_STATE * self._is_recurrent

    def _has_room(self, job: Job, match: Match) -> bool:
        """Every running job must be able to take one more block, or the new one would be preempted at once."""
        return not self.running or self.pool.needed(job, match) + len(self.running) < self.pool.available

    def _admit(self, match: Match) -> None:
        job = self.waiting.popleft()
        self.pool.allocate(job, match)
        self.running[job] = None
        job.admitted_at = job.admitted_at or time.monotonic()


def _chunk_end(job: Job, wanted: int) -> int:
    return job.context.around_image(min(wanted, len(job.context.ids)))[1]


def _is_twin(job: Job, match: Match, other: Job) -> bool:
    return match.computed == other.computed and np.array_equal(job.context.keys, other.context.keys)
