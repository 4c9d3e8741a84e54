"""Group filters. Each says whether a scored group is to be trained."""

from collections.abc import Callable, Sequence

from rollwright.algorithms.advantages import all_equal
from rollwright.core.types import Group, Reward
from rollwright.rollout.config import RolloutConfig
from rollwright.runtime.executor import Executor, Limits
from rollwright.runtime.plugins import require_plain, require_signature


def has_signal(group: Group) -> bool:
    """DAPO's dynamic sampling (Yu et al. 2025, arXiv:2503.14476): a group of equal rewards is replaced.

    As in the paper, the length penalty of the `dapo` reward does not make them unequal.
    """
    return not all_equal([_without_penalty(rollout.reward) for rollout in group.rollouts if rollout.reward is not None])


def _without_penalty(reward: Reward) -> float:
    penalty = reward.parts.get("overlong")
    return reward.score - penalty if isinstance(penalty, float) else reward.score


BUILTINS: dict[str, Callable[[Group], bool]] = {"dapo": has_signal, "none": lambda group: True}


def load_filter(config: RolloutConfig) -> Executor:
    limits = Limits(config.filter_timeout, "rollout.filter_timeout", holds_up_stop=True)
    keep = Executor(config.filter or "none", "filter", limits, builtins=BUILTINS)
    require_signature(keep.function, "filter", "def keep(group) -> bool", "group")
    require_plain(keep.function, "filter")
    return keep


def describe_rejected(groups: Sequence[Group]) -> str:
    accuracies = [group.accuracies for group in groups if group.has_accuracy]
    wrong = sum(max(each) == 0 for each in accuracies)
    right = sum(min(each) == 1 for each in accuracies)
    cut = sum(all(each.finish_reason == "length" for each in group.rollouts) for group in groups)
    return f"{wrong} were all wrong, {right} all right, and {cut} all truncated"
