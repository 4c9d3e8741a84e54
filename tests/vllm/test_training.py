"""A real model, trained against a real vLLM server on the CPU."""

import psutil
import pytest

import rollwright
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
