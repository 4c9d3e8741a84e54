"""The update that `check` takes."""

import numpy as np
import pytest

from rollwright.commands import main
from rollwright.core.errors import OutOfMemory
from rollwright.learner.learner import LocalLearner
from rollwright.learner.objective import Objective
from tests import tiny


@pytest.fixture
def check(folder_of, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text(f"prompt,label\n1+1=?,2\n{'1+' * 20}1=?,21\n")

    def run(*flags, family="llama", data="rows.csv"):
        common = "--data", data, "--reward", "exact", "--model.device", "cpu", "--rollout.max-new-tokens", "30"
        assert main(["check", "--model", str(folder_of(family)), *common, *map(str, flags)]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def updates(monkeypatch):
    """Each batch, with whether the optimizer had its state before it, and what came of it."""

    async def recording(learner, batch):
        had_moments = learner.optimizer.has_moments
        seen.append((batch, had_moments, await update(learner, batch)))
        return seen[-1][-1]

    seen, update = [], LocalLearner.update
    monkeypatch.setattr(LocalLearner, "update", recording)
    return seen


def segments_of(batch):
    return [rollout.segments[0] for group in batch.groups for rollout in group.rollouts]


def test_it_has_every_rollout_at_its_limit_after_the_longest_prompt(check, updates):
    said = check("--rollout.prompts-per-step", 4, "--optim.updates-per-step", 2, "--learner.micro-batch-tokens", 200)
    batch, had_moments, result = updates[-1]
    prompt = len(segments_of(batch)[0].ids) - 30
    assert prompt > 44
    assert [(len(each.ids), each.trained_tokens) for each in segments_of(batch)] == [(prompt + 30, 30)] * 16
    assert len({each.ids[:prompt].tobytes() for each in segments_of(batch)}) == 2
    assert had_moments and result.metrics["optim/grad_norm"] > 0
    assert f"16 of its 16 rollouts, each of 30 tokens after a prompt of {prompt}" in said


def test_with_little_time_it_still_fills_two_micro_batches(check, updates):
    check("--seconds", 0.001, "--learner.micro-batch-tokens", 200)
    assert 400 <= sum(len(each.ids) for each in segments_of(updates[-1][0])) < 1000


def test_it_has_images_and_routes_where_the_run_would(check, updates, tmp_path):
    (tmp_path / "a.png").write_bytes(tiny.picture(0, 32, 32))
    (tmp_path / "seeing.jsonl").write_text('{"prompt": "<image>a", "image": "a.png", "label": "1"}\n')
    said = check("--rollout.prompts-per-step", 1, family="qwen3_5_moe", data="seeing.jsonl")
    assert "The longest update" in said
    for segment in segments_of(updates[-1][0]):
        assert segment.pixels is not None
        assert (np.diff(segment.routes.astype(int)) > 0).all()


def test_an_update_that_cannot_fit_is_advice_beside_the_samples(check, monkeypatch):
    def fail(*_):
        raise OutOfMemory("cpu ran out of memory.")

    monkeypatch.setattr(Objective, "loss", fail)
    said = check()
    assert "scores: " in said and "The run would stop. cpu ran out of memory." in said


def test_a_cluster_that_is_not_here_is_not_started(check, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    said = check("--cluster.learners", 8, "--model.device", "auto")
    assert "needs 8 GPUs, and this machine has 0. The samples are the built-in engine's" in said
