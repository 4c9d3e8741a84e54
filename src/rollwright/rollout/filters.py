"""Group filters. Each says whether a scored group is to be trained."""

from collections.abc import Callable, Sequence

from rollwright.algorithms.advantages import all_equal
from rollwright.core.types import Group
from rollwright.runtime.plugins import choose_function, require_plain, require_signature

Filter = Callable[[Group], object]


def has_signal(group: Group) -> bool:
    """DAPO's dynamic sampling (Yu et al. 2025, arXiv:2503.14476): a group of equal rewards is replaced.

    As in the paper, the length penalty of the `dapo` reward does not make them unequal.
    """
    rewards = [rollout.reward for rollout in group.rollouts if rollout.reward is not None]
    penalties = [each if isinstance(each := reward.parts.get("overlong"), float) else 0 for reward in rewards]
    return not all_equal([reward.score - penalty for reward, penalty in zip(rewards, penalties, strict=True)])


BUILTINS: dict[str, Filter] = {"dapo": has_signal, "none": lambda group: True}


def load_filter(name: str | Filter | None) -> Filter:
    keep = choose_function(name or "none", "filter", BUILTINS)
    require_signature(keep, "filter", "def keep(group) -> bool", "group")
    require_plain(keep, "filter")
    return keep


def describe_rejected(groups: Sequence[Group]) -> str:
    accuracies = [group.accuracies for group in groups if group.has_accuracy]
    wrong, right = sum(max(each) == 0 for each in accuracies), sum(min(each) == 1 for each in accuracies)
    cut = sum(all(each.finish_reason == "length" for each in group.rollouts) for group in groups)
    return f"{wrong} were all wrong, {right} all right, and {cut} all truncated"
