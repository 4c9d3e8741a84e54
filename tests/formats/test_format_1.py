"""What a user stored in format 1 opens whole. The stored files are read here without the product's readers."""

import json
import re
import shutil
import sys
from pathlib import Path
from urllib.parse import urlencode

import aiohttp
import numpy as np
import pytest
from pydantic import create_model
from safetensors.numpy import load_file

import rollwright
from rollwright.commands import main
from rollwright.config import Config, reading, schema
from rollwright.runs.files import FORMAT_VERSION
from rollwright.viewer.access import Access
from rollwright.viewer.run import open_runs
from rollwright.viewer.server import serving
from tests.conftest import rows_of

STORED = Path(__file__).parent / "1"
RUN = STORED / "run"
TRAINED = {"config.toml": "run", "lora.toml": "lora-run", "text.toml": "text-run", "text-lora.toml": "text-lora-run"}
every_trained_run = pytest.mark.parametrize(("config", "run"), TRAINED.items())
ENDS, HELD = ("trained", "filtered", "failed", "expired"), ("completed", "aborted", "running")


@pytest.fixture
def project(tmp_path, monkeypatch):
    record = json.loads((RUN / "run.json").read_text())
    if not record["packages"]["python"].startswith("{}.{}.".format(*sys.version_info)):
        # Another Python has other bytecode, which is documented to count as an edit.
        agent = json.loads((STORED / "agent-run/run.json").read_text())["identity"]["the agent's code"]
        reward = record["identity"]["the reward's code"]
        monkeypatch.setattr("rollwright.rewards.grader.code_fingerprint", lambda _: reward)
        monkeypatch.setattr("rollwright.agents.programs.code_fingerprint", lambda _: agent)
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))
    return Path.cwd()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if "__pycache__" not in path.parts}


def unpacked(path):
    arrays = load_file(path)
    return json.loads(arrays["index"].tobytes()), arrays


def weights(model):
    return load_file(model / "model.safetensors")


def events(run):
    return json.loads((run / "trace.json").read_text())[1:]


@pytest.mark.parametrize("config", ["config.toml", "lora.toml"])
def test_a_resume_keeps_what_was_recorded_and_trains_what_was_held_over(project, trained_segments, config):
    result, run = rollwright.train(config, steps=6, eval={"every": 0}), STORED / TRAINED[config]

    for path in run.rglob("*.jsonl"):
        old, new = rows_of(path), rows_of(result.out / path.relative_to(run))
        assert [{name: row[name] for name in was} for was, row in zip(old, new, strict=False)] == old, path.name
    assert events(result.out)[: len(events(run))] == events(run)
    assert [row["step"] for row in result.metrics] == [1, 2, 3, 4, 5, 6]
    assert [row["step"] for row in result.evaluations] == [0, 2, 6]

    ledger = rows_of(result.out / "ledger.jsonl")
    assert len({row["group_id"] for row in ledger}) == len(ledger)
    for row in result.metrics:
        fates = [each["fate"] for each in ledger if each["step"] <= row["step"]]
        assert [row[f"groups/{end}"] for end in ENDS] == list(map(fates.count, ENDS))
        assert row["groups/drawn"] == len(fates) + sum(row[f"groups/{stage}"] for stage in HELD)
        assert row["mismatch/max_abs"] < 5e-4

    index, arrays = unpacked(run / "checkpoints/step-2/buffer.safetensors")
    ends = {row["group_id"]: (row["prompt_id"], row["fate"]) for row in ledger}
    labels = {f"pictures:{at}": row["label"] for at, row in enumerate(rows_of(STORED / "train.jsonl"), 1)}
    went_on = set()
    for draft in index["drafts"]:
        fate = {"flat": "filtered", "unscored": "failed"}.get(labels[draft["prompt"]], "trained")
        assert ends[draft["id"]] == (draft["prompt"], fate)
        for rollout in filter(None, draft["rollouts"] if fate == "trained" else ()):
            (segment,) = rollout["segments"]
            stored = {name: arrays[each] for name, each in segment["arrays"].items()}
            if not stored["mask"].any():
                continue
            stored["routes"] = np.concatenate([arrays[each] for each in segment["routes"]])
            assert any(
                all(np.array_equal(getattr(each, name)[: len(array)], array) for name, array in stored.items())
                and each.pixels.files == ((STORED / "picture.png").read_bytes(),)
                for each in trained_segments
            )
            went_on.add(rollout["finish_reason"])
    assert {"abort"} < went_on


