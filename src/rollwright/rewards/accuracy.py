"""Which part of a sum tells right from wrong. Where none is known to, the sum has no accuracy."""

from collections.abc import Mapping, Sequence

from rollwright.core.types import Reward
from rollwright.rewards.config import Part

FORMAT_CHECKS = ("regex", "json")
"""Beside other parts these check a format as a rule, and a right format is no right answer."""


class AccuracyRule:
    def __init__(self, parts: Sequence[Part], names: Sequence[str], is_local_builtin: Sequence[bool]) -> None:
        self._names, self._parts = names, parts
        self._candidates = [at for at, part in enumerate(parts) if part.name not in FORMAT_CHECKS]
        marked = [at for at, part in enumerate(parts) if part.is_accuracy]
        graders = [at for at in self._candidates if is_local_builtin[at]]
        only = [0] if len(parts) == 1 else []
        self._chosen = next(iter(marked or graders or only), None)

    def describe(self) -> str:
        if self._chosen is not None:
            return f"from the part {self._names[self._chosen]}"
        return "only if just one part returns `accuracy`; to choose a part, give it is_accuracy = true"

    def __call__(self, given: Mapping[int, Reward]) -> float | None:
        """`given` has the reward of each part that applies, by the part's place."""
        if self._chosen is not None:
            if (reward := given.get(self._chosen)) is None:
                return 0.0
            is_full = self._parts[self._chosen].is_accuracy and not 0 < reward.score < 1
            return reward.accuracy if reward.has_accuracy or is_full else None
        stating = [given[at] for at in self._candidates if at in given and given[at].states_accuracy]
        returned = [reward for reward in stating if "raised" not in reward.parts]
        if len(returned) == 1:
            return returned[0].accuracy
        return 0.0 if stating and not returned else None
