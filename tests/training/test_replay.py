"""Runs that only sample or only learn, and the profiler."""

import gzip
import json

import pytest

import rollwright
from rollwright import InputError, RunError
from rollwright.deployment import local
from rollwright.engines.builtin.engine import BuiltinEngine
from rollwright.runs.tracefile import read_step
from tests import tiny
from tests.agents import rig
from tests.conftest import rows_of


def weights(result):
    return (result.model_path / "model.safetensors").read_bytes()


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail(f"{name} was called"))


@pytest.mark.parametrize("kind", ["stale and filtered", "experts, images and LoRA", "agent"])
def test_a_replay_gives_the_runs_weights_exactly_and_starts_no_engine(
    run_settings, folder_of, tmp_path, monkeypatch, kind
):
    settings = run_settings | {"steps": 3, "batches": {"save": True}, "algorithm": {"kl_coef": 0.1}}
    if kind == "stale and filtered":
        settings["rollout"] |= {
            "oversample": 1.0,
            "synchronous_steps": 0,
            "partial": True,
            "filter": "dapo",
            "max_new_tokens": 20,
        }
        settings["optim"] |= {"updates_per_step": 2, "schedule": "linear"}
    elif kind == "agent":

        async def forking(prompt, policy):
            return {"score": sum([(await policy.chat(prompt.messages, max_tokens=3)).tokens for _ in range(2)])}

        settings |= {"model": rig.save_caller(tmp_path / "caller"), "agent": forking}
    else:
        rows = [{"prompt": "a", "image": tiny.picture(seed)} for seed in range(4)]
        settings |= {
            "model": folder_of("qwen3_5_moe"),
            "data": rows,
            "lora": {"rank": 2, "export": "merged"},
            "steps": 2,
        }
    first = rollwright.train(settings)
    assert all(row["optim/grad_norm"] > 0 for row in first.metrics)

    forbid(monkeypatch, BuiltinEngine, "__init__")
    forbid(monkeypatch, local, "EnginePool")
    changes = {"out": tmp_path / "replay", "batches": {"replay": first.out}, "engine": {"kind": "sglang"}}
    again = rollwright.train(settings, **changes)
    assert weights(again) == weights(first)
    assert rows_of(again.out / "ledger.jsonl") == rows_of(first.out / "ledger.jsonl")
    assert [row["reward/mean"] for row in again.metrics] == [row["reward/mean"] for row in first.metrics]


def test_a_run_that_only_samples_builds_no_learner_resumes_and_can_be_learned_from(
    run_settings, tmp_path, monkeypatch, capsys
):
    with monkeypatch.context() as patch:
        forbid(patch, local, "build_learner")
        for steps in (2, 4):
            sampled = rollwright.train(run_settings, steps=steps, batches={"sample_only": True}, eval={"holdout": 0.2})
    assert (len(list((sampled.out / "batches").iterdir())), sampled.model_path.exists()) == (4, False)
    assert "loss/policy" not in sampled.metrics[-1]

    replay = {"batches": {"replay": sampled.out}, "optim": {"lr": 0.01}}
    whole = rollwright.train(run_settings, steps=4, out=tmp_path / "whole", **replay)
    assert [row["optim/updates"] for row in whole.metrics] == [1] * 4
    assert whole.metrics[0]["mismatch/max_abs"] < 5e-4 < whole.metrics[-1]["offpolicy/max_abs"]
    assert [(row["staleness/max"], "mismatch/kl" in row) for row in whole.metrics[1:]] == [
        (n, False) for n in (1, 2, 3)
    ]
    assert "the mismatch guard is off" in capsys.readouterr().out
    for steps in (2, 4):
        resumed = rollwright.train(run_settings, steps=steps, out=tmp_path / "resumed", **replay)
    assert weights(resumed) == weights(whole)


