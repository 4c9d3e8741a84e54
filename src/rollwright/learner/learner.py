"""The learner in this process: a step's updates, checkpoints and exports, alone or as one rank of several."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rollwright.algorithms.mismatch import exceeds
from rollwright.core.errors import OutOfMemory
from rollwright.core.protocols import Perturbed, Progress, WeightSink
from rollwright.core.types import Batch, Mismatch, Segment, Update
from rollwright.learner.batching import MicroBatch, TokenBudget, fill_micro_batches, refill, split_batch
from rollwright.learner.config import LearnerSettings
from rollwright.learner.objective import Objective
from rollwright.learner.optimizer import Optimizer, schedule
from rollwright.learner.parallel.ranks import Ranks
from rollwright.learner.stats import StepStats
from rollwright.models import weights
from rollwright.models.costs import peak_flops
from rollwright.models.device import Device
from rollwright.models.export import export_policy
from rollwright.models.language_model import LanguageModel, PackedModel
from rollwright.models.perturbation import Perturbation
from rollwright.models.views import for_learning
from rollwright.runtime.trace import on_track, span

log = logging.getLogger(__name__)

_BROKEN_OFF = (
    "Step %d broke off after %d of its updates. If the weights are now saved as step %d, they hold those updates too, "
    "and a resume learns from the step's prompts again."
)
_RECOVERED = "The learner ran out of memory. It goes on with %s, and gets the same gradient."

Pass = Callable[[MicroBatch, StepStats], None]


class LocalLearner:
    """`building.py` makes one. With several ranks, every method is a collective."""

    def __init__(
        self,
        settings: LearnerSettings,
        policy: LanguageModel,
        objective: Objective,
        optimizer: Optimizer,
        device: Device,
        progress: Progress,
        ranks: Ranks,
    ) -> None:
        self.policy, self.objective, self.optimizer = policy, objective, optimizer
        self._settings, self._device, self._progress, self._ranks = settings, device, progress, ranks
        self.budget = TokenBudget.of(policy, settings.memory.tokens_on(device.torch.type) * ranks.sizes.cp)
        self.routers = policy.routers if isinstance(policy, PackedModel) else None
        self.version: int | None = None
        self._track = "learner" if ranks.sizes.ranks == 1 else f"learner-{ranks.rank}"
        self._sender = weights.Sender(policy.model, ranks.rank)
        self._between_steps = asyncio.Lock()  # weights are never sent from the middle of a step
        self._perturbation, self._recomputes = Perturbation(policy.model), settings.memory.recompute is True

    async def update(self, batch: Batch) -> Update:
        (updates,) = split_batch(batch, self._settings, self.budget, shares=1)
        self._progress.begin("learning", _count_tokens(updates) * self._settings.optim.passes_per_step, "tokens")
        return await self.learn(batch.step, updates, batch.trained_tokens)

    async def learn(self, step: int, updates: Sequence[list[MicroBatch]], trained_tokens: int) -> Update:
        """Learn from this rank's share of a batch, which has `trained_tokens` in all. See `split_batch`."""
        optim = self._settings.optim
        rate = schedule(optim, step, self._settings.total_steps)
        stats = StepStats(
            step - 1, self._settings.engine_replays_routes, _count_tokens(updates) * optim.passes_per_step
        )
        async with self._between_steps:
            peak = await self._peak_flops()
            began = time.perf_counter()
            if step == 1 and updates:
                await self._run_passes(self._compare_with_reference, [MicroBatch(updates[0][0].segments[:1])], stats)
            try:
                with on_track(self._track):
                    await self._score_old(updates, stats)
                    for index, micro_batches in enumerate([*updates] * optim.passes_per_step):
                        self.optimizer.loss_scale.begin(trained_tokens // len(updates))
                        if not await self._run_update(micro_batches, rate, stats, is_first=index == 0):
                            break
            except Exception:
                if stats.grad_norms:
                    log.warning(_BROKEN_OFF, step, len(stats.grad_norms), step - 1)
                raise
            possible_flops = (time.perf_counter() - began) * peak
            stats = await self._device.run(partial(stats.of_all_ranks, self._ranks.gather))
            report = partial(stats.report, optim.lr * rate, optim, trained_tokens, possible_flops)
            update = await self._device.run(report)
            self.version = step
        return update

    async def compare(self, segments: Sequence[Segment]) -> Mismatch:
        stats = StepStats()
        batches = fill_micro_batches([[each for each in segments if each.trained_tokens]], self.budget)
        await self._run_passes(self.objective.score_old, batches, stats)
        mismatch = await self._device.run(partial(stats.mismatch, current_only=False))
        if mismatch is None:
            raise ValueError("the segments hold no sampled token to compare")
        return mismatch

    async def sleep(self) -> None:
        """Gradients and activations are gone after each update. What stays is the weights and the optimizer."""
        self._device.tidy()

    async def wake(self) -> None:
        pass

    async def save(self, folder: Path) -> None:
        await self._device.run(partial(self.optimizer.save, folder))

    async def load(self, folder: Path) -> None:
        await self._device.run(partial(self.optimizer.load, folder))

    async def send_weights(self, sink: WeightSink) -> None:
        async with self._between_steps:
            with on_track(self._track), span("send weights"):
                await self._device.run(partial(self._sender.send, sink))

    async def set_perturbed(self, part: Perturbed) -> None:
        """The state is kept on the device's thread, since a caller that is cancelled cannot tell if its job ran."""
        await self._device.run(partial(self._perturbation.set, part))

    async def export(self, folder: Path) -> None:
        if self.policy.adapter is None or self.policy.adapter.merge:
            await self._device.run(partial(export_policy, self.policy, folder, self._ranks.rank))
        else:
            await self.export_adapter(folder)

    async def export_adapter(self, folder: Path) -> None:
        assert self.policy.adapter is not None
        if self._ranks.rank == 0:  # every rank has the whole adapter
            async with self._between_steps:
                await self._device.run(partial(self.policy.adapter.export, folder))

    async def _score_old(self, updates: Sequence[list[MicroBatch]], stats: StepStats) -> None:
        """Score with the weights that the step begins with. The first update can mostly do so in its own pass."""
        credits_tokens = self._settings.algorithm.credits_tokens
        scores_all = credits_tokens or self._settings.optim.passes_per_step > 1
        if not (scored := updates if scores_all else updates[1:]):
            return
        with span("survey"):
            for update in scored:
                await self._run_passes(self.objective.score_old, update, stats)
            if credits_tokens:
                batches = [micro for update in updates for micro in update]
                await self._device.run(partial(self.objective.credit_tokens, batches, self._ranks.gather))

    async def _run_update(self, update: list[MicroBatch], rate: float, stats: StepStats, *, is_first: bool) -> bool:
        """Make one update, unless it is the step's first and the guard refuses it. Returns whether the step goes on."""
        roll_back = stats.savepoint()
        while True:
            await self._run_passes(self._backward, update, stats, learns=True)
            if is_first and await self._device.run(partial(self._disagrees_with_sampler, stats)):
                self.optimizer.discard_gradient()
                return False
            with span("optimizer"):
                # Before the optimizer makes its state. Later, a GPU would only have to allocate it all again.
                if self._device.torch.type != "cuda" or not self.optimizer.has_moments:
                    self._device.tidy()
                norm = await self._device.run(partial(self.optimizer.step, rate))
            if not self.optimizer.loss_scale.retries(is_finite=math.isfinite(norm)):
                stats.grad_norms.append(norm)
                return True
            roll_back()
            self._progress.advance(-_count_tokens([update]))

    async def _run_passes(self, one: Pass, batches: list[MicroBatch], stats: StepStats, learns: bool = False) -> None:
        """Make one pass for each micro-batch. If memory runs out, cut `batches` smaller in place, and start again.

        A pass that broke off has added an unknown part of its gradient, so none of the sum can be kept.
        """
        roll_back, budget = stats.savepoint(), self.budget
        while True:
            batches[:] = [part for micro in batches for part in refill(micro, budget)]
            done = 0
            try:
                for micro in batches:
                    with span("forward and backward", tokens=micro.tokens) if learns else nullcontext():
                        await self._device.run(partial(one, micro, _unless_filler(micro, stats)))
                    if learns:
                        self._progress.advance(micro.tokens)
                        done += micro.tokens
                return
            except OutOfMemory:
                self.optimizer.discard_gradient()
                if self._ranks.sizes.ranks > 1:  # the others wait in a collective
                    raise
                if self._device.reclaim is not None:
                    await self._device.run(self._device.reclaim)
                    log.warning(_RECOVERED, "the memory that the engine had kept")
                elif len(micro.segments) > 1:
                    budget = self._lower_budget(micro)
                elif not self._recomputes:
                    await self._device.run(self._start_recomputing)
                else:
                    raise
            self._device.tidy()
            roll_back()
            self._progress.advance(-done)

    def _lower_budget(self, failed: MicroBatch) -> TokenBudget:
        """Return the budget for the work in hand. A micro-batch that happened to be small does not set later ones'."""
        tokens = math.ceil(failed.memory / 2)
        self.budget = replace(self.budget, tokens=max(tokens, self.budget.tokens // 2))
        log.warning(_RECOVERED, f"micro-batches of {tokens:,} tokens")
        return replace(self.budget, tokens=tokens)

    def _start_recomputing(self) -> None:
        self.objective.use(for_learning(self.policy, recompute=True, compiles=self._device.compiles))
        self._recomputes = True
        log.warning(_RECOVERED, "recomputation")

    def _backward(self, micro: MicroBatch, stats: StepStats) -> None:
        with _in_fixed_order():  # the forward pass too, since that is when a backward pass is compiled
            loss = self.objective.loss(micro, stats)
            (loss * (0 if micro.is_filler else self.optimizer.loss_scale.factor)).backward()
        self.optimizer.collect()

    def _compare_with_reference(self, micro: MicroBatch, stats: StepStats) -> None:
        stats.reference = self.objective.compare_with_reference(micro.segments[0])

    def _disagrees_with_sampler(self, stats: StepStats) -> bool:
        mismatch = stats.of_all_ranks(self._ranks.gather).mismatch(current_only=True)
        return exceeds(mismatch, self._settings.max_mismatch_kl)

    async def _peak_flops(self) -> float:
        stated, device = self._settings.memory.peak_tflops, self._device
        of_one = stated * 1e12 if stated else await device.run(partial(peak_flops, device.torch, device.dtype))
        return self._ranks.sizes.ranks * of_one


def _count_tokens(updates: Sequence[Sequence[MicroBatch]]) -> int:
    return sum(micro.tokens for update in updates for micro in update)


def _unless_filler(micro: MicroBatch, stats: StepStats) -> StepStats:
    """What a filler records is thrown away."""
    return StepStats() if micro.is_filler else stats


@contextmanager
def _in_fixed_order() -> Iterator[None]:
    """Without this, threads add up a token's gradients from its experts in whatever order they finish."""
    settings: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(max(mode, 1))
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fills
