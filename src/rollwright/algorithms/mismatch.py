"""How far apart sampler and learner are."""

import numpy as np
from numpy.typing import NDArray

from rollwright.types import Mismatch


def measure_mismatch(learner: NDArray[np.float32], sampler: NDArray[np.float32]) -> Mismatch | None:
    """Compare two arrays of logprobs, each [tokens]. None if there is no token."""
    if not len(learner):
        return None
    gap = learner.astype(np.float64) - sampler
    with np.errstate(over="ignore", invalid="ignore"):
        k3_kl = (np.expm1(gap) - gap).mean()
    return Mismatch(tokens=len(gap), kl=float(-gap.mean()), k3_kl=float(k3_kl), max_abs=float(np.abs(gap).max()))


def exceeds(mismatch: Mismatch | None, limit: float) -> bool:
    """Whether the k3 KL is above the limit, or NaN."""
    return mismatch is not None and not mismatch.k3_kl <= limit