@every_trained_run
def test_the_first_update_goes_on_from_the_stored_weights_and_moments(project, config, run):
    assert rollwright.train(config, steps=3).metrics[-1]["mismatch/max_abs"] < 5e-4
    old = load_file(STORED / run / "checkpoints/step-2/state.safetensors")
    new = load_file(project / run / "checkpoints/step-3/state.safetensors")
    names = [key.removeprefix("weight/") for key in old if key.startswith("weight/")]
    assert names
    for name in names:
        mean, square = (new[f"{kind}/{name}"].astype(float) for kind in ("exp_avg", "exp_avg_sq"))
        assert (old[f"step/{name}"], new[f"step/{name}"]) == (2, 3)
        gradient = (mean - 0.9 * old[f"exp_avg/{name}"]) / 0.1  # Adam's three equations, with this one unknown
        expected = 0.999 * old[f"exp_avg_sq/{name}"] + 0.001 * gradient**2
        np.testing.assert_allclose(square, expected, rtol=1e-3, atol=1e-20, err_msg=name)
        move = 0.01 * mean / (1 - 0.9**3) / (np.sqrt(square / (1 - 0.999**3)) + 1e-8)
        np.testing.assert_allclose(new[f"weight/{name}"], old[f"weight/{name}"] - move, atol=1e-5, err_msg=name)


@every_trained_run
def test_the_checkpoint_gives_the_exported_model_again(project, config, run):
    shutil.rmtree(project / run / "model")
    assert main(["train", config]) == 0
    old, new = weights(STORED / run / "model"), weights(project / run / "model")
    assert old.keys() == new.keys()
    for name in old:  # merging an adapter is a sum, whose last bit depends on its order
        np.testing.assert_allclose(new[name], old[name], rtol=0, atol=1e-7 if "lora" in run else 0, err_msg=name)


def assert_retraces_the_run(replay, run=RUN):
    assert rows_of(replay.out / "ledger.jsonl") == rows_of(run / "ledger.jsonl")
    for old, new in zip(rows_of(run / "metrics.jsonl"), replay.metrics, strict=True):
        for name in ("reward/mean", "tokens/trained", "staleness/mean", "policy/logprob", "optim/grad_norm"):
            assert new[name] == pytest.approx(old[name], rel=1e-2), name


@every_trained_run
def test_the_saved_batches_replay(project, capsys, config, run):
    assert_retraces_the_run(rollwright.train(config, out="replay", batches={"replay": run}), STORED / run)
    assert "guard is off" not in capsys.readouterr().out


def test_an_agents_batch_replays_and_its_run_resumes(project):
    replay = rollwright.train("agent.toml", out="replay", batches={"replay": "agent-run"})
    old, new = (rows_of(run / "rollouts/train_rollout_1.jsonl") for run in (STORED / "agent-run", replay.out))
    assert [{name: row[name] for name in was} for was, row in zip(old, new, strict=True)] == old
    assert (replay.metrics[0]["agent/turns"], replay.metrics[0]["optim/updates"]) == (2, 1)
    assert replay.metrics[0]["mismatch/max_abs"] < 5e-4
    assert [row["groups/drawn"] for row in rollwright.train("agent.toml", steps=2).metrics] == [1, 2]


async def test_the_viewer_answers_with_what_is_stored(project):
    before, runs = contents(project), open_runs([project / "run", project / "agent-run"])
    async with (
        serving(runs, "127.0.0.1", 0, Access.when_listening_on("127.0.0.1")) as address,
        aiohttp.ClientSession(raise_for_status=True) as session,
    ):

        async def ask(question, run=0, **query):
            url = address.replace("?", f"api/{question}?{urlencode({'run': run, **query})}&")
            async with session.get(url) as response:
                return await (response.read() if question == "image" else response.json())

        metrics, ledger = rows_of(RUN / "metrics.jsonl"), rows_of(RUN / "ledger.jsonl")
        assert [(each["step"], each["mode"]) for each in await ask("runs")] == [(2, None), (1, "sample-only")]
        curves = await ask("curves")
        assert curves["train"]["series"]["reward/mean"] == [row["reward/mean"] for row in metrics]
        assert list(curves["held_out"]) == ["test.jsonl"]
        for number, run in enumerate((RUN, STORED / "agent-run")):
            for path in run.glob("rollouts/*.jsonl"):
                kind, _, step = path.stem.split("_")
                assert int(step) in (await ask("steps", number))[kind]
                shown = [
                    row
                    for group in await ask("groups", number, kind=kind, step=step)
                    for row in await ask("group", number, kind=kind, step=step, key=group["key"], tokens=1)
                ]
                for row, stored in zip(shown, rows_of(path), strict=True):
                    assert all(row.get(name) == stored.get(name) for name in ("response", "reward", "conversations"))
                    assert (row["has_tokenizer"], len(row["pieces"])) == (True, len(stored["response_ids"]))
        first = rows_of(RUN / "rollouts/train_rollout_1.jsonl")[0]
        assert await ask("image", name=first["images"][0]) == (STORED / "picture.png").read_bytes()
        assert (await ask("follow", prompt=first["prompt_id"]))["visits"][0]["step"] == 1
        assert await ask("place", group=first["group_id"], step=0) == {"kind": "train", "step": 1}
        assert [row for step in reversed(await ask("fates", step=2)) for row in step["groups"]] == [
            row | {"reason": row["reason"] or ""} for row in ledger
        ]
        assert sum(each["groups"] for each in await ask("reasons")) == len(ledger) - metrics[-1]["groups/trained"]
        timeline = await ask("timeline", step=2)
        spans = [span[0] for row in timeline["phases"] + timeline["rollouts"] for span in row["spans"]]
        assert sorted(spans) == sorted(each["name"] for each in events(RUN) if (each["step"], each["ph"]) == (2, "X"))
    assert contents(project) == before


