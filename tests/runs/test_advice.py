import re

import pytest

from rollwright.config.schema import keys
from rollwright.runs.advice import advise

WELL = {
    "reward/no_signal": 0.3,
    "accuracy": 0.4,
    "response/truncated": 0.1,
    "policy/entropy": 0.8,
    "reward/failures": 1,
    "response/count": 64,
    "time/step": 10,
    "time/rollout": 5,
    "time/generate": 4.5,
    "time/learn": 5,
}
LIMITED = {"rollout": {"max_new_tokens": 100}}
APART = {"cluster": {"colocate": False}}


def advice(changes, config=None, steps=5, expired=0):
    rows = [WELL | {"groups/trained": 8 * step, "groups/expired": expired * step} | changes for step in range(steps)]
    return advise(rows, config or {})


@pytest.mark.parametrize(
    ("found", "topic", "words"),
    [
        (advice({"reward/no_signal": 0.9}), "no signal", "90% .* easier prompts"),
        (advice({"reward/no_signal": 1, "accuracy": 0.6}), "no signal", "check the reward, raise"),
        (advice({"reward/no_signal": 0.9, "accuracy": 0.95}), "no signal", "harder prompts"),
        (advice({"response/truncated": 0.6, "agent/turns": 2}), "cut off", "agent.max_turns"),
        (advice({"response/truncated": 0.9, "reward/no_signal": 1}, steps=1), "cut off", "90% .* Raise rollout"),
        (advice({"response/truncated": 1, "response/max_length": 90}, LIMITED), "cut off", "the model's context"),
        (advice({"policy/entropy": 0.01}), "entropy", "0.010"),
        (advice({"reward/failures": 16}), "failures", "25% .* reward.on_error"),
        (advice({"reward/failures": 16, "agent/failures": 16}), "failures", "rollout.timeout"),
        (advice({}, expired=8), "expiry", "50% .* rollout.max_staleness"),
        (advice({"time/rollout": 9, "time/generate": 1}), "waiting", "80% .* reward.workers"),
        (advice({"time/rollout": 9, "time/generate": 10}, APART), "waiting", "learner waits"),
        (advice({"time/rollout": 0, "time/generate": 1, "time/learn": 9}, APART), "waiting", "engines wait"),
    ],
)
def test_each_trouble_is_named_with_a_setting_that_exists(found, topic, words):
    assert list(found) == [topic]
    assert re.search(words, found[topic])
    named = set(re.findall(r"\b[a-z]+\.[a-z_]+\b", found[topic]))
    assert named and named <= {key.name for key in keys()}


def test_nothing_is_said_without_cause():
    assert advice({}) == advice({}, APART) == advice({"reward/no_signal": 1}, steps=2) == {}
    assert advice({"reward/no_signal": 1}, {"algorithm": {"advantage": "gae"}}) == {}
    assert advice({"time/rollout": 9, "time/generate": 9}) == {}  # on one device, they take turns anyway
    assert advice({"response/truncated": 1}, {"rollout": {"max_new_tokens": 1}}) == {}
    assert advice({"response/truncated": 0.6}, steps=1) == {}
    assert advise([dict.fromkeys(WELL)] * 5, {}) == {}


def test_an_asynchronous_run_is_not_judged_by_its_synchronous_steps():
    waits, config = WELL | {"time/rollout": 9, "time/generate": 1}, {"rollout": {"oversample": 1.0}}
    fresh, stale = waits | {"staleness/max": 0}, waits | {"staleness/max": 1}
    assert "waiting" in advise([fresh] * 5, {})
    assert "waiting" not in advise([fresh] * 3 + [stale] * 2, config)
    assert "waiting" in advise([fresh] * 2 + [stale, fresh, stale], config)
