"""The best evaluation's model, runs that end early, and what the end of a run says."""

import json
import math
import shutil
from statistics import fmean, stdev

import pytest

import rollwright
from rollwright import InputError
from rollwright.runs.best import is_better
from tests.conftest import rows_of

HELD_OUT = [{"prompt": f"x{n}", "number": n} for n in range(10)]


def by_step(*right):
    """Make settings under which so many of the held-out prompts are right at each step, the lowest numbers first."""
    step = [0]

    def reward(response, rollout, number=None):
        return len(set(response)) / 7 if number is None else float(number < right[step[0]])

    def count(metrics):
        step[0] = metrics["step"]

    return {"reward": reward, "callbacks": {"on_step": [count]}, "eval": {"data": HELD_OUT, "every": 1}}


def weights_in(folder):
    return next(folder.glob("*model.safetensors")).read_bytes()


@pytest.mark.parametrize("lora", [{}, {"lora": {"rank": 2}}])
def test_best_holds_the_model_of_the_best_evaluation(run_settings, tmp_path, capsys, lora):
    result = rollwright.train(**run_settings | by_step(2, 7, 7, 4) | {"steps": 3} | lora)
    printed = capsys.readouterr().out
    assert f"The best score, accuracy 70.0%, was at step 1. That model is in {result.best_path}" in printed
    assert f"To try it: rollwright chat {result.out}" in printed
    short = rollwright.train(**run_settings | by_step(2, 7) | {"steps": 1, "out": tmp_path / "short"} | lora)
    assert weights_in(result.best_path) == weights_in(short.out / ("adapter" if lora else "model"))


def test_the_change_has_the_standard_error_of_the_paired_differences_also_after_a_resume(run_settings, capsys):
    settings = run_settings | by_step(2, 3, 7)
    rollwright.train(**settings | {"steps": 1})
    assert "accuracy changed by +10.0 ±10.0 points, which may be chance" in capsys.readouterr().out
    last = rollwright.train(**settings).evaluations[-1]
    changes = [(n < 7) - (n < 2) for n in range(10)]
    assert last["accuracy_change"] == pytest.approx(fmean(changes))
    assert last["accuracy_change_stderr"] == pytest.approx(stdev(changes) / math.sqrt(10))
    assert "accuracy changed by +50.0 ±16.7 points, more than twice its standard error" in capsys.readouterr().out


def test_a_run_that_has_stalled_ends_with_its_model_and_stays_ended(run_settings, capsys):
    settings = run_settings | by_step(2, 5, 4, 5, 9, 9) | {"steps": 5, "eval.patience": 2}
    for _ in range(2):
        result = rollwright.train(**settings)
        assert [row["step"] for row in result.metrics] == [1, 2, 3]
        assert "eval.patience" in result.stop_reason
        assert "The run ended after step 3 of 5, because the last 2 evaluations" in capsys.readouterr().out
        assert json.loads((result.model_path / "rollwright.json").read_text())["step"] == 3
    assert rollwright.train(**settings | {"eval.patience": 3}).stop_reason is None


@pytest.mark.parametrize("rollout", [{}, {"sync_interval": 3, "oversample": 1.0, "synchronous_steps": 0}])
def test_a_callback_ends_the_run_and_its_last_weights_are_evaluated(run_settings, rollout):
    def enough(step):
        if step == 2:
            raise rollwright.StopTraining("good enough")

    run_settings["rollout"] |= rollout
    result = rollwright.train(**run_settings | {"steps": 5}, eval={"data": HELD_OUT}, callbacks={"on_step": [enough]})
    assert result.stop_reason == "a callback asked for it: good enough"
    assert [row["step"] for row in result.evaluations] == [0, 2]
    assert {each for row in rows_of(result.out / "rollouts/eval_rollout_2.jsonl") for each in row["versions"]} == {2}
    assert (result.out / "checkpoints/step-2").is_dir()
    assert (result.model_path / "model.safetensors").is_file()


def test_the_best_model_outlasts_a_resume_from_before_it(run_settings):
    result = rollwright.train(**run_settings | by_step(2, 3, 8), checkpoint={"every": 1})
    best = weights_in(result.best_path)
    shutil.rmtree(result.out / "checkpoints/step-2")
    settings = run_settings | by_step(2, 3, 8) | {"steps": 1}
    assert weights_in(rollwright.train(**settings).best_path) == best


def test_a_folder_of_the_users_called_best_is_left_alone(run_settings, caplog):
    out = rollwright.train(**run_settings | {"steps": 1}, eval={"data": HELD_OUT, "keep_best": False}).out
    assert not (out / "best").exists()
    shutil.copytree(out / "model", out / "best", ignore=shutil.ignore_patterns(".*"))
    own = weights_in(out / "best")
    rollwright.train(**run_settings, eval={"data": HELD_OUT})
    assert weights_in(out / "best") == own
    assert "holds files of yours" in caplog.text


def test_a_limit_scores_the_same_rows_in_every_run_and_trains_on_no_held_out_one(run_settings, tmp_path):
    data = [*HELD_OUT, *({"prompt": f"y{n}"} for n in range(4))]
    result = rollwright.train(**run_settings | {"data": data}, eval={"data": HELD_OUT, "limit": 3})
    scored = [row["prompt"] for row in rows_of(result.out / "rollouts/eval_rollout_2.jsonl")]
    assert len(scored) == 3
    assert scored != ["x0", "x1", "x2"]
    assert all(row["prompt"].startswith("y") for row in rows_of(result.out / "rollouts/train_rollout_1.jsonl"))
    rollwright.evaluate(**run_settings | {"data": HELD_OUT}, eval={"limit": 3}, seed=5, save=tmp_path / "saved.jsonl")
    assert [row["prompt"] for row in rows_of(tmp_path / "saved.jsonl")] == scored


def test_patience_needs_evaluations(run_settings):
    with pytest.raises(InputError, match=r"eval\.patience needs held-out data"):
        rollwright.train(**run_settings, eval={"patience": 2})


def test_a_higher_mean_reward_does_not_win_by_leaving_failures_out():
    def row(mean, failures):
        return [{"reward/mean": mean, "reward/failures": failures, "response/count": 100}]

    assert is_better(row(0.6, 1), row(0.5, 0))
    assert not is_better(row(0.9, 60), row(0.5, 0))


def test_a_step_is_not_charged_with_the_evaluation_before_it(run_settings, tmp_path):
    often, seldom = (
        rollwright.train(
            **run_settings | by_step(2, 2, 2) | {"steps": 2, "out": tmp_path / str(every), "eval.every": every}
        )
        for every in (1, 0)
    )
    assert [len(each.evaluations) for each in (often, seldom)] == [3, 2]
    assert often.metrics[1]["flops/engine"] == seldom.metrics[1]["flops/engine"] > 0
