"""One rank's work in a step. It is the same for a learner that is alone and for one of many."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from rollwright.algorithms.mismatch import exceeds
from rollwright.core.protocols import Progress
from rollwright.core.types import Example, Mismatch, Segment, Update
from rollwright.learner.batching import MicroBatch, TokenBudget, UpdatePlan, Work, fill_micro_batches
from rollwright.learner.config import LearnerSettings
from rollwright.learner.objective import Gather, Objective, Prior
from rollwright.learner.optimizer import Optimizer, schedule
from rollwright.learner.stats import StepStats
from rollwright.models.costs import peak_flops
from rollwright.models.device import Device
from rollwright.runtime.trace import span

log = logging.getLogger(__name__)

_BROKEN_OFF = (
    "Step %d broke off after %d of its updates. If the weights are now saved as step %d, they hold those updates too, "
    "and a resume learns from the step's prompts again."
)


@dataclass(frozen=True)
class Stepper:
    settings: LearnerSettings
    objective: Objective
    optimizer: Optimizer
    layout: TokenBudget
    device: Device
    progress: Progress
    gather: Gather = lambda value: [value]
    ranks: int = 1

    async def run(self, work: Work) -> Update:
        optim, stats = self.settings.optim, StepStats(work.step - 1, self.settings.engine_replays_routes)
        rate = schedule(optim, work.step, self.settings.total_steps)
        peak = await self._peak_flops()
        began, before = time.perf_counter(), self.objective.flops
        if work.plans:
            if work.step == 1:
                compare = partial(self.objective.compare_with_reference, work.plans[0][0].segments[0])
                stats.reference = await self.device.run(compare)
            try:
                await self._learn(work.plans, rate, stats)
            except Exception:
                if done := len(stats.grad_norms):
                    log.warning(_BROKEN_OFF, work.step, done, work.step - 1)
                raise
        stats.flops = self.objective.flops - before
        possible = (time.perf_counter() - began) * peak
        return await self.device.run(
            lambda: self._of_all(stats).report(optim.lr * rate, optim.updates_per_step, work, possible)
        )

    async def compare(self, segments: Sequence[Segment]) -> Mismatch:
        stats = StepStats(version=0)
        examples = [Example(segment, 0.0) for segment in segments if segment.trained_tokens]
        for micro in fill_micro_batches([examples], self.layout):
            await self.device.run(partial(self.objective.survey, micro, stats))
        if (mismatch := await self.device.run(partial(stats.mismatch, current_only=False))) is None:
            raise ValueError("the segments hold no sampled token to compare")
        return mismatch

    async def _learn(self, plans: Sequence[UpdatePlan], rate: float, stats: StepStats) -> None:
        with span("survey") if len(plans) > 1 or self.settings.algorithm.credits_tokens else nullcontext():
            priors = await self._survey(plans, stats)
        for plan in plans:
            for micro in plan:
                with span("forward and backward", tokens=micro.tokens):
                    await self.device.run(partial(self._backward, micro, priors.get(micro), _noting(micro, stats)))
                self.progress.advance(micro.tokens)
            if plan is plans[0]:
                mismatch = await self.device.run(lambda: self._of_all(stats).mismatch(current_only=True))
                if exceeds(mismatch, self.settings.max_mismatch_kl):
                    self.optimizer.discard_gradient()
                    return
            with span("optimizer"):
                self.device.tidy()  # before the optimizer makes its state
                stats.grad_norms.append(await self.device.run(partial(self.optimizer.step, rate)))

    async def _survey(self, plans: Sequence[UpdatePlan], stats: StepStats) -> dict[MicroBatch, Prior]:
        """The first update runs on the weights that the step began with, so it needs no pass of its own as a rule."""
        credits_tokens = self.settings.algorithm.credits_tokens
        priors = {
            micro: await self.device.run(partial(self.objective.survey, micro, _noting(micro, stats)))
            for plan in (plans if credits_tokens else plans[1:])
            for micro in plan
        }
        if credits_tokens:
            await self.device.run(partial(self.objective.credit_tokens, list(priors.items()), self.gather))
        return priors

    def _backward(self, micro: MicroBatch, prior: Prior | None, stats: StepStats) -> None:
        loss = self.objective.loss(micro, prior, stats)
        with _in_fixed_order():
            (0 * loss if micro.is_filler else loss).backward()
        self.optimizer.collect()

    async def _peak_flops(self) -> float:
        stated, device = self.settings.memory.peak_tflops, self.device
        return self.ranks * (
            stated * 1e12 if stated else await device.run(partial(peak_flops, device.torch, device.dtype))
        )

    def _of_all(self, stats: StepStats) -> StepStats:
        return StepStats.join(self.gather(stats.on_cpu()))


def _noting(micro: MicroBatch, stats: StepStats) -> StepStats:
    return StepStats(version=0) if micro.is_filler else stats


@contextmanager
def _in_fixed_order() -> Iterator[None]:
    """Otherwise threads add up a token's gradients from its experts in whatever order they finish."""
    settings: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(max(mode, 1))
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fills
