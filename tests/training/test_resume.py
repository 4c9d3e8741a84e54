"""A run that is stopped and started again: what it repeats exactly, what may change, and what is refused."""

import json
import os
import shutil

import pytest

import rollwright
from rollwright.core.errors import RolloutError
from rollwright.runs.recorder import Recorder
from rollwright.weight_sync.shared import SharedWeights
from tests import tiny
from tests.conftest import small_run


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def outcome(folder):
    """All that must not depend on where a run was broken off."""
    files = {
        name: data for name, data in contents(folder).items() if name.startswith(("model/", "rollouts/train", "ledger"))
    }
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    timed = ("time/", "memory/", "tokens/per_second", "flops/utilisation", "flops/engine")
    return files, [{key: value for key, value in row.items() if not key.startswith(timed)} for row in rows]


@pytest.fixture(scope="module")
def six_steps(tmp_path_factory, model_folder):
    settings = small_run(tmp_path_factory.mktemp("unbroken"), model_folder)
    settings["rollout"] |= {"max_new_tokens": 3}
    return settings | {"steps": 6, "algorithm": {"kl_coef": 0.1}, "checkpoint": {"every": 2, "keep": 1}}


@pytest.fixture(scope="module")
def unbroken(six_steps):
    return outcome(rollwright.train(six_steps).out)


@pytest.fixture
def settings(six_steps, tmp_path):
    return six_steps | {"out": tmp_path / "run"}


@pytest.fixture(scope="module")
def finished_once(tmp_path_factory, model_folder):
    return rollwright.train(small_run(tmp_path_factory.mktemp("finished"), model_folder)).out


@pytest.fixture
def finished(finished_once, run_settings):
    """The folder of `run_settings`, with a copy of that run's two steps in it."""
    return shutil.copytree(finished_once, run_settings["out"])


def test_three_steps_and_three_more_equal_six(settings, unbroken):
    rollwright.train(settings, steps=3)
    result = rollwright.train(settings)
    assert outcome(result.out) == unbroken
    assert result.metrics[3]["loss/kl"] > 1e-4, "the reference is still the initial model"


@pytest.mark.parametrize("last_recorded", [1, 3, 4])
def test_a_run_broken_off_after_any_step_ends_the_same(settings, unbroken, monkeypatch, last_recorded):
    record = Recorder.step

    async def record_and_die(self, step, *rest):
        await record(self, step, *rest)
        if step == last_recorded:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recorder, "step", record_and_die)
        rollwright.train(settings)
    with (settings["out"] / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')
    assert outcome(rollwright.train(settings).out) == unbroken


def test_a_full_disk_at_any_write_leaves_a_run_that_resumes(settings, tmp_path, monkeypatch):
    settings |= {"steps": 2, "checkpoint": {"every": 1, "keep": 1}}
    settings["rollout"] = {"prompts_per_step": 2, "samples_per_prompt": 4, "max_new_tokens": 2}
    expected = outcome(rollwright.train(settings, out=tmp_path / "unbroken").out)
    rollwright.train(settings, steps=1, out=tmp_path / "start")
    writes, fail_at = 0, 0

    def fsync(descriptor):
        nonlocal writes
        writes += 1
        if writes == fail_at:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    while True:
        writes, fail_at = 0, fail_at + 1
        out = shutil.copytree(tmp_path / "start", tmp_path / f"fault-{fail_at}")
        try:
            rollwright.train(settings, out=out)
            break
        except rollwright.RunError as error:
            assert "No space left" in str(error)
        assert list(out.glob("checkpoints/step-*/state.json"))
        assert outcome(rollwright.train(settings, out=out).out) == expected
    assert fail_at > 10


def test_a_finished_run_is_left_as_it_is(run_settings):
    first = rollwright.train(run_settings, eval={"holdout": 0.2})
    before = contents(first.out)
    assert rollwright.train(run_settings, eval={"holdout": 0.2}) == first
    assert contents(first.out) == before


def test_memory_and_logging_settings_may_change_and_the_project_may_move(run_settings, finished, tmp_path):
    moved = shutil.move(run_settings["data"], tmp_path / "moved.jsonl")
    changes = {"learner": {"recompute": True}, "engine": {"max_running": 3}, "log": {"rollouts_every": 0}}
    result = rollwright.train(run_settings, steps=3, data=moved, **changes)
    assert [row["step"] for row in result.metrics] == [1, 2, 3]
    assert not (result.out / "rollouts" / "train_rollout_3.jsonl").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optim": {"lr": 0.5}}, r"optim\.lr: 0\.001 -> 0\.5\nPass --fresh to start afresh, or --accept-changes"),
        ({"data": ["other"]}, r'data\.path: "10 rows with the hash \w+" -> "1 rows'),
        ({"reward": "gsm8k"}, r'reward\.name: "<function letters>" -> "gsm8k"'),
        ({"steps": 1}, "at step 2, past the 1 asked for"),
    ],
)
def test_another_run_is_refused_and_nothing_is_overwritten(run_settings, finished, changes, message):
    before = contents(finished)
    with pytest.raises(rollwright.InputError, match=message):
        rollwright.train(run_settings, **changes)
    assert contents(run_settings["out"]) == before


