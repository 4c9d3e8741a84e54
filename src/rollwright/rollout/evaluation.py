"""Score the policy on held-out prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollwright.core.errors import RolloutError
from rollwright.core.protocols import Progress
from rollwright.core.types import Group
from rollwright.data.prompts import PromptSet
from rollwright.rollout.buffer import PendingGroup
from rollwright.rollout.tasks import RolloutTasks
from rollwright.runs.recorder import Recorder, is_due
from rollwright.runtime.trace import span

_IN_FLIGHT = 512
"""Rollouts: enough to keep an engine full, without starting every deadline at once."""
_IN_FLIGHT_WITH_IMAGES = 32
"""The pixels of one image that is cut into tiles can take 60 MB."""


@dataclass(frozen=True)
class Exam:
    """One held-out set, and how its rollouts are made."""

    prompts: PromptSet
    samples: int
    flight: RolloutTasks

    async def sit(self, progress: Progress) -> list[Group]:
        """One group for each prompt, in their order."""
        count, groups = len(self.prompts), []
        progress.begin(f"evaluating {self.prompts.name}", count, "prompts")
        # In rounds, so that what shares a batch does not depend on how fast the reward is.
        size = max(1, min(_IN_FLIGHT // self.samples, _IN_FLIGHT_WITH_IMAGES if self.prompts.has_images else count))
        for first in range(0, count, size):
            places = range(first, min(count, first + size))
            drafts = [PendingGroup(place, place, self.prompts[place], [None] * self.samples) for place in places]
            await self.flight.complete(drafts, progress)
            groups += [draft.group.lightened() for draft in drafts]
        if not any(group.scores for group in groups):
            raise RolloutError(
                f"No held-out rollout could be scored. On {groups[0].prompt.id}:\n{groups[0].first_error}"
            )
        return groups


@dataclass(frozen=True)
class Evaluator:
    exams: Sequence[Exam]
    every: int
    recorder: Recorder
    progress: Progress

    def is_due(self, step: int) -> bool:
        return bool(self.exams) and (step in (0, self.recorder.total_steps) or is_due(step, self.every))

    async def catch_up(self, step: int) -> None:
        """Evaluate the weights of version `step`, if that is due and was not done before a resume."""
        if self.is_due(step) and not self.recorder.has_evaluation(step):
            with span("evaluate"):
                results = {each.prompts.name: await each.sit(self.progress) for each in self.exams}
            await self.recorder.evaluation(step, results)
