"""A real model, trained against a real vLLM server on the CPU."""

import asyncio

import psutil
import pytest

import rollwright
from rollwright.engines.servers.replica import ServerReplica
from rollwright.weight_sync.publisher import Publisher
from tests.engines.servers.rig import servers_python
from tests.smoke.test_real_model import SMOL, require

pytestmark = pytest.mark.vllm
TOPICS = ["a cat", "the sea", "rain", "a train", "bread", "the moon", "a key", "snow"]


def test_smollm2_trains_with_partial_rollouts_and_agrees_with_vllm_at_every_step(tmp_path, capsys):
    before = set(psutil.Process().children(recursive=True))
    rows = rollwright.train(
        model={"name": require(SMOL), "device": "cpu", "dtype": "float32"},
        data=[f"Say one short sentence about {topic}." for topic in TOPICS],
        reward=lambda response: response.count("e") / 10,
        engine={"kind": "vllm", "python": servers_python(), "transport": "disk", "cache_gb": 0.5, "max_running": 10},
        rollout={
            "prompts_per_step": 2,
            "samples_per_prompt": 4,
            "max_new_tokens": 24,
            "oversample": 1,
            "synchronous_steps": 0,
            "partial": True,
        },
        optim={"lr": 3e-5},
        steps=4,
        out=tmp_path,
    ).metrics
    shown = "step", "mismatch/tokens", "mismatch/max_abs", "offpolicy/max_abs", "staleness/mixed", "groups/aborted"
    with capsys.disabled():
        print("", *("  ".join(f"{name} {row.get(name, 0):.2g}" for name in shown) for row in rows), sep="\n")
    assert [row["weights/version"] for row in rows] == [1, 2, 3, 4]
    for row in rows:
        assert row["mismatch/tokens"] > 0
        assert row["mismatch/max_abs"] < 5e-4
        assert row["optim/grad_norm"] > 0
        assert row["engine/restarts"] == 0
    assert any(row["staleness/mixed"] > 0 for row in rows), "no rollout went on after an interruption"
    assert max(row["offpolicy/max_abs"] for row in rows) > 0.1, "weights that were one step old would not have shown"
    assert not [
        each for each in set(psutil.Process().children(recursive=True)) - before if "vllm" in str(each.cmdline())
    ]


def settings_for(out, **engine):
    return {
        "model": {"name": require(SMOL), "device": "cpu", "dtype": "float32"},
        "data": [f"Write a long story about {topic}." for topic in TOPICS],
        "reward": lambda response: response.count("e") / 10,
        "engine": {"kind": "vllm", "python": servers_python(), "cache_gb": 0.2, **engine},
        "rollout": {"prompts_per_step": 2, "samples_per_prompt": 4, "max_new_tokens": 16},
        "steps": 3,
        "out": out,
    }


def assert_agreed(rows, capsys):
    with capsys.disabled():
        print("\nmismatch/max_abs", *(f"{row['mismatch/max_abs']:.1e}" for row in rows))
    assert all(row["mismatch/tokens"] > 0 and row["mismatch/max_abs"] < 5e-4 for row in rows)
    assert all(row["optim/grad_norm"] > 0 for row in rows)


def test_a_lora_run_syncs_only_adapters_and_finishes_though_rollouts_reach_the_context_limit(
    tmp_path, capsys, monkeypatch
):
    async def recording(replica, folder):
        sizes.append(sum(file.stat().st_size for file in folder.iterdir()))
        await load_adapter(replica, folder)

    sizes, load_adapter = [], ServerReplica.load_adapter
    monkeypatch.setattr(ServerReplica, "load_adapter", recording)
    monkeypatch.setattr(ServerReplica, "load", None)
    settings = settings_for(tmp_path, options={"max_model_len": 56, "max_num_batched_tokens": 256})
    settings["rollout"] |= {"max_new_tokens": 64, "oversample": 1, "synchronous_steps": 0, "partial": True}
    rows = rollwright.train(settings, lora={"rank": 8}, optim={"lr": 1e-3}).metrics
    assert_agreed(rows, capsys)
    assert len(sizes) == 3 + 3 and max(sizes) < 11e6
    assert max(row["offpolicy/max_abs"] for row in rows) > 0.1, "an adapter that was one step old would not have shown"
    assert all(row["response/truncated"] > 0.5 and row["response/max_length"] < 56 - 30 for row in rows)


def test_a_server_that_is_killed_during_a_sync_comes_back_with_that_syncs_weights(tmp_path, capsys, monkeypatch):
    async def publish_and_kill(publisher, version):
        if version == 2:
            (replica,) = publisher.pool.replicas
            killing = asyncio.create_task(kill_as_it_loads(replica))
        await publish(publisher, version)
        if version == 2:
            assert killing.done() and not publisher.pool.replicas

    async def kill_as_it_loads(replica):
        log = tmp_path / "logs/vllm-0.log"
        before = log.stat().st_size
        while b"Loading safetensors" not in log.read_bytes()[before:]:
            await asyncio.sleep(0.005)
        (core,) = [
            each
            for each in psutil.Process().children(recursive=True)
            if "EngineCore" in str(each.cmdline()) and each not in others
        ]
        core.kill()

    publish, others = Publisher.publish, set(psutil.Process().children(recursive=True))
    monkeypatch.setattr(Publisher, "publish", publish_and_kill)
    rows = rollwright.train(settings_for(tmp_path), optim={"lr": 3e-5}, steps=4).metrics
    assert_agreed(rows, capsys)
    assert [(row["weights/version"], row["engine/restarts"]) for row in rows] == [(1, 0), (2, 1), (3, 1), (4, 1)]
