"""A run deletes only what it wrote, saves before it fails, and notices an edit to the user's code."""

import json
import textwrap

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import rollwright
from rollwright import InputError, RunError
from rollwright.engines.builtin.runner import PackedRunner
from rollwright.learner.objective import Objective
from rollwright.learner.optimizer import Optimizer
from tests.conftest import letters, rows_of, small_run


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")
    return lambda: [
        name for name in names if not (folder / name).is_file() or (folder / name).read_text() != f"my {name}"
    ]


def checkpoints(out):
    return sorted(path.name for path in out.glob("checkpoints/step-*"))


def test_hidden_files_in_out_are_left_alone(run_settings):
    names = (
        ".env.old",
        ".notes.draft",
        ".git.old/HEAD",
        ".model.old/a",
        ".model.draft/a",
        ".weights/a",
        ".run.json.draft",
    )
    lost = put(run_settings["out"], *names)
    rollwright.train(**run_settings | {"steps": 1})
    assert lost() == []


@pytest.mark.parametrize("name", [".lock", ".holder"])
def test_a_users_file_with_the_name_of_the_lock_is_not_taken_for_it(run_settings, name):
    lost = put(run_settings["out"], name)
    with pytest.raises(InputError, match=f"not a run's, such as {name}"):
        rollwright.train(**run_settings)
    assert lost() == []


def test_files_put_into_a_run_outlast_a_rerun_and_more_steps(run_settings):
    settings, out = run_settings | {"steps": 1, "checkpoint": {"keep": 1}}, run_settings["out"]
    rollwright.train(**settings)
    before = load_file(out / "model/model.safetensors")
    mine = ("model/README.md", "model/gguf/q4.gguf", "model/model-q4.safetensors", "model/tokenizer_config.json")
    lost = put(out, *mine, "checkpoints/step-1/notes.txt", "rollouts/.mine.draft")
    rollwright.train(**settings)
    assert lost() == []
    put(out, "model/model.safetensors")
    rollwright.train(**settings | {"steps": 2})
    assert lost() == []
    assert (out / "model/model.safetensors.yours-1").read_text() == "my model/model.safetensors"
    assert not torch.equal(load_file(out / "model/model.safetensors")["model.norm.weight"], before["model.norm.weight"])


def failing_after(monkeypatch, steps, kind, name, error):
    """The method raises once so many optimizer steps have been taken."""
    taken, step, method = [], Optimizer.step, getattr(kind, name)
    monkeypatch.setattr(Optimizer, "step", lambda *args: (taken.append(1), step(*args))[1])

    def failing(*args):
        if len(taken) >= steps:
            raise error
        return method(*args)

    monkeypatch.setattr(kind, name, failing)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, model_folder):
    """The settings of a run of four steps, and its result when nothing fails."""
    settings = small_run(tmp_path_factory.mktemp("unbroken"), model_folder) | {"steps": 4}
    settings["rollout"] |= {"max_new_tokens": 3}
    return settings, rollwright.train(settings)


@pytest.mark.parametrize(
    ("kind", "name", "error"),
    [
        (PackedRunner, "prefill", torch.OutOfMemoryError()),
        (Objective, "loss", torch.OutOfMemoryError()),
        (Objective, "loss", ZeroDivisionError()),
    ],
)
def test_a_failure_saves_the_last_weights_and_the_resume_is_exact(unbroken, tmp_path, monkeypatch, kind, name, error):
    settings, whole = unbroken
    settings = settings | {"out": tmp_path / "run"}
    with monkeypatch.context() as patch:
        failing_after(patch, 3, kind, name, error)
        with pytest.raises((RunError, ZeroDivisionError)) as raised:
            rollwright.train(**settings)
    assert checkpoints(settings["out"]) == ["step-3"]
    assert raised.type is ZeroDivisionError or "from the checkpoint of step 3" in str(raised.value)
    resumed = rollwright.train(**settings)
    assert rows_of(resumed.out / "ledger.jsonl") == rows_of(whole.out / "ledger.jsonl")
    assert (resumed.model_path / "model.safetensors").read_bytes() == (
        whole.model_path / "model.safetensors"
    ).read_bytes()


