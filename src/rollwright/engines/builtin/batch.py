"""The jobs that are decoding, as rows of arrays, so that a step costs no Python for each of them."""

import numpy as np
from numpy.typing import NDArray

from rollwright.core.routes import route_type
from rollwright.engines.builtin import cache, sampler
from rollwright.engines.builtin.cache import KVCache
from rollwright.engines.builtin.job import Blocks, Job
from rollwright.models.routing import RouteShape

ROW = np.dtype(
    [
        ("token", np.int32),  # the newest, which the next step reads
        ("position", np.int32),  # that token's rotary position
        ("is_long", np.int32),
        ("length", np.int32),  # of the sequence, with that token
        ("settings", sampler.SETTINGS),
        ("limit", np.int32),  # the length at which the job ends, or passes RoPE's switch
        ("seed", np.uint64),
    ]
)
_PADDING = np.array((0, 0, 0, 1, sampler.PLAIN_SETTINGS, 0, 0), ROW)
_FIRST_WIDTH = 32

Output = NDArray[np.int32]
"""[rows, 2 + routers x top_k]: each row's token, the bits of its logprob, and the routes of the token that was read."""


class DecodeBatch:
    """The jobs have the first rows. The others are padding, with which a step can run at any larger size."""

    def __init__(self, size: int, kv_cache: KVCache, routers: RouteShape | None) -> None:
        self.cache, self._routers = kv_cache, routers
        self.jobs: list[Job] = []
        self.with_grammar: set[Job] = set()
        self.rows = np.full(size, _PADDING)
        self.table = np.zeros((size, _FIRST_WIDTH), np.int32)
        """Each row's blocks, and then zeros."""
        self._row_of: dict[Job, int] = {}
        self._outputs = np.zeros((0, 2 + (routers.routers * routers.top_k if routers else 0)), np.int32)
        """Each step's output, in the slot of the token that the step read. So it is paged as the cache is."""

    def __len__(self) -> int:
        return len(self.jobs)

    def __contains__(self, job: Job) -> bool:
        return job in self._row_of

    @property
    def lengths(self) -> NDArray[np.int32]:
        return self.rows["length"][: len(self)]

    def add(self, job: Job, limit: int) -> None:
        """Add a job that has been prefilled and has drawn a token."""
        row, settings, limit = len(self), sampler.settings_of(job.request.sampling), min(limit, 2**31 - 1)
        self.cache.set_states(row, job.states)
        self.rows[row] = job.ids[-1], job.position, job.context.is_long, job.length, settings, limit, job.request.seed
        self.widen(len(job.blocks))
        self.table[row, : len(job.blocks)] = job.blocks
        self._row_of[job], job.states = row, ()
        self.jobs.append(job)
        if job.matcher is not None:
            self.with_grammar.add(job)

    def remove(self, job: Job, *, with_states: bool = False) -> None:
        """Hand a job its tokens and blocks, and move the last row into its place."""
        self.collect(job)
        row, last = self._row_of[job], len(self) - 1
        job.blocks = self.table[row, : np.count_nonzero(self.table[row])].copy()
        if with_states:
            job.states = [state.clone() for state in self.cache.states_of(row)]
        if row < last:
            self.cache.set_states(row, self.cache.states_of(last))
            self.rows[row], self.table[row], self.jobs[row] = self.rows[last], self.table[last], self.jobs[last]
            self._row_of[self.jobs[row]] = row
        self.rows[last], self.table[last] = _PADDING, 0
        del self._row_of[job], self.jobs[last]
        self.with_grammar.discard(job)

    def collect(self, job: Job) -> None:
        """Hand a job the tokens that it has drawn since the last time."""
        row, start = self._row_of[job], job.length - 1
        output = self._outputs[cache.slots_of(self.table[row], start, int(self.rows["length"][row]) - 1)]
        job.extend(output)
        if (shape := self._routers) is not None:
            routes = output[:, 2:].reshape(len(output), shape.routers, shape.top_k)
            job.record_routes(start, routes.astype(route_type(shape.experts)))

    def short_of_blocks(self) -> NDArray[np.intp]:
        """Return the rows whose newest token begins a block. Each must be given one before the step."""
        return np.flatnonzero((self.lengths - 1) % cache.BLOCK_SIZE == 0)

    def append_blocks(self, rows: NDArray[np.intp], blocks: Blocks) -> None:
        places = (self.lengths[rows] - 1) // cache.BLOCK_SIZE
        self.widen(int(places.max(initial=0)) + 1)
        self.table[rows, places] = blocks

    def draw_uniforms(self) -> None:
        """Set the random numbers of each row's next token."""
        rows = self.rows[: len(self)]
        rows["settings"]["uniforms"] = sampler.uniforms(rows["seed"], rows["length"])

    def advance(self, output: Output) -> NDArray[np.bool_]:
        """Take a step's output, and return which rows have reached their limit."""
        rows, (blocks, places) = self.rows[: len(self)], np.divmod(self.lengths - 1, cache.BLOCK_SIZE)
        if (missing := self.cache.blocks * cache.BLOCK_SIZE - len(self._outputs)) > 0:
            self._outputs = np.pad(self._outputs, ((0, missing), (0, 0)))
        self._outputs[self.table[np.arange(len(rows)), blocks] * cache.BLOCK_SIZE + places] = output
        rows["token"] = output[:, 0]
        rows["length"] += 1
        rows["position"] += 1
        reached: NDArray[np.bool_] = rows["length"] >= rows["limit"]
        return reached

    def widen(self, blocks: int) -> None:
        """Make room in the table for so many blocks in a row."""
        while self.table.shape[1] < blocks:
            self.table = np.pad(self.table, ((0, 0), (0, self.table.shape[1])))