def test_batches_that_cannot_be_replayed_are_refused(run_settings, tmp_path):
    source = rollwright.train(run_settings, batches={"save": True}).out
    replay = run_settings | {"out": tmp_path / "replay", "batches": {"replay": source}}
    for changes, message in (
        ({"steps": 3}, "no saved batch for step 3. Set steps to 2"),
        ({"rollout": {"temperature": 0.5}}, "sampled at rollout.temperature = 1.0"),
        ({"out": source}, "this run's own folder"),
        ({"batches": {"replay": tmp_path}}, "is not a run folder"),
        ({"model": rig.save_caller(tmp_path / "other")}, "tokens of another model"),
    ):
        with pytest.raises(InputError, match=message):
            rollwright.train(replay, **changes)
    (source / "batches" / "step-2.safetensors").write_bytes(b"cut")
    with pytest.raises(RunError, match=r"step-2\.safetensors is damaged"):
        rollwright.train(replay)
    assert (tmp_path / "replay" / "checkpoints" / "step-1").is_dir()


def test_chosen_steps_are_profiled_and_each_has_its_flops_and_memory(run_settings):
    result = rollwright.train(run_settings, steps=3, log={"profile_steps": [2]}, learner={"peak_tflops": 1e-3})
    (profile,) = (result.out / "profiles").iterdir()
    names = {event.get("name") for event in json.loads(gzip.decompress(profile.read_bytes()))["traceEvents"]}
    assert (profile.name, "aten::embedding" in names, any("Backward" in name for name in names)) == (
        "step-2.json.gz",
        True,
        True,
    )
    for row in result.metrics:
        layers = 2 * 2 * 32 * (32 + 16 + 16 + 32 + 3 * 48)  # for a token, without attention and the head
        assert 3 * layers < row["flops/learner"] / row["tokens/computed"] < 4 * layers < row["flops/engine"]
        assert row["flops/utilisation"] >= row["flops/learner"] / row["time/learn"] / 1e9
        assert 1e8 < row["memory/process/driver"] <= 1.01 * row["memory/peak_bytes"]


def test_no_folder_goes_on_as_another_kind_of_run_or_from_another_runs_batches(run_settings, tmp_path):
    sources = [
        rollwright.train(run_settings, out=tmp_path / f"{seed}/run", seed=seed, batches={"save": True}).out
        for seed in (0, 1)
    ]
    replay = rollwright.train(run_settings, batches={"replay": sources[0]}).out
    for out, batches in (
        (sources[0], {"sample_only": True}),
        (replay, {"replay": sources[1]}),
        (replay, {"save": False}),
    ):
        with pytest.raises(InputError, match="cannot go on as this one"):
            rollwright.train(run_settings, out=out, batches=batches, accept_changes=True)
    assert rollwright.train(run_settings, batches={"replay": sources[0].rename(tmp_path / "moved")}).out == replay


def test_a_run_whose_settings_changed_on_the_way_is_replayed_without_the_guard(run_settings, tmp_path):
    rollwright.train(run_settings, optim={"lr": 0.03}, batches={"save": True})
    source = rollwright.train(run_settings, steps=5, batches={"save": True}, accept_changes=True).out
    replay = rollwright.train(run_settings, steps=5, out=tmp_path / "replay", batches={"replay": source})
    assert [row["optim/updates"] for row in replay.metrics] == [1] * 5


def test_filtered_groups_count_as_having_no_signal_and_held_out_sets_have_rows_of_their_own(run_settings):
    sets = [{"path": ["a"], "name": name} for name in ("first", "second")]
    run_settings["rollout"] |= {"filter": "dapo"}
    result = rollwright.train(
        run_settings, steps=1, eval={"sets": sets}, reward=lambda rollout: rollout.id in ("0.0", "2.0", "4.0", "6.0")
    )
    assert result.metrics[0]["reward/no_signal"] == 3 / 7
    assert {row["fate"] for row in rows_of(result.out / "rollouts/dropped_rollout_1.jsonl")} == {"filtered"}
    tracks = {each.track for each in read_step(result.out, 0)}
    assert {"evaluation 0.0 of first", "evaluation 0.0 of second"} <= tracks