def test_a_batch_that_was_taken_and_not_learned_goes_back_into_the_buffer(run_settings, monkeypatch):
    settings = run_settings | {
        "steps": 3,
        "rollout": run_settings["rollout"] | {"oversample": 1.0, "synchronous_steps": 0, "partial": True},
    }
    with monkeypatch.context() as patch:
        failing_after(patch, 2, Objective, "loss", torch.OutOfMemoryError())
        with pytest.raises(RunError, match="checkpoint of step 2"):
            rollwright.train(**settings)
    result = rollwright.train(**settings)
    trained = [row["group_id"] for row in rows_of(result.out / "ledger.jsonl") if row["fate"] == "trained"]
    assert len(set(trained)) == len(trained) == result.metrics[-1]["groups/trained"] == 12


@pytest.mark.parametrize(("weights_are_sound", "saved"), [(True, ["step-2", "step-3"]), (False, ["step-2"])])
def test_after_nan_only_sound_weights_are_saved(run_settings, monkeypatch, weights_are_sound, saved):
    steps, step = [], Optimizer.step

    def breaking(self, rate):
        norm = step(self, rate)
        steps.append(norm)
        if len(steps) == 3 and weights_are_sound:
            monkeypatch.setattr(PackedRunner, "decode", lambda _, batch: np.full((len(batch), 2), -1, np.int32))  # NaN
        elif len(steps) == 3:
            next(iter(self.masters.values())).data.fill_(float("nan"))
        return norm

    monkeypatch.setattr(Optimizer, "step", breaking)
    with pytest.raises(RunError, match="NaN"):
        rollwright.train(**run_settings | {"steps": 5, "checkpoint": {"every": 2, "keep": 1}})
    assert checkpoints(run_settings["out"]) == saved


SOURCE = """
    LETTERS = "aeiou"

    def share(count):
        return count / 4

    def score(response, bonus=0):
        return bonus + share(sum(letter in LETTERS for letter in response))
"""


def defined(source):
    exec(textwrap.dedent(source), cell := {"__name__": "__main__"})
    return cell["score"]


def test_an_edit_to_what_the_reward_uses_is_a_change(run_settings):
    rollwright.train(**run_settings | {"steps": 1, "reward": defined(SOURCE)})
    for old, new, named in (("aeiou", "xyz", "LETTERS"), ("/ 4", "/ 5", "share"), ("=0", "=1", "definition")):
        with pytest.raises(InputError, match=f"(?s)the reward's {named}: .*--fresh"):
            rollwright.train(**run_settings | {"steps": 1, "reward": defined(SOURCE.replace(old, new))})


def test_what_a_reward_does_to_its_own_state_is_no_change(run_settings):
    seen = []

    def reward(response):
        seen.append(response)
        return letters(response)

    rollwright.train(**run_settings | {"steps": 1, "reward": reward})
    assert len(rollwright.train(**run_settings | {"reward": reward}).metrics) == 2


def test_an_edit_to_one_weight_of_a_local_model_is_a_change(run_settings, tmp_path):
    import shutil

    model = shutil.copytree(run_settings["model"]["name"], tmp_path / "base")
    (model / "extra.bin").write_bytes(bytes(1 << 20))
    settings = run_settings | {"steps": 1, "model": {"name": model}}
    rollwright.train(**settings)
    (model / "extra.bin").write_bytes(bytes(5000) + b"\1" + bytes((1 << 20) - 5001))
    with pytest.raises(InputError, match="the model's weights"):
        rollwright.train(**settings)


def test_a_fresh_start_keeps_the_earlier_run_whole(run_settings):
    first, out = rollwright.train(**run_settings), run_settings["out"]
    lost = put(out, "notes.txt")
    second = rollwright.train(**run_settings | {"steps": 1, "reward": lambda: 0.25}, fresh=True)
    assert ([row["reward/mean"] for row in second.metrics], lost()) == ([0.25], [])
    assert rollwright.train(**run_settings | {"out": out / "earlier/1"}).metrics == first.metrics
    with pytest.raises(InputError, match="--fresh would move"):
        rollwright.train(**run_settings | {"model": str(out / "model")}, fresh=True)


def test_an_export_with_no_manifest_is_renewed_and_only_a_file_that_differs_is_kept_aside(run_settings):
    model = rollwright.train(**run_settings | {"steps": 1}).model_path
    for name in (".rollwright-files.json", "rollwright.json"):  # as release 0.1.0 wrote it
        (model / name).unlink()
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(edited := json.dumps(config | {"max_position_embeddings": 7}))
    (model / "adapter_config.json").write_text("{}")  # it would make the new model load as an adapter
    rollwright.train(**run_settings)
    kept = {path.name: path.read_text() for path in model.glob("*.yours-*")}
    assert kept == {"config.json.yours-1": edited, "adapter_config.json.yours-1": "{}"}
