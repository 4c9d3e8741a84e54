"""From scored groups to what the learner is given."""

import math
from collections.abc import Sequence
from dataclasses import replace

from rollwright.algorithms.advantages import BUILTINS
from rollwright.algorithms.config import AlgorithmConfig
from rollwright.core.errors import CallFailed, RolloutError, RunError, Stopped, describe_failure
from rollwright.core.types import NOT_SAMPLED, Batch, Group, Rollout
from rollwright.runtime.executor import Executor, Limits
from rollwright.runtime.plugins import require_plain

ARGUMENTS = ("scores", "accuracies", "lengths", "config")


class BatchMaker:
    """Gives each rollout of a step's groups its advantage, and masks the tokens that are not to be trained."""

    def __init__(self, config: AlgorithmConfig, max_token_staleness: int | None = None) -> None:
        self._config, self._max_token_staleness = config, max_token_staleness
        limits = Limits(config.timeout, "algorithm.timeout", holds_up_stop=True)
        self._advantage = Executor(config.advantage, "advantage", limits, builtins=BUILTINS, offers=ARGUMENTS)
        self.function = self._advantage.function
        require_plain(self.function, "advantage")

    def __call__(self, step: int, groups: Sequence[Group]) -> Batch:
        if self._config.is_supervised:
            return Batch(step, groups, [[1.0] for _ in groups])
        oldest = NOT_SAMPLED if self._max_token_staleness is None else step - 1 - self._max_token_staleness
        advantages = [self.advantages(group) for group in groups]
        return Batch(step, [self._trainable(group, oldest, step) for group in groups], advantages)

    def advantages(self, group: Group) -> list[float]:
        """Return one for each scored rollout, which counts once in the baseline however many segments it has."""
        if self._config.advantage == "pass_at_k" and any(map(_lacks_verdict, group.rollouts)):
            raise RunError(
                "The advantage pass_at_k must know which responses are right, and no part of the reward is known to "
                "tell. Give one of reward.parts is_accuracy = true."
            )
        lengths = [rollout.length for rollout in group.rollouts if rollout.reward is not None]
        try:
            result = self._advantage.call_blocking(
                scores=group.scores, accuracies=group.accuracies, lengths=lengths, config=self._config
            )
            values = [float(each) for each in result]
        except Stopped:
            raise
        except CallFailed as error:
            raise RolloutError(f"algorithm.advantage failed on {group.prompt.id}. {error}") from error
        except Exception as error:
            raise RunError(f"algorithm.advantage failed on {group.prompt.id}:\n{describe_failure(error)}") from error
        if len(values) != len(lengths) or not all(map(math.isfinite, values)):
            raise RunError(
                f"algorithm.advantage must give a finite number for each of the scores {group.scores} of "
                f"{group.prompt.id}, but it gave {values}."
            )
        return values

    def _trainable(self, group: Group, oldest_version: int, step: int) -> Group:
        """Leave out the rollouts that have no reward, and mask the tokens that are too stale or were cut off."""

        def masked(rollout: Rollout) -> Rollout:
            is_left_out = self._config.mask_truncated and rollout.finish_reason == "length"
            version = step if is_left_out else oldest_version  # no token is as new as the step
            return replace(rollout, segments=tuple(segment.masked_before(version) for segment in rollout.segments))

        return replace(group, rollouts=tuple(masked(each) for each in group.rollouts if each.reward is not None))


def _lacks_verdict(rollout: Rollout) -> bool:
    """Whether the reward states its accuracy as None. Where it states none at all, a score of 1 or more passes."""
    return rollout.reward is not None and rollout.reward.parts.get("accuracy", 0) is None
