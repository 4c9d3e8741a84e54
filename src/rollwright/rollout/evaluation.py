"""Score the policy on held-out prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollwright.core.errors import RolloutError
from rollwright.core.protocols import Progress
from rollwright.core.types import Group
from rollwright.data.prompts import PromptSet
from rollwright.rollout.buffer import PendingGroup
from rollwright.rollout.tasks import RolloutTasks
from rollwright.runs.config import is_due
from rollwright.runs.recorder import Recorder
from rollwright.runtime.trace import span

_ROLLOUTS_IN_FLIGHT = 512
"""Enough to keep an engine full, without starting every deadline at once."""
_PROMPTS_WITH_IMAGES = 32
"""The most in flight, since the pixels of one image that is cut into tiles can take 60 MB."""


@dataclass(frozen=True)
class Evaluation:
    """One held-out set, and how its rollouts are made."""

    prompts: PromptSet
    samples: int
    tasks: RolloutTasks

    async def run(self, progress: Progress) -> list[Group]:
        """Return one scored group for each prompt, in their order."""
        count, groups = len(self.prompts), []
        progress.begin(f"evaluating {self.prompts.name}", count, "prompts")
        # In rounds, so that what shares a batch does not depend on how fast the reward is.
        size = max(1, _ROLLOUTS_IN_FLIGHT // self.samples)
        if self.prompts.has_images:
            size = min(size, _PROMPTS_WITH_IMAGES)
        for first in range(0, count, size):
            positions = range(first, min(count, first + size))
            pending = [PendingGroup(at, at, self.prompts[at], [None] * self.samples) for at in positions]
            await self.tasks.complete(pending, progress)
            groups += [each.to_group().without_bulk() for each in pending]
        if not any(group.scores for group in groups):
            raise RolloutError(
                f"No held-out rollout could be scored. On {groups[0].prompt.id}:\n{groups[0].first_error}"
            )
        return groups


@dataclass(frozen=True)
class Evaluator:
    """Evaluates a run before its first step, every so many steps, and after its last."""

    evaluations: Sequence[Evaluation]
    every: int
    recorder: Recorder
    progress: Progress

    def is_due(self, step: int) -> bool:
        return bool(self.evaluations) and (step in (0, self.recorder.total_steps) or is_due(step, self.every))

    async def run_if_due(self, step: int) -> None:
        """Evaluate the weights of version `step`, unless that was done before a resume."""
        if self.is_due(step) and not self.recorder.has_evaluation(step):
            with span("evaluate"):
                results = {each.prompts.name: await each.run(self.progress) for each in self.evaluations}
            await self.recorder.evaluation(step, results)
