"""The learner on one device."""

import asyncio
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rollwright.core.protocols import Progress, WeightSink
from rollwright.core.types import Batch, Mismatch, Segment, Update
from rollwright.learner.batching import TokenBudget, Work, plan_work
from rollwright.learner.config import LearnerSettings
from rollwright.learner.objective import Objective
from rollwright.learner.optimizer import Optimizer
from rollwright.learner.stepper import Stepper
from rollwright.models import weights
from rollwright.models.device import Device
from rollwright.models.export import export_policy
from rollwright.models.language_model import LanguageModel, PackedModel
from rollwright.models.routing import RouteShape
from rollwright.models.views import as_reference, for_learning
from rollwright.runtime.trace import on_track, span


class LocalLearner:
    def __init__(
        self,
        settings: LearnerSettings,
        policy: LanguageModel,
        device: Device,
        progress: Progress,
        teacher: LanguageModel | None = None,
    ) -> None:
        # Made before any checkpoint is loaded, so that a resumed run keeps the initial model as its reference.
        reference = as_reference(policy) if settings.algorithm.kl_coef else None
        objective = Objective(settings, for_learning(policy, recompute=settings.memory.recompute), reference, teacher)
        optimizer = Optimizer(policy.model, settings.optim, objective.value_head)
        layout = TokenBudget.of(policy, settings.memory.tokens_on(device.torch.type))
        self._take_up(Stepper(settings, objective, optimizer, layout, device, progress), policy, 0, "learner")

    def _take_up(self, stepper: Stepper, policy: LanguageModel, rank: int, track: str) -> None:
        self._stepper, self.policy, self._device = stepper, policy, stepper.device
        self._rank, self._track = rank, track
        self._sender = weights.Sender(policy.model, rank)
        self._steady = asyncio.Lock()  # weights are never sent from the middle of a step
        self._is_perturbed = False
        self.version: int | None = None

    async def update(self, batch: Batch) -> Update:
        (work,) = plan_work(batch, self._stepper.settings, self._stepper.layout, shares=1)
        self._stepper.progress.begin("learning", work.computed, "tokens")
        return await self.work(work)

    async def work(self, work: Work) -> Update:
        async with self._steady:
            with on_track(self._track):
                update = await self._stepper.run(work)
            self.version = work.step
        return update

    @property
    def layout(self) -> TokenBudget:
        return self._stepper.layout

    @property
    def routers(self) -> RouteShape | None:
        """Set if it replays routes."""
        return self.policy.routers if isinstance(self.policy, PackedModel) else None

    async def compare(self, segments: Sequence[Segment]) -> Mismatch:
        return await self._stepper.compare(segments)

    async def sleep(self) -> None:
        """Gradients and activations are gone after each update. What stays is the weights and the optimizer."""
        self._device.tidy(for_others=True)

    async def wake(self) -> None:
        pass

    async def save(self, folder: Path) -> None:
        await self._device.run(partial(self._stepper.optimizer.save, folder))

    async def load(self, folder: Path) -> None:
        await self._device.run(partial(self._stepper.optimizer.load, folder))

    async def send_weights(self, sink: WeightSink) -> None:
        async with self._steady:
            with on_track(self._track), span("send weights"):
                await self._device.run(partial(self._sender.send, sink))

    async def set_perturbed(self, perturbed: bool) -> None:
        await self._device.run(partial(self._set_perturbed, perturbed))

    async def export(self, folder: Path) -> None:
        if self.policy.adapter is None or self.policy.adapter.merge:
            await self._device.run(partial(self._export_whole, folder))
        else:
            await self.export_adapter(folder)

    async def export_adapter(self, folder: Path) -> None:
        assert self.policy.adapter is not None
        if self._rank == 0:  # every rank has the whole adapter
            await self._device.run(partial(self.policy.adapter.export, folder))

    def _set_perturbed(self, perturbed: bool) -> None:
        """The state is kept on the device's thread, since a caller that is cancelled cannot tell if its job ran."""
        if perturbed != self._is_perturbed:
            weights.perturb(self.policy.model)
            self._is_perturbed = perturbed

    def _export_whole(self, folder: Path) -> None:
        export_policy(self.policy, folder)
