"""Screening and skipping: which prompts get how many rollouts, and what the metrics say of them."""

import math
import random
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import pytest

import rollwright
from rollwright import InputError
from rollwright.core.types import Reward, Update, derive_seed
from rollwright.runs.metrics import Stopwatch, step_metrics
from tests.conftest import rows_of
from tests.rollout.test_producer import PROMPTS, Scoring, by_group, fates, make_producer, take


def scored(score_of):
    async def score(prompt, rollout):
        return replace(rollout, reward=Reward(score_of(int(prompt.content), int(rollout.id.partition(".")[2]))))

    return score


WRONG_MIXED_RIGHT = scored(lambda row, sample: [0.0, float(sample % 2), 1.0][row % 3])


def sizes(batch):
    return [(int(fate.group.prompt.content), len(fate.group.rollouts)) for fate in batch.fates]


def metrics_of(batch):
    return step_metrics(1, 1, batch, Update({}, None, None), None, Stopwatch())


async def test_only_a_prompt_whose_first_rewards_differ_gets_a_whole_group():
    engine = by_group()
    producer = make_producer(engine, WRONG_MIXED_RIGHT, prompts_per_step=3, samples_per_prompt=6, screen_samples=2)
    batch = await take(producer, engine, 0)
    assert sizes(batch) == [(0, 2), (1, 6), (2, 2)]
    assert batch.ledger["trained"] == 3 and batch.generated == 10
    assert [each.id for each in batch.groups[1].rollouts] == [f"1.{sample}" for sample in range(6)]


async def test_with_a_filter_a_prompt_that_fails_its_screening_is_replaced():
    engine = by_group()
    producer = make_producer(engine, WRONG_MIXED_RIGHT, samples_per_prompt=6, screen_samples=2, filter="dapo")
    batch = await take(producer, engine, 0)
    assert sizes(batch) == [(0, 2), (1, 6), (2, 2), (3, 2), (4, 6)]
    assert list(fates(batch).values()) == ["filtered", "trained", "filtered", "filtered", "trained"]


@pytest.mark.parametrize(("name", "size", "is_skipped"), [("dapo", 2, True), ("none", 6, False)])
async def test_a_length_penalty_alone_is_a_signal_only_if_the_filter_keeps_it(name, size, is_skipped):
    async def score(prompt, rollout):
        penalty = -0.1 * int(rollout.id[-1])
        right = prompt.content == "1" and rollout.id.endswith("0")
        return replace(rollout, reward=Reward(right + penalty, {"overlong": penalty}))

    engine, settings = by_group(), {"samples_per_prompt": 6, "screen_samples": 2, "skip_epochs": 2, "filter": name}
    producer = make_producer(engine, score, prompts=PROMPTS[:2], prompts_per_step=1, **settings)
    ended = [each for version in range(12) for each in sizes(await take(producer, engine, version))]
    assert ended[:2] == [(0, size), (1, 6)]
    assert ((0, 0) in ended) == is_skipped


async def test_a_failed_sample_does_not_count_as_an_equal_one():
    async def score(prompt, rollout):
        return replace(rollout, **{"error": "broke"} if rollout.id == "0.0" else {"reward": Reward(0.0)})

    engine = by_group()
    producer = make_producer(engine, score, samples_per_prompt=6, screen_samples=3)
    assert sizes(await take(producer, engine, 0)) == [(0, 6), (1, 3)]


async def test_a_reward_that_compares_rollouts_gets_its_group_whole():
    engine, scorer = by_group(), Scoring(WRONG_MIXED_RIGHT, by_group=True)
    await take(make_producer(engine, scorer, samples_per_prompt=4, screen_samples=2), engine, 0)
    assert list(map(len, scorer.calls)) == [4, 4]


@pytest.mark.parametrize("resumes", [False, True])
async def test_a_prompt_with_equal_rewards_rests_and_always_comes_back(tmp_path, resumes):
    def start():
        return make_producer(engine, WRONG_MIXED_RIGHT, prompts=PROMPTS[:3], prompts_per_step=1, skip_epochs=3)

    engine, ended = by_group(), []
    producer = start()
    for version in range(120):
        ended += (await take(producer, engine, version)).fates
        if resumes:
            producer.commit()
            producer.save(tmp_path)
            (producer := start()).load(tmp_path, same_settings=True)
    assert [int(fate.group.prompt.content) for fate in ended] == [place % 3 for place in range(len(ended))]
    sampled = [[epoch for epoch, fate in enumerate(ended[row::3]) if fate.group.rollouts] for row in range(3)]
    rests = [{later - epoch - 1 for epoch, later in pairwise(epochs)} for epochs in sampled]
    assert rests == [{0, 1, 2, 3}, {0}, {0, 1, 2, 3}]
    assert {(fate.name, fate.reason[:7]) for fate in ended if not fate.group.rollouts} == {("filtered", "skipped")}


