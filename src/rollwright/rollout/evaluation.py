"""Score the policy on held-out prompts."""

from dataclasses import dataclass

from rollwright.data.prompts import PromptSet
from rollwright.errors import RolloutError
from rollwright.protocols import Progress
from rollwright.rollout.buffer import Draft
from rollwright.rollout.flight import Flight
from rollwright.runs.recorder import Recorder, is_due

_IN_FLIGHT = 512
"""Enough to keep an engine full, without starting every deadline at once."""
_IN_FLIGHT_WITH_IMAGES = 32
"""The pixels of one image that is cut into tiles can take 60 MB."""


@dataclass(frozen=True)
class Evaluator:
    data: PromptSet | None
    every: int
    flight: Flight
    recorder: Recorder
    progress: Progress

    def is_due(self, step: int) -> bool:
        return self.data is not None and (step in (0, self.recorder.total_steps) or is_due(step, self.every))

    async def catch_up(self, step: int) -> None:
        """Evaluate the weights of version `step`, if that is due and was not done before a resume."""
        if self.data is None or not self.is_due(step) or self.recorder.has_evaluation(step):
            return
        drafts = [Draft(place, place, prompt, [None]) for place, prompt in enumerate(self.data.prompts)]
        self.progress.begin("evaluating", len(drafts), "prompts")
        # In rounds, so that what shares a batch does not depend on how fast the reward is.
        size = _IN_FLIGHT_WITH_IMAGES if any(prompt.images for prompt in self.data.prompts) else _IN_FLIGHT
        for first in range(0, len(drafts), size):
            await self._complete(drafts[first : first + size])
        groups = [draft.group for draft in drafts]
        if not any(group.scores for group in groups):
            raise RolloutError(
                f"No held-out rollout could be scored. On {groups[0].prompt.id}:\n{groups[0].first_error}"
            )
        self.recorder.evaluation(step, self.data.name, groups)

    async def _complete(self, drafts: list[Draft]) -> None:
        try:
            for draft in drafts:
                self.flight.launch(draft)
            while flying := len(self.flight):
                await self.flight.landing()
                self.progress.advance(flying - len(self.flight))
        finally:
            await self.flight.close()
        for draft in drafts:
            draft.rollouts = [rollout and rollout.lightened() for rollout in draft.rollouts]
