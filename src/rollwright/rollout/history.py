"""What each prompt's last group showed, so that rollouts are spent on the prompts that give a gradient."""

from dataclasses import dataclass, field
from statistics import fmean

from rollwright.algorithms.advantages import all_equal
from rollwright.core.section import Function
from rollwright.core.types import Group
from rollwright.data.order import Visit
from rollwright.rollout.filters import has_signal


@dataclass(frozen=True)
class LastResult:
    """A prompt's result in the last epoch in which it was sampled."""

    epoch: int
    pass_rate: float
    streak: int
    """How many of its groups in a row have had equal rewards, and so no gradient."""


@dataclass
class PromptHistory:
    results: dict[int, LastResult] = field(default_factory=dict)
    """By the number of the row."""

    def record(self, visit: Visit, group: Group, group_filter: Function | None) -> None:
        before = self.results.get(visit.row)
        if before is not None and before.epoch > visit.epoch:  # a group that was held over
            return
        streak = (before.streak if before else 0) + 1 if gives_no_gradient(group, group_filter) else 0
        self.results[visit.row] = LastResult(visit.epoch, fmean(group.accuracies), streak)

    def gave_gradient(self, visit: Visit) -> bool:
        return visit.row in self.results and not self.results[visit.row].streak

    def inverse_probability(self, visit: Visit, max_epochs: int) -> int:
        """Return n, where the prompt is to be sampled in this epoch with a chance of 1 in n.

        As in GRESO (Zheng et al. 2025, arXiv:2506.02177), the chance falls with the streak. Here it rises again with
        each epoch skipped, so that each number of skipped epochs up to the limit is equally likely.
        """
        last = self.results.get(visit.row)
        if last is None or not last.streak or visit.epoch <= last.epoch:
            return 1
        skipped = visit.epoch - last.epoch - 1
        return max(1, min(1 << last.streak, max_epochs) - skipped + 1)


def gives_no_gradient(group: Group, group_filter: Function | None) -> bool:
    """Whether the rewards are all equal, by the rule of the `dapo` filter if that is in use.

    A rollout that failed might have scored otherwise, so it leaves the question open.
    """
    is_scored = len(group.scores) == len(group.rollouts) > 1
    return is_scored and (not has_signal(group) if group_filter == "dapo" else all_equal(group.scores))
