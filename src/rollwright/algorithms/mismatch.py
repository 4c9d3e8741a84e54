"""How far apart sampler and learner are."""

import numpy as np
from numpy.typing import NDArray

from rollwright.core.types import Mismatch


def measure_mismatch(learner: NDArray[np.float32], sampler: NDArray[np.float32]) -> Mismatch | None:
    """Compare two arrays of logprobs, each [tokens]. None if there is no token."""
    if not len(learner):
        return None
    gap = learner.astype(np.float64) - sampler
    with np.errstate(over="ignore", invalid="ignore"):
        k3_kl = (np.expm1(gap) - gap).mean()
        perplexities = [float(np.exp(-side.mean(dtype=np.float64))) for side in (sampler, learner)]
    sizes = np.abs(gap)
    return Mismatch(len(gap), float(-gap.mean()), float(k3_kl), float(sizes.max()), float(sizes.mean()), *perplexities)


def exceeds(mismatch: Mismatch | None, limit: float) -> bool:
    """Whether the k3 KL is above the limit, or NaN."""
    return mismatch is not None and not mismatch.k3_kl <= limit
