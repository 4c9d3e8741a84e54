"""From a group's rewards to what the learner is given."""

import math
import statistics
from collections.abc import Sequence

from rollwright.types import NOT_SAMPLED, Batch, Example, Group

MIN_SCORED = 2
"""The fewest scored rollouts from which a group's baseline can be made."""


def grpo(scores: Sequence[float]) -> list[float]:
    """(score - mean) / sample standard deviation (Shao et al. 2024, arXiv:2402.03300)."""
    # Scores that differ by rounding alone, such as 0.1 + 0.2 and 0.3, say nothing about which rollout is better.
    if math.isclose(min(scores), max(scores), rel_tol=1e-12, abs_tol=1e-12):
        return [0.0] * len(scores)
    mean, deviation = statistics.mean(scores), statistics.stdev(scores)
    return [(score - mean) / (deviation + 1e-6) for score in scores]


def make_batch(step: int, groups: Sequence[Group], max_token_staleness: int | None = None) -> Batch:
    oldest = NOT_SAMPLED if max_token_staleness is None else step - 1 - max_token_staleness
    return Batch(step, [_examples(group, oldest) for group in groups])


def _examples(group: Group, oldest_version: int) -> list[Example]:
    """A rollout counts once in the baseline however many segments it has, and not at all if it has no reward."""
    scored = [(rollout, rollout.reward.score) for rollout in group.rollouts if rollout.reward is not None]
    advantages = grpo([score for _, score in scored])
    return [
        Example(segment.since(oldest_version), advantage)
        for (rollout, _), advantage in zip(scored, advantages, strict=True)
        for segment in rollout.segments
    ]
