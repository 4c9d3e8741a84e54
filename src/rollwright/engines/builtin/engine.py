"""The built-in engine: take requests, and step the scheduler's batches until they are done."""

import asyncio
import logging
import math
import sys
from collections.abc import Sequence
from functools import partial

import torch

from rollwright.core.errors import OutOfMemory, RunError
from rollwright.core.protocols import LogprobKind, Progress
from rollwright.core.routes import Routes
from rollwright.core.types import Generation, Request
from rollwright.engines.builtin.job import Decode, Job
from rollwright.engines.builtin.prefix_cache import PrefixCache
from rollwright.engines.builtin.runner import ModelRunner, make_runner
from rollwright.engines.builtin.sampler import sample
from rollwright.engines.builtin.scheduler import Budget, Footprint, Scheduler
from rollwright.engines.config import EngineConfig
from rollwright.models.device import Device
from rollwright.models.language_model import LanguageModel, PackedModel
from rollwright.models.views import for_sampling

log = logging.getLogger(__name__)

_RECOVERED = "The engine ran out of memory. Its rollouts start again with the same seeds, at most %d at a time."


class BuiltinEngine:
    """Jobs change on the event loop and only between passes; the runner is touched only on the device's thread."""

    logprob_kind: LogprobKind = "tempered"

    def __init__(
        self, config: EngineConfig, policy: LanguageModel, device: Device, decode: Decode, progress: Progress
    ) -> None:
        self._policy, self._device, self._decode, self._progress = policy, device, decode, progress
        size = 0.3 * device.free_bytes() if config.cache_gb is None else config.cache_gb * 1e9
        budget = _in_tokens(size, policy)
        self._scheduler = Scheduler(budget, config.max_running)
        self._prefix_cache = PrefixCache(budget.state_tokens, 2 * config.max_running)
        self._view: LanguageModel | None = None
        self._runner: ModelRunner | None = None
        self._serving: asyncio.Task[None] | None = None
        self._version, self._flops, self._reported = 0, 0.0, 0.0
        self._paused = False
        self._failure: RunError | None = None

    async def generate(self, request: Request) -> Generation:
        if self._failure is not None:
            raise self._failure
        if not len(request.ids):
            raise ValueError(f"request {request.id} has no token to continue from")
        if self._paused or request.sampling.max_new_tokens < 1:
            return Generation((), (), (), "abort" if self._paused else "length")
        job = Job(request, asyncio.get_running_loop().create_future())
        self._scheduler.add(job)
        if self._serving is None or self._serving.done():
            # It starts after the tasks that are ready now, so requests made together run together, on every rerun.
            self._serving = asyncio.create_task(self._serve())
        return await job.result

    async def pause(self) -> None:
        self._paused = True
        for job in self._scheduler:
            job.finish("abort")
        if self._serving is not None:
            await asyncio.shield(self._serving)
        self._prefix_cache.clear()

    async def resume(self) -> None:
        self._paused = False

    async def sleep(self) -> None:
        self._view = None
        self._device.tidy()

    async def wake(self) -> None:
        """The weights are packed by the first request that needs them."""

    async def health(self) -> bool:
        return self._failure is None

    async def close(self) -> None:
        await self.pause()
        self._view = None
        self._failure = self._failure or RunError("The engine is closed.")

    async def metrics(self) -> dict[str, float]:
        """FLOPs since the last call."""
        before, self._reported = self._reported, self._flops
        return {"flops/engine": self._reported - before}

    def set_version(self, version: int) -> None:
        """The weights have changed: forget their packed copies. A paused engine holds no cache."""
        if not self._paused:
            raise RuntimeError("an engine must be paused while its weights change")
        self._view, self._version = None, version

    async def _serve(self) -> None:
        try:
            while True:
                jobs, footprint = self._scheduler.next_batch()
                if not jobs:
                    return
                try:
                    await self._advance(jobs, footprint)
                except OutOfMemory:
                    self._runner = None
                    self._prefix_cache.clear()
                    self._device.tidy()
                    if not self._scheduler.back_off():
                        raise
                    self._scheduler.restart_running()
                    log.warning(_RECOVERED, self._scheduler.limits.running)
        except Exception as error:
            self._fail(error)
        finally:
            # The cache's shape sways the last bits of a logprob, so a probe or an evaluation must not pass it on.
            self._runner = None

    async def _advance(self, jobs: Sequence[Job], footprint: Footprint) -> None:
        """Give each job its next token."""
        tokens, logprobs, routes = await self._device.run(partial(self._step, jobs, footprint))
        if not all(map(math.isfinite, logprobs)):
            in_float16 = ' In float16, try model.dtype = "float32".' * (self._device.dtype == torch.float16)
            raise RunError(
                f"The model's logits hold NaN or infinity. After training, try a lower optim.lr.{in_float16}"
            )
        turns: list[Job] = []
        for job, token, logprob, new_routes in zip(jobs, tokens, logprobs, routes, strict=True):
            if not job.done:
                job.append(token, logprob, self._version, new_routes, self._decode)
                if job.done and job.request.is_turn:
                    turns.append(job)
        self._progress.count_tokens(len(jobs))
        if turns:
            await self._device.run(partial(self._cache_turns, turns))

    @torch.inference_mode()
    def _step(self, jobs: Sequence[Job], footprint: Footprint) -> tuple[list[int], list[float], list[Routes | None]]:
        if self._runner is None:
            self._view = self._view or for_sampling(self._policy)
            self._runner = make_runner(self._view, self._scheduler.limits.cache, self._prefix_cache)
        before = self._runner.flops
        logits, routes = self._runner.logits(jobs, footprint)
        self._flops += self._runner.flops - before
        settings, seeds = [job.request.sampling for job in jobs], [job.request.seed for job in jobs]
        tokens, logprobs = sample(logits, settings, seeds, [job.length for job in jobs])
        return tokens, logprobs, routes

    @torch.inference_mode()
    def _cache_turns(self, jobs: Sequence[Job]) -> None:
        assert self._runner is not None
        self._runner.cache_turns(jobs)

    def _fail(self, error: Exception) -> None:
        if isinstance(error, RunError):
            self._failure = error
        else:
            self._failure = RunError(f"The engine failed: {type(error).__name__}: {error}")
            self._failure.__cause__ = error
        for job in self._scheduler:
            if not job.done:
                job.result.set_exception(self._failure)


def _in_tokens(budget_bytes: float, policy: LanguageModel) -> Budget:
    if not isinstance(policy, PackedModel):
        return Budget(sys.maxsize)  # the size of such a model's own cache is unknown, so max_running alone limits it
    values_per_token = sum(layer.heads * (layer.key_dim + layer.value_dim) for layer in policy.layers)
    token = values_per_token * policy.model.dtype.itemsize
    state = sum(each.nbytes for each in policy.states)
    return Budget(int(budget_bytes // token), math.ceil(state / token))
