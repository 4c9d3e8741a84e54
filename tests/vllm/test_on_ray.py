"""Real vLLM servers behind their actors, in whole runs in which they fail."""

import json
import os
from urllib.request import Request, urlopen

import pytest

import rollwright
from rollwright.engines.config import TOKEN_VARIABLE
from tests import tiny
from tests.cluster.rig import check_books, has_two_engines_after, launch, lives, marked, metrics, wait_for
from tests.conftest import rows_of
from tests.engines.servers.rig import real_vllm, servers_python

__all__ = ["launch"]
pytestmark = pytest.mark.vllm
TRAIN = "rollwright", "train", "run.toml", "--engine.kind", "vllm", "--engine.health-timeout", "15"


def model():
    return tiny.make_model("qwen2", spread=0.1, hidden_size=128, max_position_embeddings=128)


def core_of(out, host):
    """The process in which a server computes. The one that answers requests is its parent."""
    (actor,) = [each for each in marked(str(out.parent)) if each.pid == int(lives(out, host)[-1][0])]
    return next(each for each in actor.children(recursive=True) if "EngineCore" in " ".join(each.cmdline()))


def test_a_run_outlives_a_killed_server_and_a_frozen_one(launch, tmp_path):
    out, folder = tmp_path / "run", tiny.save_model(tmp_path / "model", model())
    flags = "--engine.python", servers_python(), "--engine.cache-gb", "0.05", "--cluster.engines", "2"
    command = *TRAIN, *flags, "--cluster.colocate", "false", "--log.quiet", "--optim.lr", "1e-4"
    run = launch(*command, steps=10_000, model=folder)
    wait_for(lambda: metrics(out), run, seconds=400)
    core_of(out, "host-0").parent().kill()
    wait_for(lambda: has_two_engines_after(out, 1), run)
    (frozen := core_of(out, "host-1")).suspend()
    wait_for(lambda: has_two_engines_after(out, 2), run)
    assert not frozen.is_running()
    last = len(metrics(out)) + 3
    wait_for(lambda: len(metrics(out)) >= last, run)
    run.terminate()
    output = run.communicate(timeout=120)[0]
    assert run.returncode == 130, output
    check_books(out, len(metrics(out)))
    assert min(row["engine/up"] for row in metrics(out)) == 1
    wait_for(lambda: not marked(str(tmp_path)), seconds=10)


def test_two_ranks_train_against_a_server_that_was_running_and_leave_it_so(launch, tmp_path):
    with real_vllm(model()) as (spec, url):
        flags = "--engine.urls", url, "--cluster.learners", "2"
        run = launch(*TRAIN, *flags, steps=4, model=spec.model.name)
        output = run.communicate(timeout=400)[0]
        assert run.returncode == 0, output
        check_books(tmp_path / "run", 4)
        asked = {"token_ids": [0, 5], "sampling_params": {"max_tokens": 2, "ignore_eos": True}}
        headers = {"Authorization": f"Bearer {os.environ[TOKEN_VARIABLE]}", "Content-Type": "application/json"}
        with urlopen(Request(f"{url}/inference/v1/generate", json.dumps(asked).encode(), headers), timeout=30) as reply:
            assert len(json.load(reply)["choices"][0]["token_ids"]) == 2


def test_an_evaluation_on_the_cluster_says_what_the_builtin_engine_says(run_settings, tmp_path):
    run_settings["model"]["name"] = tiny.save_model(tmp_path / "model", model())
    engine = {"kind": "vllm", "python": servers_python(), "cache_gb": 0.05}
    rollwright.evaluate(run_settings, save=tmp_path / "builtin.jsonl")
    rollwright.evaluate(run_settings, save=tmp_path / "vllm.jsonl", engine=engine, cluster={"scorers": 1})
    ours, theirs = (rows_of(tmp_path / f"{name}.jsonl") for name in ("builtin", "vllm"))
    assert [(row["response_ids"], row["reward"]) for row in ours] == [
        (row["response_ids"], row["reward"]) for row in theirs
    ]
    assert {"vllm-0.log", "scorer-0.log"} <= {each.name for each in (tmp_path / "run/logs/eval").iterdir()}
