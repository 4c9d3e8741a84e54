"""The learner on one device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from rollwright.algorithms.config import AlgorithmConfig
from rollwright.algorithms.losses import clipped_loss, k3_kl
from rollwright.algorithms.mismatch import exceeds
from rollwright.errors import InputError
from rollwright.learner.batching import MicroBatch, UpdatePlan, fill_micro_batches, plan_updates
from rollwright.learner.config import LearnerConfig, OptimConfig
from rollwright.learner.optimizer import Optimizer, learning_rate
from rollwright.learner.tally import Tally
from rollwright.models.device import Device
from rollwright.models.loading import export_policy
from rollwright.models.policy import PackedPolicy, Policy
from rollwright.models.views import for_learning, frozen_copy
from rollwright.protocols import Progress
from rollwright.types import Batch, Example, Mismatch, Segment, Update

_STATE_FILE = "state.safetensors"


@dataclass(frozen=True)
class LearnerSettings:
    """All that a learner is told of the run."""

    algorithm: AlgorithmConfig
    optim: OptimConfig
    memory: LearnerConfig
    temperature: float
    total_steps: int
    max_mismatch_kl: float


class LocalLearner:
    def __init__(self, settings: LearnerSettings, policy: Policy, device: Device, progress: Progress) -> None:
        self._settings, self._device, self._progress = settings, device, progress
        self._original = policy
        # Copied before any checkpoint is loaded, so that a resumed run keeps the initial model as its reference.
        self._reference = frozen_copy(policy) if settings.algorithm.kl_coef else None
        self._policy = for_learning(policy, recompute=settings.memory.recompute)
        self._optimizer = Optimizer(policy.model, settings.optim)
        self._budget = settings.memory.micro_batch_tokens or (8192 if device.torch.type == "cuda" else 1280)
        self._shares_prefixes = isinstance(policy, PackedPolicy)

    async def update(self, batch: Batch) -> Update:
        settings, tally = self._settings, Tally(version=batch.step - 1)
        lr = learning_rate(settings.optim, batch.step, settings.total_steps)
        plans = plan_updates(
            batch.groups,
            updates=settings.optim.updates_per_step,
            budget=self._budget,
            shares_prefixes=self._shares_prefixes,
            skip_zero_advantage=self._reference is None,
        )
        computed = sum(micro.tokens for plan in plans for micro in plan.micro_batches)
        self._progress.begin("learning", computed, "tokens")
        await self._learn([plan for plan in plans if plan.micro_batches], lr, tally)
        return tally.report(lr=lr, trained_tokens=sum(plan.denominator for plan in plans), computed_tokens=computed)

    async def compare(self, segments: Sequence[Segment]) -> Mismatch:
        tally = Tally(version=0)
        examples = [Example(segment, 0.0) for segment in segments if segment.trained_tokens]
        for micro in fill_micro_batches([examples], self._budget, self._shares_prefixes):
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

    def _backward(self, micro: MicroBatch, old: Tensor | None, denominator: int, tally: Tally) -> None:
        algorithm, temperature = self._settings.algorithm, self._settings.temperature
        segments = [example.segment for example in micro.examples]
        # The reference goes first, while the policy's activations do not yet take up memory.
        with torch.no_grad():
            reference = self._reference.score(segments, temperature).logprobs if self._reference else None
        scores = self._policy.score(segments, temperature)
        if old is None:
            tally.saw(segments, scores)
            old = scores.logprobs.detach()
        advantages = np.repeat([each.advantage for each in micro.examples], [each.trained_tokens for each in segments])
        loss, clipped = clipped_loss(scores.logprobs, old, old.new_tensor(advantages), algorithm)
        kl = torch.zeros_like(old) if reference is None else k3_kl(scores.logprobs, reference)
        ((loss + algorithm.kl_coef * kl).sum() / denominator).backward()
        tally.trained(loss, kl, clipped)
        self._device.tidy(more_to_come=True)
