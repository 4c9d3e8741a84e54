"""Spread a rollout's score over its tokens, for REINFORCE++ and PPO. Each array has the shape [trained tokens]."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def gae(score: float, penalties: Floats, values: Floats, gamma: float, smoothing: float) -> Floats:
    """Generalised advantage estimation (Schulman et al. 2015, arXiv:1506.02438), with `smoothing` for its lambda.

    Each token pays its penalty, and the last earns the score. With values of 0 and a smoothing of 1, this is the
    discounted return of REINFORCE++ (Hu 2025, arXiv:2501.03262).
    """
    errors = gamma * np.append(values[1:], 0.0) - values - penalties
    errors[-1] += score
    advantages, later = [], 0.0
    for error in reversed(errors.tolist()):
        advantages.append(later := error + gamma * smoothing * later)
    return np.array(advantages[::-1], np.float32)


def whitened(advantages: Sequence[Floats], among: Sequence[Floats]) -> list[Floats]:
    """Shifted and scaled so that those `among` which they are have a mean of 0 and a standard deviation of 1."""
    joined = np.concatenate(among).astype(np.float64)
    mean, deviation = joined.mean(), joined.std()
    if deviation <= 1e-6 * max(1.0, abs(mean)):  # float32's rounding, which must not be blown up into a signal
        return [np.zeros_like(each) for each in advantages]
    return [((each - mean) / deviation).astype(np.float32) for each in advantages]
