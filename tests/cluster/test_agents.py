"""Agents and rewards in processes of their own."""

import os
import signal

import pytest

import rollwright
from rollwright.runs.tracefile import read_step
from tests import tiny
from tests.conftest import rows_of

pytestmark = [pytest.mark.cluster, pytest.mark.long]


def test_spread_agents_overlap_learning_and_outlive_a_killed_process_as_the_reward_does(tmp_path):
    def die_once(name):
        if not (tmp_path / name).exists():
            (tmp_path / name).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    async def agent(prompt, policy):
        messages = prompt.messages
        for _ in range(3):
            messages += [(await policy.chat(messages)).message, {"role": "user", "content": "more"}]
            if policy.rollout_id == "5.0":
                die_once("agent")
        with rollwright.span("mine"):
            return {"score": policy.seed % 5, "pid": os.getpid()}

    def turns(conversation, rollout):
        if rollout.id == "2.0":
            die_once("reward")
        return len(conversation)

    settings = {
        "out": tmp_path / "run",
        "steps": 5,
        "model": {"name": tiny.save_model(tmp_path / "model", tiny.make_model("qwen3_moe")), "device": "cpu"},
        "data": [f"{n}+1=?" for n in range(20)],
        "agent": {"name": agent, "max_turn_tokens": 6},
        "reward": turns,
        "rollout": {"prompts_per_step": 2, "samples_per_prompt": 3, "retries": 2, "synchronous_steps": 0},
        "optim": {"lr": 1e-3},
        "cluster": {"agents": 2, "scorers": 1, "colocate": False},
        "batches": {"save": True},
        "log": {"profile_steps": [2]},
    }
    result = rollwright.train(settings)
    rows = [row for step in range(1, 6) for row in rows_of(result.out / "rollouts" / f"train_rollout_{step}.jsonl")]
    assert {row["reward"]["score"] - row["reward"]["agent"] for row in rows} == {6}
    assert len({row["reward"]["agent/pid"] for row in rows} - {os.getpid()}) >= 2
    assert (tmp_path / "agent").exists() and (tmp_path / "reward").exists()
    assert sum(step["response/retries"] for step in result.metrics) >= 2
    assert max(step["mismatch/max_abs"] for step in result.metrics) < 5e-4

    spans = {
        (each.name, each.process, each.track.split()[0]) for step in (1, 2) for each in read_step(result.out, step)
    }
    assert {
        ("mine", "agents-1", "rollout"),
        ("optimizer", "learner-0", "learner"),
        ("stream", "driver", "publisher"),
    } <= spans
    processes = "driver", "learner-0", "engine-0", "agents-0", "scorer-0"
    assert all(result.metrics[-1][f"memory/process/{name}"] > 1e7 for name in processes)
    assert result.metrics[0]["flops/engine"] > 0
    assert [each.name for each in (result.out / "profiles").iterdir()] == ["step-2-learner-0.json.gz"]

    # The handles were saved as arrays, which one process can learn from.
    replay = rollwright.train(
        settings | {"cluster": {"learners": None}}, out=tmp_path / "replay", batches={"replay": result.out}
    )
    assert [row["optim/grad_norm"] for row in replay.metrics] == pytest.approx(
        [row["optim/grad_norm"] for row in result.metrics], rel=1e-3
    )
