"""Hand out the cache's blocks, and share them among jobs that begin with the same tokens."""

import bisect
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from rollwright.engines.builtin import cache
from rollwright.engines.builtin.job import Blocks, Job
from rollwright.models.packing import shared_length


@dataclass(frozen=True)
class Match:
    """The first tokens of a job that another job holds too."""

    source: Job | None = None
    computed: int = 0
    """How many of those tokens are in the cache."""
    shared: int = 0
    """How many will be after the source's next pass, which computes them for both jobs."""

    @property
    def blocks(self) -> Blocks:
        """The full blocks that the two jobs can share."""
        return np.empty(0, np.int32) if self.source is None else self.source.blocks[: self.shared // cache.BLOCK_SIZE]


class BlockPool:
    """A block is free once no running job and no finished turn refers to it.

    A finished turn keeps its blocks for its conversation's next one. The oldest turns give way when blocks run short.
    """

    def __init__(self, capacity: int, *, is_recurrent: bool) -> None:
        self._is_recurrent = is_recurrent
        self.capacity = capacity
        """`take` passes the capacity only where the running jobs alone need more."""
        self.size = 1
        """No block from this number on has been used. Block 0 is the one that padding rows write to."""
        self.copies: dict[int, int] = {}
        """The blocks that must be filled before the next pass, each with its source."""
        self._of_running, self._of_turns = np.ones(1, np.int32), np.zeros(1, np.int32)
        self._running: list[tuple[bytes, Job]] = []
        """Sorted, so that the job which shares most with a new one is its neighbour."""
        self._turns: dict[Job, None] = {}
        self._conversations: defaultdict[str | None, list[Job]] = defaultdict(list)

    @property
    def available(self) -> int:
        """The blocks that are free, or that only finished turns hold."""
        return self.capacity - int(np.count_nonzero(self._of_running))

    @property
    def is_empty(self) -> bool:
        return not self._running and not self._turns

    def match(self, job: Job) -> Match:
        """Find the job that saves this one the most work.

        Turns serve only their own conversation, so that an evaluation cannot sway the last bits of the next step.
        """
        place = self._place(job)
        sources = [each for _, each in self._running[max(0, place - 1) : place + 1]]
        sources += self._conversations.get(job.request.conversation_id, [])
        matches = [self._match(job, source) for source in sources]
        return max(matches, key=lambda each: (each.shared, each.computed), default=Match())

    def needed(self, job: Job, match: Match) -> int:
        """Count the available blocks that `allocate` would use up."""
        return cache.blocks_for(len(job.context.ids)) - int(np.count_nonzero(self._of_running[match.blocks]))

    def allocate(self, job: Job, match: Match) -> None:
        """Give a job the blocks for its context, and all that its source has computed of it."""
        source, shared = match.source, match.blocks
        self._of_running[shared] += 1
        job.blocks = np.append(shared, self.take(cache.blocks_for(len(job.context.ids)) - len(shared)))
        job.computed, job.states = match.computed, ()
        if source is not None and match.computed:
            job.states = source.states
            if source.routes is not None:
                job.record_routes(0, source.routes[: match.computed])
            if match.computed > len(shared) * cache.BLOCK_SIZE:  # both will write to this block, so each needs its own
                block = int(source.blocks[len(shared)])
                self.copies[int(job.blocks[len(shared)])] = self.copies.get(block, block)
        self._running.insert(self._place(job), (job.context.keys.tobytes(), job))

    def take(self, count: int) -> Blocks:
        """Return blocks for a running job. The lowest numbers come first, so that the cache can stay small."""
        while self._turns and np.count_nonzero(self._of_running | self._of_turns) + count > self.capacity:
            self._evict(next(iter(self._turns)))
        if len(self._of_running) < self.size + count:
            more = (0, self.size + count)
            self._of_running, self._of_turns = np.pad(self._of_running, more), np.pad(self._of_turns, more)
        blocks = np.flatnonzero((self._of_running | self._of_turns) == 0)[:count].astype(np.int32)
        self._of_running[blocks] = 1
        self.size = max(self.size, int(blocks.max(initial=0)) + 1)
        return blocks

    def free(self, job: Job) -> None:
        self._of_running[job.blocks] -= 1
        place = self._place(job) - 1
        while self._running[place][1] is not job:
            place -= 1
        del self._running[place]

    def keep_turn(self, job: Job) -> None:
        """Keep the blocks of a job that was just freed, in place of those of the turn that it extends."""
        self._of_turns[job.blocks] += 1
        for turn in list(self._conversations[job.request.conversation_id]):
            if shared_length(turn.context.keys, job.context.keys) == turn.computed:
                self._evict(turn)
        self._turns[job] = None
        self._conversations[job.request.conversation_id].append(job)

    def limit_turns(self, count: int) -> None:
        while len(self._turns) > max(0, count):
            self._evict(next(iter(self._turns)))

    def _evict(self, turn: Job) -> None:
        self._of_turns[turn.blocks] -= 1
        del self._turns[turn]
        (others := self._conversations[turn.request.conversation_id]).remove(turn)
        if not others:
            del self._conversations[turn.request.conversation_id]

    def _place(self, job: Job) -> int:
        return bisect.bisect_right(self._running, job.context.keys.tobytes(), key=lambda each: each[0])

    def _match(self, job: Job, source: Job) -> Match:
        """At least one token is left to compute, since the next token is drawn from its output."""
        equal = shared_length(source.context.keys, job.context.keys)
        computed = job.context.around_image(min(equal, source.computed, len(job.context.ids) - 1))[0]
        if self._is_recurrent and not (computed == source.computed and source.states):
            computed = 0  # a recurrent state is known only where the source stands
        return Match(source, computed, equal if source.is_prefilling and computed == source.computed else computed)
