"""The `geo3k` reward: mostly for the right answer, and a little for reasoning first and then boxing it."""

from typing import Any

from rollwright.rewards.answers import marked_answer
from rollwright.rewards.symbolic import math
from rollwright.types import Rollout


def geo3k(answer: str, label: object, rollout: Rollout, *, strict: bool = False) -> dict[str, Any]:
    graded = math(answer, label, strict=strict)
    opened = rollout.starts_in_reasoning or rollout.response.lstrip().startswith("<think>")
    # The answer is empty unless the reasoning was closed.
    formatted = float(opened and "\\boxed" in answer and marked_answer(answer) is not None)
    accuracy = graded["score"]
    return graded | {"score": 0.9 * accuracy + 0.1 * formatted, "accuracy": accuracy, "format": formatted}
