"""What each token's loss is divided by. It is fixed for a whole update, before that is split in any way."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from rollwright.algorithms.config import Normalization
from rollwright.core.types import Example


def denominators(examples: Sequence[Example], kind: Normalization, max_new_tokens: int) -> list[int]:
    """One for each example. A rollout counts once however many segments it has, and not at all with no token."""
    classes: list[object]
    if kind == "sign":
        classes = [np.sign(example.advantage) for example in examples]
    elif kind == "token":
        classes = [None] * len(examples)
    else:
        classes = [index if example.rollout is None else example.rollout for index, example in enumerate(examples)]
    tokens: Counter[object] = Counter()
    for each, example in zip(classes, examples, strict=True):
        tokens[each] += example.segment.trained_tokens
    rollouts = len(+tokens) if kind in ("rollout", "constant") else 1
    return [rollouts * (max_new_tokens if kind == "constant" else tokens[each]) for each in classes]