def test_a_finished_run_without_its_checkpoints_is_not_trained_over(run_settings, finished):
    shutil.rmtree(finished / "checkpoints")
    before = contents(run_settings["out"])
    with pytest.raises(rollwright.InputError, match="a trained model and no checkpoint"):
        rollwright.train(run_settings, steps=1, accept_changes=True)
    assert contents(run_settings["out"]) == before


def test_another_lambda_is_another_run_and_the_same_one_is_not(run_settings, capsys):
    rollwright.train(run_settings, reward=lambda response: response.count("a"))
    rollwright.train(run_settings, reward=lambda response: response.count("a"))
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(rollwright.InputError, match="the reward's code"):
        rollwright.train(run_settings, reward=lambda response: response.count("b"))


def test_the_summary_compares_scores_on_the_same_data_only(run_settings, capsys):
    rollwright.train(run_settings, eval={"holdout": 0.2})
    rollwright.train(run_settings, steps=4, eval={"data": ["a"], "every": 1}, accept_changes=True)
    assert "(step 3 -> 4)" in capsys.readouterr().out


def test_a_template_that_tells_the_time_gives_a_resumed_run_the_same_prompts(run_settings, tmp_path, trained_segments):
    tokenizer = tiny.make_tokenizer("{{ strftime_now('%Y') }}")
    settings = run_settings | {"model": tiny.save_model(tmp_path / "dated", tokenizer=tokenizer)}
    record = rollwright.train(settings, steps=1).out / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"began": "1999-12-31T23:59:00"}))
    rollwright.train(settings)
    assert tokenizer.decode(trained_segments[-1].ids[:4]) == "1999"


def test_changes_can_be_accepted(run_settings, finished):
    result = rollwright.train(run_settings, steps=3, optim={"lr": 0.002}, accept_changes=True)
    assert [row["optim/lr"] for row in result.metrics] == [0.001, 0.001, 0.002]


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("run.json", '{"format_version": 2}', "has format 2"),
        ("run.json", "{", "damaged"),
        ("checkpoints/step-2/state.json", '{"format_version": 2}', "has format 2"),
        ("checkpoints/step-2/state.safetensors", "cut", "damaged"),
        ("checkpoints/step-2/buffer.safetensors", "cut", "damaged"),
    ],
)
def test_a_newer_or_damaged_folder_is_refused_untouched(run_settings, finished, file, text, message):
    (finished / file).write_text(text)
    before = contents(finished)
    with pytest.raises(rollwright.InputError, match=message):
        rollwright.train(run_settings, steps=3, accept_changes=True)
    assert contents(finished) == before


def test_a_step_is_recorded_though_the_engines_fail_before_its_end(run_settings, monkeypatch):
    publish = SharedWeights.publish

    async def failing(self, version):
        if version == 2:
            raise RolloutError("The engines are gone.")
        await publish(self, version)

    with monkeypatch.context() as patch:
        patch.setattr(SharedWeights, "publish", failing)
        with pytest.raises(rollwright.RunError):
            rollwright.train(run_settings, steps=3)
    result = rollwright.train(run_settings, steps=3)
    assert [row["step"] for row in result.metrics] == [1, 2, 3]
    assert len((result.out / "ledger.jsonl").read_text().splitlines()) == result.metrics[-1]["groups/trained"]
