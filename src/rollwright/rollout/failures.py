"""Stop a run in which most rollouts fail, though enough are left to fill each batch."""

from rollwright.core.errors import RolloutError
from rollwright.core.types import Group

_FEWEST = 16
"""Fewer failures than this may be chance."""


class FailureWatch:
    """Counts from the last step at whose end most rollouts had a reward."""

    def __init__(self) -> None:
        self._rollouts = self._failed = 0
        self._example = ""

    def count(self, group: Group) -> None:
        self._rollouts += len(group.rollouts)
        self._failed += len(group.rollouts) - len(group.scores)
        if group.first_error is not None:
            self._example = f"On {group.prompt.id}:\n{group.first_error}"

    def end_step(self) -> None:
        if 2 * self._failed <= self._rollouts:
            self._rollouts = self._failed = 0
        elif self._failed >= _FEWEST:
            raise RolloutError(
                f"{self._failed} of the last {self._rollouts} rollouts have no reward. If an exception means that the "
                f"response is wrong, give it a score in reward.on_error. {self._example}"
            )
