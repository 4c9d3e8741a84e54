import numpy as np
import pytest

from rollwright.algorithms.advantages import grpo, make_batch
from rollwright.types import Group, Prompt, Reward, Rollout, Segment


def group(*scores, segments=1):
    segment = Segment.of_context(np.array([1, 2], np.int32))
    rollouts = [
        Rollout(str(index), (segment,) * (segments if index == 0 else 1), "", "stop", reward=score and Reward(score[0]))
        for index, score in enumerate(None if each is None else (each,) for each in scores)
    ]
    return Group(0, Prompt("row", "text"), tuple(rollouts))


def advantages(*groups):
    return [[example.advantage for example in each] for each in make_batch(1, groups).groups]


def test_grpo_centres_and_divides_by_the_sample_deviation():
    assert grpo([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)


@pytest.mark.parametrize("score", [0.2, 0.35, -1e9 / 3])
@pytest.mark.parametrize("size", range(1, 17))
def test_equal_rewards_give_exactly_zero(score, size):
    assert grpo([score] * size) == [0.0] * size


def test_rewards_that_differ_by_rounding_alone_give_exactly_zero():
    assert grpo([0.1 + 0.2, 0.3]) == [0.0, 0.0]


def test_a_rollout_without_a_reward_is_neither_a_zero_nor_trained():
    assert advantages(group(1.0, 0.0, None, None)) == advantages(group(1.0, 0.0))


def test_a_forked_rollout_counts_once_and_each_group_has_its_own_baseline():
    forked, other = advantages(group(1.0, 0.0, segments=3), group(101.0, 100.0))
    assert forked == pytest.approx([0.70711] * 3 + [-0.70711], abs=1e-4)
    assert other == pytest.approx([0.70711, -0.70711], abs=1e-4)
