"""The learner on one device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from rollwright.algorithms.mismatch import exceeds
from rollwright.errors import InputError
from rollwright.learner.batching import Layout, MicroBatch, UpdatePlan, borrowing_cost, fill_micro_batches, plan_updates
from rollwright.learner.config import LearnerSettings
from rollwright.learner.objective import Objective, Prior
from rollwright.learner.optimizer import Optimizer, schedule
from rollwright.learner.tally import Tally
from rollwright.models.device import Device
from rollwright.models.loading import export_policy
from rollwright.models.policy import Policy
from rollwright.protocols import Progress
from rollwright.types import Batch, Example, Mismatch, Segment, Update

_STATE_FILE = "state.safetensors"


class LocalLearner:
    def __init__(
        self,
        settings: LearnerSettings,
        policy: Policy,
        device: Device,
        progress: Progress,
        teacher: Policy | None = None,
    ) -> None:
        self._settings, self._policy, self._device, self._progress = settings, policy, device, progress
        self._objective = Objective(settings, policy, teacher)
        self._optimizer = Optimizer(policy.model, settings.optim, self._objective.value_head)
        self._layout = Layout(settings.memory.tokens_on(device.torch.type), borrowing_cost(policy))

    async def update(self, batch: Batch) -> Update:
        settings, tally = self._settings, Tally(version=batch.step - 1)
        rate = schedule(settings.optim, batch.step, settings.total_steps)
        plans = plan_updates(batch.groups, settings, self._layout)
        computed = sum(micro.tokens for plan in plans for micro in plan)
        self._progress.begin("learning", computed, "tokens")
        if working := [plan for plan in plans if plan]:
            if batch.step == 1:
                compare = partial(self._objective.compare_with_reference, working[0][0].segments[0])
                tally.reference = await self._device.run(compare)
            await self._learn(working, rate, tally)
        trained = sum(example.segment.trained_tokens for group in batch.groups for example in group)
        return tally.report(lr=settings.optim.lr * rate, updates=len(plans), trained=trained, computed=computed)

    async def compare(self, segments: Sequence[Segment]) -> Mismatch:
        tally = Tally(version=0)
        examples = [Example(segment, 0.0) for segment in segments if segment.trained_tokens]
        for micro in fill_micro_batches([examples], self._layout):
            await self._device.run(partial(self._objective.survey, micro, tally))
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
        await self._device.run(partial(export_policy, self._policy, folder))

    async def _learn(self, plans: Sequence[UpdatePlan], rate: float, tally: Tally) -> None:
        priors = await self._survey(plans, tally)
        for plan in plans:
            for micro in plan:
                await self._device.run(partial(self._backward, micro, priors.get(micro), tally))
                self._progress.advance(micro.tokens)
            if plan is plans[0] and exceeds(tally.mismatch(current_only=True), self._settings.max_mismatch_kl):
                self._optimizer.discard_gradient()
                return
            self._device.tidy()  # before the optimizer makes its state
            tally.grad_norms.append(await self._device.run(partial(self._optimizer.step, rate)))

    async def _survey(self, plans: Sequence[UpdatePlan], tally: Tally) -> dict[MicroBatch, Prior]:
        """The first update runs on the weights that the step began with, so it needs no pass of its own as a rule."""
        credits_tokens = self._settings.algorithm.credits_tokens
        priors = {
            micro: await self._device.run(partial(self._objective.survey, micro, tally))
            for plan in (plans if credits_tokens else plans[1:])
            for micro in plan
        }
        if credits_tokens:
            await self._device.run(partial(self._objective.credit_tokens, list(priors.items())))
        return priors

    def _backward(self, micro: MicroBatch, prior: Prior | None, tally: Tally) -> None:
        loss = self._objective.loss(micro, prior, tally)
        with _in_fixed_order():
            loss.backward()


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
