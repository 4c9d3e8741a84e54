"""The built-in engine's steps, on the device's thread: schedule, run the model, and settle each result."""

import math
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from rollwright.core.errors import RunError
from rollwright.engines.builtin import sampler, scheduler
from rollwright.engines.builtin.batch import DecodeBatch, Output
from rollwright.engines.builtin.cache import STATES_SHARE, KVCache
from rollwright.engines.builtin.decoding import padded_size
from rollwright.engines.builtin.job import Decode, Job, draw_for
from rollwright.engines.builtin.runner import ModelRunner, make_runner
from rollwright.engines.builtin.scheduler import Chunk, Scheduler, SchedulerLimits
from rollwright.engines.builtin.stops import StopFilter
from rollwright.models.language_model import LanguageModel, PackedModel
from rollwright.models.sampling_view import SamplingView

GROWTH, TOKENS_AHEAD = 1.5, 256
"""The cache grows by this factor at least, and so that every running job can go on for so many tokens."""
STEPS_IN_A_ROW = 8
"""A GPU would idle for a tenth of each step if the result went to the event loop and back every time."""


@dataclass(frozen=True)
class Options:
    cache_bytes: float
    max_running: int
    merges: bool
    compiles: bool


class EngineCore:
    def __init__(self, policy: LanguageModel, options: Options, decode: Decode) -> None:
        self._policy, self._options, self._decode = policy, options, decode
        self._packed = packed = policy if isinstance(policy, PackedModel) else None
        shapes = (packed.layers, packed.states) if packed else ((), ())
        self.cache = KVCache(*shapes, policy.model.dtype, policy.model.device)
        self.limits = self._limits()
        """After memory has run out, the scheduler's are below these until it is next idle."""
        self._stops = StopFilter(policy.model.config.get_text_config().vocab_size, decode)
        self.scheduler = self._scheduler(self.limits)
        self._view: SamplingView[LanguageModel] | None = None
        self._runner: ModelRunner | None = None
        self._finished: list[Job] = []
        self._most_running = 0
        self._retried: Job | None = None
        self.is_stale = False
        """Whether the weights have changed since the last step."""
        self.flops = 0.0

    @property
    def nbytes(self) -> int:
        """What it holds on the device between steps."""
        return sum(each.nbytes for each in (self.cache, self._view, self._runner) if each is not None)

    def run(self, arrived: Iterable[Job], cancelled: Iterable[Job]) -> tuple[int, list[Job]]:
        """Take a step, or on CUDA several unless a job finishes."""
        drawn, finished = self.step(arrived, cancelled)
        for _ in range(STEPS_IN_A_ROW - 1 if self.cache.device.type == "cuda" else 0):
            if finished or not self.scheduler.running:
                break
            more, finished = self.step((), ())
            drawn += more
        return drawn, finished

    @torch.inference_mode()
    def step(self, arrived: Iterable[Job], cancelled: Iterable[Job]) -> tuple[int, list[Job]]:
        """Give each running job its next token. Returns how many were drawn, and the jobs that have finished."""
        queue, batch = self.scheduler, self.scheduler.batch
        for job in arrived:
            self._stops.watch(job.request.sampling)
            queue.add(job)
        for job in cancelled:
            queue.cancel(job)
        chunks, drawn = queue.schedule(), len(batch)
        if queue.running:
            runner = self._prepare()
            if batch:
                batch.draw_uniforms()
                self._after_decode(runner.decode(batch))
            if chunks:
                drawn += self._after_prefill(chunks, runner.prefill(chunks))
            self.flops, runner.flops = self.flops + runner.flops, 0.0
        if not queue.running and not queue.waiting:
            self._rest()
        finished, self._finished = self._finished, []
        return drawn, finished

    @torch.inference_mode()
    def abort(self) -> None:
        """Leave every job with the tokens that it has, and forget all that the cache holds."""
        batch = self.scheduler.batch
        for job in batch.jobs:
            batch.collect(job)
        self.scheduler, self._finished = self._scheduler(self.limits), []
        self.scheduler.batch.widen(batch.table.shape[1])  # the graphs are captured for this width
        self._rest()

    def release(self) -> None:
        """Free the cache, the copies of weights and the graphs. The next step makes them again."""
        self._view = self._runner = None
        self.cache.resize_blocks(0)
        self.cache.resize_rows(0)

    def back_off(self) -> bool:
        """Start the running jobs again under lower limits, since memory has run out. The same seeds draw the same.

        The work in hand gets half of what failed. Later work gets half of the standing limits, since a batch that
        happened to be small says little of what fits. Returns False if one job has now run out twice on its own.
        """
        old, limits = self.scheduler, self.scheduler.limits
        jobs = [job for job in dict.fromkeys([*old.running, *old.waiting]) if job not in self._finished]
        if (most := max(self._most_running, len(old.running))) > 1:
            blocks = min(limits.blocks, max(self.cache.blocks, old.pool.size)) if self._packed else limits.blocks
            limits, self.limits = replace(limits, blocks=blocks, running=most).halved(), self.limits.halved()
        elif jobs and self._retried is jobs[0]:
            return False
        else:
            self._retried = next(iter(jobs), None)
        self.release()
        self.scheduler, self._most_running = self._scheduler(limits), 0
        for job in jobs:
            if job.finish_reason is None:
                self.scheduler.add(job)
            else:
                self._finished.append(job)
        return True

    def _limits(self) -> SchedulerLimits:
        budget, running = self._options.cache_bytes, self._options.max_running
        if self._packed is None:  # the size of such a model's own cache is unknown, so max_running alone limits it
            return SchedulerLimits(sys.maxsize, running, sys.maxsize)
        if row := self.cache.row_bytes:
            running = max(1, min(running, int(STATES_SHARE * budget // row)))
            budget -= running * row
        return SchedulerLimits(int(budget // self.cache.block_bytes), running, scheduler.PREFILL_TOKENS)

    def _scheduler(self, limits: SchedulerLimits) -> Scheduler:
        routers, switch = (self._packed.routers, self._packed.rope_switch) if self._packed else (None, None)
        return Scheduler(limits, DecodeBatch(self._options.max_running, self.cache, routers), rope_switch=switch)

    def _prepare(self) -> ModelRunner:
        """Bring the weights up to date, and grow the cache to what the scheduler has handed out."""
        queue, cache, options = self.scheduler, self.cache, self._options
        self._most_running = max(self._most_running, len(queue.running))
        if self.is_stale and self._view is not None and not self._view.refresh():
            self._view = self._runner = None
        self._view = self._view or SamplingView(self._policy, merge=options.merges, compiles=options.compiles)
        self.is_stale = False
        self._runner = self._runner or make_runner(self._view.policy, cache)
        if cache.blocks < queue.pool.size:
            cache.resize_blocks(self._grown_size())
        if cache.rows < len(queue.running):
            cache.resize_rows(min(padded_size(max(2 * cache.rows, len(queue.running))), queue.limits.running))
        queue.limit_turns()
        cache.copy_blocks(queue.pool.copies)
        queue.pool.copies.clear()
        return self._runner

    def _grown_size(self) -> int:
        """Each growth copies the cache and costs the graphs, so it takes more than the next step needs."""
        queue, used = self.scheduler, self.scheduler.pool.size
        wanted = max(math.ceil(GROWTH * self.cache.blocks), used + queue.blocks_ahead(TOKENS_AHEAD))
        if len(queue.batch) == len(queue.running):  # none is arriving, so what the others can need is known
            wanted = min(wanted, used + queue.blocks_ahead(sys.maxsize))
        return wanted if used > queue.limits.blocks else min(wanted, queue.limits.blocks)

    def _after_decode(self, output: Output) -> None:
        batch = self.scheduler.batch
        self._require_finite(output)
        ending = np.flatnonzero(batch.advance(output) | self._stops.may_stop(output[:, 0]))
        for job in [batch.jobs[row] for row in ending]:
            batch.collect(job)
            self._settle(job)

    def _after_prefill(self, chunks: Sequence[Chunk], logits: torch.Tensor) -> int:
        jobs = [job for job, *_ in chunks if not job.is_prefilling]
        if not jobs:
            return 0
        settings = np.array([sampler.settings_of(job.request.sampling) for job in jobs], sampler.SETTINGS)
        settings["uniforms"] = sampler.uniforms([job.request.seed for job in jobs], [job.length for job in jobs])
        self._require_finite(output := draw_for(jobs, logits, settings))
        for job, row in zip(jobs, output, strict=True):
            job.extend(row[None])
            job.first_token_at = job.first_token_at or time.monotonic()
            self._settle(job)
        return len(jobs)

    def _settle(self, job: Job) -> None:
        job.check_stop(self._decode)
        if job.finish_reason is None:
            self.scheduler.go_on(job)
        else:
            self._finished.append(job)
            self.scheduler.remove(job)

    def _rest(self) -> None:
        """No job is left. A cache that holds nothing is freed, unless graphs need it to stay where it is."""
        self.scheduler.limits, self._most_running = self.limits, 0
        if self.scheduler.pool.is_empty and self.cache.device.type != "cuda":
            self.scheduler = self._scheduler(self.limits)
            self.cache.resize_blocks(0)
            self.cache.resize_rows(0)

    def _require_finite(self, output: Output) -> None:
        if not np.isfinite(output[:, 1].view(np.float32)).all():
            in_float16 = ' In float16, try model.dtype = "float32".' * (self._policy.model.dtype == torch.float16)
            raise RunError(
                f"The model's logits hold NaN or infinity. After training, try a lower optim.lr.{in_float16}"
            )
