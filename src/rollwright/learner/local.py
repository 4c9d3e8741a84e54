"""The learner on one device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from rollwright.algorithms.config import AlgorithmConfig, CorrectionConfig
from rollwright.algorithms.correction import correct
from rollwright.algorithms.losses import clipped_loss, k3_kl
from rollwright.algorithms.mismatch import exceeds, measure_mismatch
from rollwright.errors import InputError
from rollwright.learner.batching import MicroBatch, UpdatePlan, borrowing_cost, fill_micro_batches, plan_updates
from rollwright.learner.config import LearnerConfig, OptimConfig
from rollwright.learner.optimizer import Optimizer, learning_rate
from rollwright.learner.tally import Tally
from rollwright.models.device import Device
from rollwright.models.loading import export_policy
from rollwright.models.policy import Policy
from rollwright.models.views import as_reference, for_learning
from rollwright.protocols import Progress
from rollwright.types import Batch, Example, Mismatch, Segment, Update

_STATE_FILE = "state.safetensors"


@dataclass(frozen=True)
class LearnerSettings:
    """All that a learner is told of the run."""

    algorithm: AlgorithmConfig
    correction: CorrectionConfig
    optim: OptimConfig
    memory: LearnerConfig
    temperature: float
    total_steps: int
    max_mismatch_kl: float


class LocalLearner:
    def __init__(self, settings: LearnerSettings, policy: Policy, device: Device, progress: Progress) -> None:
        self._settings, self._device, self._progress = settings, device, progress
        self._original = policy
        # Made before any checkpoint is loaded, so that a resumed run keeps the initial model as its reference.
        self._reference = as_reference(policy) if settings.algorithm.kl_coef else None
        self._policy = for_learning(policy, recompute=settings.memory.recompute)
        self._optimizer = Optimizer(policy.model, settings.optim)
        self._budget = settings.memory.micro_batch_tokens or (8192 if device.torch.type == "cuda" else 1280)
        self._borrowing = borrowing_cost(policy)

    async def update(self, batch: Batch) -> Update:
        settings, tally = self._settings, Tally(version=batch.step - 1)
        lr = learning_rate(settings.optim, batch.step, settings.total_steps)
        plans = plan_updates(
            batch.groups,
            updates=settings.optim.updates_per_step,
            budget=self._budget,
            borrowing=self._borrowing,
            skip_zero_advantage=self._reference is None,
        )
        computed = sum(micro.tokens for plan in plans for micro in plan.micro_batches)
        self._progress.begin("learning", computed, "tokens")
        working = [plan for plan in plans if plan.micro_batches]
        if batch.step == 1 and self._reference is not None and working:
            first = working[0].micro_batches[0].examples[0].segment
            tally.reference = await self._device.run(partial(self._compare_with, self._reference, first))
        await self._learn(working, lr, tally)
        return tally.report(lr=lr, trained_tokens=sum(plan.denominator for plan in plans), computed_tokens=computed)

    async def compare(self, segments: Sequence[Segment]) -> Mismatch:
        tally = Tally(version=0)
        examples = [Example(segment, 0.0) for segment in segments if segment.trained_tokens]
        for micro in fill_micro_batches([examples], self._budget, self._borrowing):
            await self._device.run(partial(self._old_logprobs, micro, tally))
        if (mismatch := tally.mismatch(current_only=False)) is None:
            raise ValueError("the segments hold no sampled token to compare")
        return mismatch

    async def sleep(self) -> None:
        """Gradients and activations are gone after each update, and the engine uses these very weights."""
        self._device.tidy()

    async def wake(self) -> None:
        pass

    async def save(self, folder: Path) -> None:
        try:
            await self._device.run(partial(self._optimizer.save, folder / _STATE_FILE))
        except SafetensorError as error:
            raise OSError(str(error)) from error

    async def load(self, folder: Path) -> None:
        try:
            await self._device.run(partial(self._optimizer.load, folder / _STATE_FILE))
        except (SafetensorError, OSError, RuntimeError) as error:
            raise InputError(f"{folder / _STATE_FILE} is damaged, or is of another model: {error}") from error

    async def export(self, folder: Path) -> None:
        await self._device.run(partial(export_policy, self._original, folder))

    async def _learn(self, plans: Sequence[UpdatePlan], lr: float, tally: Tally) -> None:
        # The first update runs on the weights that the step began with, so only later ones need old logprobs.
        old: dict[int, Tensor] = {}
        for plan in plans[1:]:
            for micro in plan.micro_batches:
                old[id(micro)] = await self._device.run(partial(self._old_logprobs, micro, tally))
        for plan in plans:
            for micro in plan.micro_batches:
                await self._device.run(partial(self._backward, micro, old.get(id(micro)), plan.denominator, tally))
                self._progress.advance(micro.tokens)
            if plan is plans[0] and exceeds(tally.mismatch(current_only=True), self._settings.max_mismatch_kl):
                self._optimizer.discard_gradient()
                return
            self._device.tidy()  # before the optimizer makes its state
            tally.grad_norms.append(await self._device.run(partial(self._optimizer.step, lr)))

    @torch.no_grad()
    def _old_logprobs(self, micro: MicroBatch, tally: Tally) -> Tensor:
        segments = [example.segment for example in micro.examples]
        scores = self._policy.score(segments, self._settings.temperature)
        tally.saw(segments, scores)
        return scores.logprobs

    @torch.no_grad()
    def _compare_with(self, reference: Policy, segment: Segment) -> Mismatch | None:
        """Both replay the segment's routes, or a near tie in a router could pass for a difference in the weights."""
        sides = [each.score([segment], self._settings.temperature) for each in (self._policy, reference)]
        return measure_mismatch(*(side.logprobs.cpu().numpy() for side in sides))

    def _backward(self, micro: MicroBatch, old: Tensor | None, denominator: int, tally: Tally) -> None:
        algorithm, temperature = self._settings.algorithm, self._settings.temperature
        segments = [example.segment for example in micro.examples]
        lengths = [segment.trained_tokens for segment in segments]
        # The reference goes first, while the policy's activations do not yet take up memory. It chooses its own routes.
        with torch.no_grad():
            unrouted = [replace(segment, routes=None) for segment in segments]
            reference = self._reference.score(unrouted, temperature).logprobs if self._reference else None
        scores = self._policy.score(segments, temperature)
        if old is None:
            tally.saw(segments, scores)
            old = scores.logprobs.detach()
        sampled = old.new_tensor(np.concatenate([segment.logprobs[segment.mask] for segment in segments]))
        correction = correct(old, sampled, lengths, self._settings.correction)
        advantages = old.new_tensor(np.repeat([each.advantage for each in micro.examples], lengths))
        loss, clipped = clipped_loss(scores.logprobs, old, advantages, algorithm)
        loss = loss * correction.weights
        kl = torch.zeros_like(old) if reference is None else k3_kl(scores.logprobs, reference)
        with _in_fixed_order():
            ((loss + algorithm.kl_coef * kl).sum() / denominator).backward()
        tally.trained(loss, kl, clipped, correction)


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
