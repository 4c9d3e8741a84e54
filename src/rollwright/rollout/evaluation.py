"""Score the policy on held-out prompts."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from rollwright.core.errors import RolloutError
from rollwright.core.protocols import Progress
from rollwright.data.prompts import PromptSet
from rollwright.rollout.buffer import PendingGroup
from rollwright.rollout.config import EvalConfig
from rollwright.rollout.supervised import HeldOutLoss
from rollwright.rollout.tasks import RolloutTasks
from rollwright.runs.best import BestModel, evaluations_since_best
from rollwright.runs.collapse import training_score
from rollwright.runs.config import is_due
from rollwright.runs.metrics import EvalResult, evaluation_metrics
from rollwright.runs.recorder import Recorder
from rollwright.runs.terminal import counted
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

    async def run(self, progress: Progress) -> EvalResult:
        """The result has one scored group for each prompt, in their order."""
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
        return EvalResult(self.prompts.name, evaluation_metrics(groups), groups)


@dataclass(frozen=True)
class Evaluator:
    """Evaluates a run before its first step, every so many steps, and after its last."""

    evaluations: Sequence[Evaluation | HeldOutLoss]
    config: EvalConfig
    recorder: Recorder
    progress: Progress
    engine_metrics: Callable[[], Awaitable[object]]
    """Reads the engine's counters, which then start from 0."""
    best: BestModel | None = None

    def is_due(self, step: int, *, is_last: bool) -> bool:
        return bool(self.evaluations) and (step == 0 or is_last or is_due(step, self.config.every))

    async def run_if_due(self, step: int, *, is_last: bool) -> None:
        """Evaluate the weights of version `step`, unless that was done before a resume."""
        if not self.is_due(step, is_last=is_last) or any(row["step"] == step for row in self.recorder.evaluations()):
            return
        with span("evaluate"):
            results = [await each.run(self.progress) for each in self.evaluations]
        await self.engine_metrics()  # or the next step would be charged with this work
        rows = [self.recorder.evaluation_row(step, each) for each in results]
        if self.best is not None:  # first, since a resume does not repeat an evaluation that is recorded
            await self.best.offer(step, rows)
        await self.recorder.evaluation(step, results, rows)

    async def keep_best_by_training(self, step: int) -> None:
        """A run with no held-out data can collapse too, so its own rewards tell its best model."""
        if self.best is not None and not self.evaluations and (score := training_score(self.recorder.curve)):
            await self.best.offer(step, [score], "training_scores")

    def stalled(self) -> str | None:
        """Say why the run should end, if it has not got better for too long."""
        patience = self.config.patience
        if patience is None or evaluations_since_best(self.recorder.evaluations()) < patience:
            return None
        return f"the last {counted(patience, 'evaluation')} brought no better score (eval.patience)"