async def test_a_prompt_that_has_given_a_gradient_is_not_screened_again():
    engine, scores = by_group(), {"1.0": 1.0, "2.3": 1.0, "3.3": 1.0}

    async def score(prompt, rollout):
        return replace(rollout, reward=Reward(scores.get(rollout.id, 0.0)))

    producer = make_producer(engine, score, prompts=PROMPTS[:2], samples_per_prompt=4, screen_samples=2)
    assert [sizes(await take(producer, engine, version)) for version in range(2)] == [[(0, 2), (1, 4)]] * 2


async def test_a_batch_that_is_put_back_leaves_no_history():
    engine = by_group()
    producer = make_producer(engine, WRONG_MIXED_RIGHT, prompts=PROMPTS[:1], skip_epochs=4)
    first = await take(producer, engine, 0)
    await producer.halt()
    assert sizes(await take(producer, engine, 0)) == sizes(first) == [(0, 2), (0, 2)]


@pytest.mark.parametrize("rate", [0.2, 0.8])
async def test_skipping_does_not_bias_the_accuracy(rate):
    """Only the easy half is ever right. Prompts rest because of their luck too, so their last score is no estimate."""
    rng = random.Random(0)
    engine, score = by_group(), scored(lambda row, sample: float(row % 2 and rng.random() < rate))
    producer = make_producer(engine, score, prompts=PROMPTS[:200], prompts_per_step=100, skip_epochs=4)
    batches = [await take(producer, engine, version) for version in range(30)]
    assert batches[-1].ledger["filtered"] > 2000
    assert fmean(metrics_of(each)["accuracy"] for each in batches) == pytest.approx(rate / 2, abs=0.025)


async def test_screening_does_not_bias_the_accuracy():
    """Counting all the rollouts would give 0.20 here, since a right answer brings more of them."""
    engine, score = by_group(), scored(lambda row, sample: float(row % 4 == 0 and derive_seed(row, sample) % 2))
    producer = make_producer(engine, score, prompts_per_step=1200, samples_per_prompt=6, screen_samples=2)
    batch = await take(producer, engine, 0)
    error = math.sqrt(600 / 4) / 2400
    assert metrics_of(batch)["accuracy"] == pytest.approx(1 / 8, abs=3 * error)
    assert fmean(score for group in batch.groups for score in group.scores) > 1 / 8 + 6 * error


def test_a_run_keeps_each_skipped_prompt_in_its_ledger_and_its_saved_batches(run_settings, tmp_path):
    def reward(response, label):
        return len(set(response)) / 7 if label % 2 else 0.0

    rollout = run_settings["rollout"] | {"screen_samples": 2, "skip_epochs": 2}
    settings = run_settings | {"reward": reward, "rollout": rollout, "steps": 6, "batches.save": True}
    whole = rollwright.train(**settings)
    ledger = rows_of(whole.out / "ledger.jsonl")
    assert [row["group_id"] for row in ledger] == list(range(whole.metrics[-1]["groups/drawn"]))
    assert sum("skipped" in (row["reason"] or "") for row in ledger) == whole.metrics[-1]["groups/filtered"] > 0
    assert not list(whole.out.glob("rollouts/dropped_*"))  # a skipped prompt has no rollouts to store

    rollwright.train(**settings | {"steps": 3, "out": tmp_path / "resumed"})
    resumed = rollwright.train(**settings | {"out": tmp_path / "resumed"})
    assert rows_of(resumed.out / "ledger.jsonl") == ledger
    replayed = rollwright.train(**settings | {"out": tmp_path / "replayed", "batches.replay": whole.out})
    for other in (resumed, replayed):
        assert [row["reward/mean"] for row in other.metrics] == [row["reward/mean"] for row in whole.metrics]


def test_a_warm_start_takes_a_config_that_screens(run_settings):
    rows = [{"prompt": "1+1=?", "response": "2"}]
    assert rollwright.sft(
        **run_settings | {"data": rows, "rollout.screen_samples": 2, "rollout.skip_epochs": 1}
    ).metrics


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rollout.screen_samples": 4}, "must be below rollout.samples_per_prompt"),
        ({"rollout.skip_epochs": 1, "algorithm.preset": "ppo"}, "learned from too"),
        ({"rollout.screen_samples": 2, "algorithm.preset": "pass_at_k", "algorithm.pass_k": 2}, "screen_samples is 2"),
    ],
)
def test_settings_under_which_it_would_be_wrong_are_refused(run_settings, settings, words):
    with pytest.raises(InputError, match=words):
        rollwright.train(**run_settings | settings)
