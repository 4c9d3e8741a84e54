"""A step's rollouts are written on another thread while the learner works, and appear once the step is recorded."""

import threading

import pytest

import rollwright
from rollwright.learner.learner import LocalLearner
from rollwright.runs import recorder
from rollwright.runs.logs import Logs
from tests.conftest import rows_of


def test_the_rollouts_of_a_step_that_fails_are_written_meanwhile_and_never_appear(run_settings, monkeypatch):
    written, draft_rollouts, update = threading.Event(), Logs.draft_rollouts, LocalLearner.update
    folder, seen = run_settings["out"] / "rollouts", []

    def draft(logs, kind, step, groups):
        drafts = draft_rollouts(logs, kind, step, groups)
        if step == 2:
            written.set()
        return drafts

    async def fail_in_step_2(learner, batch):
        if batch.step == 1:
            return await update(learner, batch)
        assert written.wait(20), "it is written though the loop stands still"
        seen.extend(sorted(path.name for path in folder.iterdir()))
        raise rollwright.RunError("no luck")

    monkeypatch.setattr(Logs, "draft_rollouts", draft)
    monkeypatch.setattr(LocalLearner, "update", fail_in_step_2)
    with pytest.raises(rollwright.RunError, match="no luck"):
        rollwright.train(run_settings)
    assert seen == [".train_rollout_2.jsonl.rollwright-draft", "train_rollout_1.jsonl"]
    assert [path.name for path in folder.iterdir()] == ["train_rollout_1.jsonl"]
    assert [row["step"] for row in rows_of(folder.parent / "metrics.jsonl")] == [1]


def test_a_write_that_hangs_ends_the_run_with_no_checkpoint_of_its_step(run_settings, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(Logs, "draft_rollouts", lambda *_: released.wait(60) and {})
    monkeypatch.setattr(recorder, "_WRITE_SECONDS", 0.01)
    monkeypatch.setattr(recorder, "_CLOSE_SECONDS", 0.01)
    try:
        with pytest.raises(rollwright.RunError, match="Check its disk"):
            rollwright.train(run_settings, log={"trace": False})
    finally:
        released.set()
    assert not list(run_settings["out"].glob("checkpoints/*"))
