"""Each estimator against its paper's formula, restated."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollwright import InputError, RunError
from rollwright.algorithms.advantages import gae, whitened
from rollwright.algorithms.batch import BatchMaker
from rollwright.algorithms.config import AlgorithmConfig
from rollwright.algorithms.losses import denominators
from rollwright.core.prompts import Prompt
from rollwright.core.requests import Generation
from rollwright.core.types import Group, Reward, Rollout, Segment
from tests import tiny

BY_GROUP = ["grpo", "dr_grpo", "rloo", "opo", "pass_at_k"]


def segment(length):
    return Segment.of_context(np.ones(1, np.int32)).extended(
        Generation([1] * length, [0] * length, [0] * length, "stop")
    )


def group(*scores, segments=1, parts=None):
    """Rollout i has i + 1 tokens."""
    rewards = [None if score is None else Reward(score, parts or {}) for score in scores]
    rollouts = [
        Rollout(str(index), (segment(index + 1),) * (segments if index == 0 else 1), "", "stop", reward=reward)
        for index, reward in enumerate(rewards)
    ]
    return Group(0, Prompt("row", "text"), tuple(rollouts))


def advantages(*groups, **config):
    batch = BatchMaker(AlgorithmConfig(**config))(1, groups)
    return [[example.advantage for example in each] for each in tiny.examples_of(batch)]


@given(st.lists(st.integers(-8, 8), min_size=2, max_size=9).filter(lambda each: len(set(each)) > 1))
def test_each_baseline_follows_its_formula(scores):
    r, lengths = np.array(scores) / 4, np.arange(1, len(scores) + 1)
    formulas = {
        "grpo": (r - r.mean()) / r.std(ddof=1),
        "dr_grpo": r - r.mean(),
        "rloo": [r[i] - np.delete(r, i).mean() for i in range(len(r))],
        "opo": r - (lengths * r).sum() / lengths.sum(),
    }
    for name, expected in formulas.items():
        assert advantages(group(*r), advantage=name)[0] == pytest.approx(expected, abs=1e-4), name


@given(st.lists(st.booleans(), min_size=5, max_size=8), st.integers(1, 4))
def test_pass_at_k_is_the_mean_advantage_of_the_subsets_that_hold_a_rollout(right, k):
    subsets = list(combinations(range(len(right)), k))
    rewards = np.array([any(right[i] for i in subset) for subset in subsets], float)
    standard = (rewards - rewards.mean()) / (rewards.std() or 1)
    expected = [standard[[i in subset for subset in subsets]].mean() for i in range(len(right))]
    assert advantages(group(*map(float, right)), advantage="pass_at_k", pass_k=k)[0] == pytest.approx(expected)


def test_pass_at_k_takes_no_bonus_for_a_right_answer():
    assert advantages(group(1.5, 0, 0, parts={"accuracy": 0}), advantage="pass_at_k", pass_k=2) == [[0, 0, 0]]


@pytest.mark.parametrize("name", BY_GROUP)
def test_equal_rewards_give_exactly_zero(name):
    for score in (0.0, 0.2, 0.35, 1.0, -1e9 / 3):
        for size in range(2, 17):
            assert advantages(group(*[score] * size), advantage=name, pass_k=size - 1) == [[0.0] * size]
    assert advantages(group(0.1 + 0.2, 0.3), advantage=name, pass_k=1) == [[0.0, 0.0]]


@pytest.mark.parametrize("name", BY_GROUP)
def test_a_rollout_without_a_reward_is_neither_a_zero_nor_trained(name):
    config = {"advantage": name, "pass_k": 1}
    assert advantages(group(1.0, 0.0, None, None), **config) == advantages(group(1.0, 0.0), **config)


def test_a_forked_rollout_counts_once_and_each_group_has_its_own_baseline():
    forked, other = advantages(group(1.0, 0.0, segments=3), group(101.0, 100.0))
    assert forked == pytest.approx([0.70711] * 3 + [-0.70711], abs=1e-4)
    assert other == pytest.approx([0.70711, -0.70711], abs=1e-4)


def test_a_users_own_advantage_names_its_arguments_and_its_result_is_checked():
    assert advantages(group(4.0, 4.0), advantage=lambda lengths, scores: np.divide(scores, lengths)) == [[4, 2]]
    with pytest.raises(InputError, match="Did you mean scores"):
        advantages(advantage=lambda score: score)
    for wrong in (lambda: [0.0], lambda: [0.0, float("nan")], lambda: 1 / 0):
        with pytest.raises(RunError, match=r"algorithm\.advantage.* row"):
            advantages(group(1.0, 0.0), advantage=wrong)


@pytest.mark.parametrize(("gamma", "gae_lambda"), [(1, 1), (0.9, 1), (0.9, 0.5), (1, 0)])
def test_gae_is_the_discounted_sum_of_temporal_differences(gamma, gae_lambda):
    penalties, values = np.random.default_rng(0).normal(size=(2, 6)).astype(np.float32)
    rewards = [-penalties[t] + 2.0 * (t == 5) for t in range(6)]
    deltas = [rewards[t] + gamma * (values[t + 1] if t < 5 else 0) - values[t] for t in range(6)]
    expected = [sum((gamma * gae_lambda) ** (later - t) * deltas[later] for later in range(t, 6)) for t in range(6)]
    assert gae(2.0, penalties, values, gamma, gae_lambda) == pytest.approx(expected, abs=1e-5)


def test_whitening_makes_no_signal_of_rounding():
    nearly_equal = [np.float32([0.35] * 3), np.nextafter(np.float32([0.35]), 1)]
    assert not np.concatenate(whitened(nearly_equal, among=nearly_equal)).any()


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("token", [12] * 4), ("rollout", [15, 0, 9, 12]), ("constant", [150] * 4), ("sign", [5, 5, 7, 7])],
)
def test_a_rollout_with_no_token_does_not_count_in_any_normalisation(kind, expected):
    assert denominators([5, 0, 3, 4], [1, 1, -1, -2], kind, 50) == expected
