"""What each token's loss is divided by. It is fixed for a whole update, before that is split in any way."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from rollwright.algorithms.config import Normalization


def denominators(
    lengths: Sequence[int], advantages: Sequence[float], kind: Normalization, max_new_tokens: int
) -> list[int]:
    """Return a denominator for each of an update's rollouts, given its trained tokens and its advantage."""
    if kind == "token":
        return [sum(lengths)] * len(lengths)
    if kind == "sign":
        signs = np.sign(advantages).tolist()
        tokens: Counter[float] = Counter()
        for sign, length in zip(signs, lengths, strict=True):
            tokens[sign] += length
        return [tokens[sign] for sign in signs]
    rollouts = sum(length > 0 for length in lengths)
    return [rollouts * (max_new_tokens if kind == "constant" else length) for length in lengths]
