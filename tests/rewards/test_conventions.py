"""Functions of other frameworks, sums of rewards, and what becomes of an exception."""

import json
import signal
import time

import pytest

from rollwright import InputError
from rollwright.rewards.config import RewardConfig
from rollwright.rewards.scorer import RewardScorer
from rollwright.runtime.event_loop import run_blocking
from tests.rewards.conftest import grade, scores

CHAT = [{"role": "user", "content": "2+2?"}]


async def test_a_trl_function_gets_aligned_lists_and_its_callbacks_become_parts():
    seen = {}

    def reward(prompts, completions, log_extra, log_metric, **kwargs):
        seen.update(kwargs, prompts=prompts, completions=completions)
        log_extra("pred", ["x", "y"])
        log_metric("spread", 0.5)
        return [1.0, None]

    first, second = await grade(reward, "a", "b", content=CHAT, solution="4")
    assert seen.pop("trainer_state").global_step == 3
    assert seen == {
        "prompts": [CHAT] * 2,
        "completions": [[{"role": "assistant", "content": text}] for text in "ab"],
        "completion_ids": [[97], [98]],
        "solution": ["4", "4"],
    }
    assert first.reward.parts == {"pred": "x", "spread": 0.5}
    assert (second.reward, "does not apply" in second.error) == (None, True)


async def test_a_verl_function_gets_its_four_keywords_and_its_options():
    def one(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
        return {
            "score": bonus + (solution_str == ground_truth),
            "acc": False,
            "got": [data_source, extra_info["index"]],
        }

    def batch(data_sources, solution_strs, ground_truths, extra_infos):
        return [text == truth for text, truth in zip(solution_strs, ground_truths, strict=True)]

    (rollout,) = await grade({"name": one, "options": {"bonus": 2}}, "4", data_source="sums", extra_info={"index": 9})
    assert (rollout.reward.score, rollout.reward.parts) == (3, {"accuracy": False, "got": ["sums", 9]})
    assert scores(await grade(batch, "5", "4")) == [0, 1]
    assert scores(await grade(lambda predict_str, ground_truth: predict_str == ground_truth, "5", "4")) == [0, 1]


def test_a_slime_function_runs_without_slime_and_is_interrupted_though_it_never_awaits(reward_file):
    source = """
        from slime.utils.types import Sample

        async def score(args, sample: Sample, **kwargs):
            while sample.response == "hang":
                pass
            assert sample.status == Sample.Status.COMPLETED and len(sample.tokens) == 2 + sample.response_length
            return {"mine": (sample.response == sample.label) * sample.metadata["worth"] * args.scale}
    """
    config = {"name": reward_file(source), "options": {"reward_key": "mine", "scale": 2}, "timeout": 1}
    right, hung = scores(run_blocking(grade(config, "4", "hang", metadata={"worth": 3})))
    assert (right, "took more than 1 s" in hung) == (6, True)


async def test_a_group_reward_sees_all_its_responses_and_the_convention_can_be_set():
    async def of_slime(args, given):
        return [each.index for each in given]

    assert scores(await grade(lambda answers, label: [answers.count(each) for each in answers], *"aab")) == [2, 2, 1]
    assert scores(await grade({"name": of_slime, "convention": "slime_group"}, *"ab")) == [0, 1]
    assert all("list of as many" in each for each in scores(await grade(lambda responses: [1], *"ab")))


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda response, label, extra_info: 0, "lambda"),
        (lambda completions, answer, **_: 0, "lambda, called as TRL does"),
        (lambda completion_ids, answer, **_: 0, "lambda, called as TRL does"),
        (lambda solution_str, ground_truth: 0, "lambda, called as verl does"),
        (lambda args, samples: 0, "lambda, called as slime does with a group"),
    ],
)
def test_the_inferred_convention_is_said(function, said):
    assert list(RewardScorer(RewardConfig(name=function)).describe()) == [said]


async def test_parts_are_weighted_and_logged_and_one_that_does_not_apply_is_skipped():
    def right(response, label):
        return {"score": response == label, "accuracy": response == label, "note": 5}

    def tidy(completions):
        return [1.0, 1.0, None]

    rollouts = await grade({"parts": [{"name": tidy, "weight": 2}, {"name": right, "weight": 0.5}]}, "4", "5", "4")
    assert [(each.reward.score, each.reward.accuracy) for each in rollouts] == [(2.5, 1), (2, 0), (0.5, 1)]
    assert rollouts[1].reward.parts == {"accuracy": 0, "tidy": 1, "right": 0, "right/note": 5}


async def test_in_a_sum_a_bonus_is_not_a_right_answer_and_a_failed_part_is_not_zero():
    bonus, failed = await grade({"parts": [lambda: 1, lambda response: 0 / len(response)]}, "a", "")
    assert bonus.reward.parts == {"accuracy": None, "lambda": 1, "lambda_2": 0}
    assert "ZeroDivisionError" in failed.error
    (marked,) = await grade({"parts": [lambda: -0.5, {"name": lambda: 1, "is_accuracy": True}]}, "a")
    assert marked.reward.accuracy == 1
    parts = [lambda: 1, {"name": lambda completions: [None, 2.0], "is_accuracy": True}]
    assert [each.reward.accuracy for each in await grade({"parts": parts}, "a", "b")] == [0, 1]


async def test_a_rows_source_chooses_its_reward():
    config = {"by_source": {"mine": lambda: 1, "org/sums": {"parts": [lambda: 2]}}}
    assert scores(await grade(config, "a", source="mine", data_source="org/sums")) == [1]
    assert scores(await grade(config, "a", source="other", data_source="org/sums")) == [2]
    assert scores(await grade(config | {"name": lambda: 3}, "a", source="other")) == [3]
    with pytest.raises(InputError, match=r"rows:3 has the source 'min'.*Did you mean mine"):
        await grade(config, source="min")


async def test_only_the_exceptions_that_the_user_names_become_scores():
    config = {"name": lambda response: json.loads(response)["n"], "on_error": {"ValueError": -1}}
    broken, missing, nan = await grade(config, "{", "{}", '{"n": NaN}')
    assert (broken.reward.score, broken.reward.parts["raised"]) == (-1, "JSONDecodeError")
    assert (missing.reward, nan.reward) == (None, None)


async def test_a_misspelt_exception_is_shown_once_beside_the_one_that_was_raised(caplog):
    def reward(response):
        return json.loads(response)

    await grade(reward, "{")
    await grade({"name": reward, "on_error": {"json.JSONDecodeError": 0}}, "{", "NaN")
    assert not caplog.messages
    await grade({"name": reward, "on_error": {"JsonDecodeError": 0}}, "{", "{")
    assert caplog.messages == ["reward.on_error has no score for JSONDecodeError, only for JsonDecodeError."]


async def test_a_worker_past_its_memory_cap_is_killed_and_replaced(reward_file):
    source = """
        import time

        def score(response):
            held = b"x" * int(response)
            time.sleep(60 * (len(held) > 1))
            return 1
    """
    large, small = scores(await grade({"name": reward_file(source), "memory_gb": 0.15, "workers": 1}, "200000000", "1"))
    assert ("more than 0.15 GB" in large, small) == (True, 1)


def test_a_callable_that_waits_and_swallows_the_failure_of_its_signal_timeout_still_scores():
    def reward(response):
        import math_verify  # noqa: F401

        time.sleep(0.2)
        try:
            signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        except ValueError:
            return 0
        return 1

    assert scores(run_blocking(grade(reward, "a", "b", "c"))) == [1, 1, 1]