@pytest.mark.parametrize("run", TRAINED.values())
def test_the_export_has_every_stored_group(project, capsys, run):
    assert main(["view", run, "--export", "page.html"]) == 0
    files = [rows_of(path) for path in (STORED / run).glob("rollouts/*.jsonl")]
    assert f"it has {sum(len({row['group_id'] for row in rows}) for rows in files)} groups" in capsys.readouterr().out
    page = (project / "page.html").read_text("utf-8")
    assert all(f'"rollout_id": "{row["rollout_id"]}"' in page for rows in files for row in rows)
    assert ("data:image/png;base64," in page) == (STORED / run / "rollouts/images").exists()


@pytest.fixture
def later_version(monkeypatch):
    """It has new keys and other defaults, in a section and in a table."""

    def changed(kind, **fields):
        return create_model(kind.__name__, __base__=kind, **fields)

    reward, optim = (schema.sections()[name] for name in ("reward", "optim"))
    part = changed(reward.model_fields["parts"].annotation.__args__[0], novel=(int, 1), convention=(str, "verl"))
    sections = {
        "reward": changed(reward, parts=(tuple[part, ...], ())),
        "optim": changed(optim, novel=(int, 1), betas=(tuple[float, float], (0.5, 0.5))),
    }
    later = changed(Config, **{name: (kind, ...) for name, kind in sections.items()})
    for module in (schema, reading):
        monkeypatch.setattr(module, "Config", later)


def test_a_later_version_with_new_keys_and_other_defaults_goes_on_with_the_runs_own(project, later_version, capsys):
    replay = {"out": "replay", "batches": {"replay": "run"}}
    assert_retraces_the_run(rollwright.train("config.toml", **replay))
    assert "guard is off" not in capsys.readouterr().out
    for steps in (3, 4):
        assert rollwright.train("config.toml", steps=steps).metrics[-1]["groups/expired"] == 0
    record = json.loads((project / "run/run.json").read_text())
    assert (record["config"]["optim"]["betas"], record["config"]["optim"]["novel"]) == ([0.9, 0.999], 1)
    assert not record["settings_changed"]
    assert len(rollwright.train("config.toml", steps=3, **replay).metrics) == 3
    with pytest.raises(
        rollwright.InputError, match=r"optim\.betas: \[0\.9, 0\.999\] -> \[0\.5, 0\.5\]\n  optim\.novel"
    ):
        rollwright.train("config.toml", steps=5, optim={"betas": [0.5, 0.5], "novel": 2})


def test_other_weights_in_the_models_folder_are_noticed(project):
    shutil.copy(RUN / "model/model.safetensors", project / "model")
    with pytest.raises(rollwright.InputError, match=r'model\.name: "the folder model with the hash'):
        rollwright.train("config.toml", steps=3)


@pytest.mark.parametrize(
    "command",
    [
        "train config.toml --steps 3 --accept-changes",
        "train config.toml --batches.replay run --out replay",
        "view run --export page.html",
    ],
)
@pytest.mark.parametrize(
    "file",
    [
        "run.json",
        "trace.json",
        "checkpoints/step-2/state.json",
        "checkpoints/step-2/buffer.safetensors",
        "batches/step-2.safetensors",
    ],
)
def test_a_newer_format_is_refused_and_nothing_changes(project, capsys, file, command):
    path, newer = project / "run" / file, FORMAT_VERSION + 1
    path.write_bytes(re.sub(rb'("format_version": "?)1', rb"\g<1>%d" % newer, path.read_bytes(), count=1))
    before = contents(project)
    assert main(command.split()) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert f"{file} has format {newer}" in message
    assert "Upgrade Rollwright" in message
    assert contents(project) == before
