"""Advantage estimators: from one group's rewards to a number for each rollout.

Each names the arguments that it wants of `scores`, `accuracies`, `lengths` and `config`, as a user's own does.
"""

import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from rollwright.algorithms.config import AlgorithmConfig


def all_equal(scores: Sequence[float]) -> bool:
    """Whether the scores differ by rounding at most, as 0.1 + 0.2 and 0.3 do."""
    return math.isclose(min(scores), max(scores), rel_tol=1e-12, abs_tol=1e-12)


def grpo(scores: Sequence[float]) -> list[float]:
    """(score - mean) / sample standard deviation (Shao et al. 2024, arXiv:2402.03300)."""
    deviation = 0.0 if all_equal(scores) else statistics.stdev(scores)
    return [centred / (deviation + 1e-6) for centred in dr_grpo(scores)]


def dr_grpo(scores: Sequence[float]) -> list[float]:
    """score - mean (Liu et al. 2025, arXiv:2503.20783)."""
    return _minus(scores, statistics.mean(scores))


def rloo(scores: Sequence[float]) -> list[float]:
    """score - the mean of the others (Ahmadian et al. 2024, arXiv:2402.14740)."""
    return [centred * len(scores) / (len(scores) - 1) for centred in dr_grpo(scores)]


def opo(scores: Sequence[float], lengths: Sequence[int]) -> list[float]:
    """score - the mean weighted by length (Hao et al. 2025, arXiv:2505.23585)."""
    return _minus(scores, statistics.fmean(scores, [max(1, length) for length in lengths]))


def pass_at_k(accuracies: Sequence[float], config: AlgorithmConfig) -> list[float]:
    """The mean standardised reward of the k-subsets that hold a rollout (Chen et al. 2025, arXiv:2508.10751).

    A subset's reward is 1 if any of its members is right.
    """
    right = [accuracy >= 1 for accuracy in accuracies]
    size, k = len(right), config.pass_k
    passing = chance_to_pass(size, sum(right), k)
    if passing in (0, 1):
        return [0.0] * size
    deviation = math.sqrt(passing * (1 - passing))
    with_a_wrong_one = chance_to_pass(size - 1, sum(right), k - 1)
    return [((1 if each else with_a_wrong_one) - passing) / deviation for each in right]


def chance_to_pass(size: int, right: int, k: int) -> float:
    """Return the chance that k rollouts, drawn without replacement from a group, hold a right one."""
    return 1 - math.comb(size - right, k) / math.comb(size, k)


def outcome(scores: Sequence[float]) -> list[float]:
    """The score itself, which the learner then spreads over the tokens with `gae`."""
    return list(scores)


def _minus(scores: Sequence[float], baseline: float) -> list[float]:
    return [0.0] * len(scores) if all_equal(scores) else [score - baseline for score in scores]


BUILTINS: dict[str, Callable[..., list[float]]] = {
    "grpo": grpo,
    "dr_grpo": dr_grpo,
    "rloo": rloo,
    "opo": opo,
    "pass_at_k": pass_at_k,
    "reinforce_pp": outcome,
    "gae": outcome,
    "none": lambda scores: [0.0] * len(scores),
}


Floats = NDArray[np.float32]


def gae(score: float, penalties: Floats, values: Floats, gamma: float, gae_lambda: float) -> Floats:
    """Generalised advantage estimation (Schulman et al. 2015, arXiv:1506.02438).

    Each token pays its penalty, and the last earns the score. With values of 0 and a lambda of 1, this is the
    discounted return of REINFORCE++ (Hu 2025, arXiv:2501.03262).
    """
    errors = gamma * np.append(values[1:], 0.0) - values - penalties
    errors[-1] += score
    advantages, later = [], 0.0
    for error in reversed(errors.tolist()):
        later = error + gamma * gae_lambda * later
        advantages.append(later)
    return np.array(advantages[::-1], np.float32)


def whitened(advantages: Sequence[Floats], among: Sequence[Floats]) -> list[Floats]:
    """Standardise the advantages by the mean and the deviation of all those in `among`, which is the whole step."""
    joined = np.concatenate(among).astype(np.float64)
    mean, deviation = joined.mean(), joined.std()
    if deviation <= 1e-6 * max(1.0, abs(mean)):  # float32's rounding, which must not be blown up into a signal
        return [np.zeros_like(each) for each in advantages]
    return [((each - mean) / deviation).astype(np.float32) for each in advantages]
