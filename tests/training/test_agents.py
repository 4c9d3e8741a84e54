"""Whole runs with agents."""

import asyncio
import functools
import random
import ssl
import sys
import time
from collections import Counter
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
import transformers

import rollwright
from rollwright import InputError
from rollwright.agents.tools import Tool
from rollwright.commands import main
from rollwright.core.errors import RunError
from tests import tiny
from tests.agents import rig
from tests.agents.clients import LOOPS, openai_client
from tests.conftest import rows_of


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return rig.save_caller(tmp_path_factory.mktemp("caller"))


@pytest.fixture
def settings(tmp_path, caller):
    return {
        "out": tmp_path / "run",
        "steps": 2,
        "model": {"name": caller, "device": "cpu"},
        "data": [{"prompt": "?", "label": letter} for letter in "xyz"] * 3,
        "rollout": {"prompts_per_step": 3, "samples_per_prompt": 6, "max_new_tokens": 40},
        "optim": {"lr": 1e-3},
        "log": {"quiet": True},
    }


def by_length(rollout):
    return rollout.length / 10


def look() -> str:
    """Look."""
    return "x"


class Box:
    """What is in it cannot be told from the prompt."""

    def reset(self, label):
        self.inside = label

    def look(self) -> str:
        return self.inside


def test_the_official_clients_drive_tool_rollouts_that_are_trained_within_the_tolerance(
    settings, trained_segments, monkeypatch
):
    # Each of the 128 clients would read the system's certificates anew.
    monkeypatch.setattr(ssl, "create_default_context", functools.cache(ssl.create_default_context))
    schema = Tool(look).schema["function"]

    async def agent(prompt, policy):
        loop, stream = LOOPS[int(policy.rollout_id.partition(".")[0]) % len(LOOPS)]
        await loop(prompt, policy, look, schema, stream)

    settings["rollout"] |= {"prompts_per_step": len(LOOPS), "samples_per_prompt": 8}
    result = rollwright.train(**settings, agent=agent, reward=by_length)
    for step in result.metrics:
        assert (step["mismatch/max_abs"] < 5e-4, step["mismatch/probed"], step["optim/grad_norm"] > 0) == (
            True,
            0,
            True,
        )
        assert (step["agent/segments"], step["reward/failures"], step["response/retries"]) == (1, 0, 0)
    rows = [row for step in (1, 2) for row in rows_of(result.out / "rollouts" / f"train_rollout_{step}.jsonl")]
    with_tools = {
        row["group_id"] % len(LOOPS) for row in rows if row["counts"]["turns"] > 1 and row["counts"]["tool_calls"]
    }
    assert with_tools == set(range(len(LOOPS)))
    assert sum(each.trained_tokens for each in trained_segments) == sum(
        each["tokens/generated"] for each in result.metrics
    )


def test_a_tiny_model_learns_to_call_a_tool_and_to_use_its_result(settings):
    def as_in_trl(completions, environments, **kwargs):
        pairs = zip(completions, environments, strict=True)
        return [len(said) > 1 and said[-1]["content"] == box.inside for said, box in pairs]  # a guess earns nothing

    settings |= {"steps": 50, "optim": {"lr": 4e-3}, "algorithm": {"entropy_coef": 0.05}}
    settings |= {"eval": {"data": settings["data"][:3], "allow_overlap": True, "every": 0}}
    settings["rollout"] |= {"samples_per_prompt": 16}
    agent = {"environment": Box, "max_turns": 2, "max_turn_tokens": 1}
    result = rollwright.train(**settings, agent=agent, reward=as_in_trl)
    # A policy that does not use the result gets a third at most.
    assert result.evaluations[0]["accuracy"] < 0.34
    assert result.evaluations[-1]["accuracy"] == 1
    assert np.mean([step["accuracy"] for step in result.metrics[-5:]]) > 0.9
    assert max(step["mismatch/max_abs"] for step in result.metrics) < 5e-4


def test_an_agent_lives_through_weight_updates_and_repeats_nothing(settings, trained_segments):
    begun, called, events = Counter(), Counter(), Counter()

    async def agent(prompt, policy):
        begun[name := policy.rollout_id] += 1
        events["open"] += 1
        events["most"] = max(events["most"], events["open"])
        try:
            messages = prompt.messages
            for turn in range(1 + 2 * (int(name.partition(".")[0]) % 3 == 0)):
                reply = await policy.chat(messages)
                assert reply.finish_reason in ("stop", "length")
                called[name, turn] += 1
                messages += [reply.message, {"role": "user", "content": "x"}]
            return random.Random(policy.seed).random()
        finally:
            events["open"] -= 1

    settings |= {"steps": 8, "agent": {"name": agent, "max_turn_tokens": 6, "max_open": 12}}
    settings["rollout"] |= {
        "prompts_per_step": 2,
        "samples_per_prompt": 2,
        "oversample": 2.0,
        "synchronous_steps": 0,
        "max_staleness": 2,
    }
    metrics = rollwright.train(**settings).metrics
    assert set(begun.values()) == set(called.values()) == {1}
    assert (events["open"], events["most"]) == (0, 12)
    assert any(len(set(each.versions[each.mask])) > 1 for each in trained_segments)
    assert any(step["groups/running"] for step in metrics)
    assert max(step["staleness/max"] for step in metrics) <= 2
    assert max(step["mismatch/max_abs"] for step in metrics) < 5e-4


def test_a_stream_goes_on_across_weight_updates_and_loses_no_token(settings, trained_segments):
    streams = []

    async def agent(prompt, policy):
        async with openai_client(policy) as client:
            for _ in range(1 + 2 * (int(policy.rollout_id.partition(".")[0]) % 3 == 0)):
                chunks = await client.chat.completions.create(model="m", messages=prompt.messages, stream=True)
                streams.append([text async for chunk in chunks if (text := chunk.choices[0].delta.content)])
        return random.Random(policy.seed).random()

    settings |= {"steps": 6, "agent": {"name": agent, "max_turn_tokens": 30}}
    settings["rollout"] = {
        "prompts_per_step": 2,
        "samples_per_prompt": 2,
        "oversample": 2.0,
        "synchronous_steps": 0,
        "max_staleness": 3,
    }
    rollwright.train(**settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"]["name"])
    paused = [each.ids[each.mask] for each in trained_segments if len(set(each.versions[each.mask])) > 1]
    assert paused
    for ids in paused:
        assert [tokenizer.decode(token) for token in ids if token != tokenizer.eos_token_id] in streams


def test_a_random_model_is_held_to_a_forced_call_and_a_schema_and_is_trained_on_them(settings, tmp_path):
    tokenizer = rig.byte_tokenizer((rig.TEMPLATES / "qwen2_5.jinja").read_text())
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    made = tiny.make_model("qwen2", vocab_size=300, eos_token_id=tokenizer.eos_token_id, max_position_embeddings=2048)

    class Choice(pydantic.BaseModel):
        letter: Literal["x", "y", "z"]

    async def agent(prompt, policy):
        async with openai_client(policy) as client:
            asked = {"model": "m", "tools": [openai.pydantic_function_tool(Choice)], "messages": prompt.messages}
            forced = await client.chat.completions.parse(**asked, tool_choice="required", parallel_tool_calls=False)
            (call,) = (message := forced.choices[0].message).tool_calls
            asked["messages"] += [message, {"role": "tool", "tool_call_id": call.id, "content": "ok"}]
            async with client.chat.completions.stream(**asked, tool_choice="none", response_format=Choice) as events:
                answer = (await events.get_final_completion()).choices[0].message.parsed
        return "xyz".index(call.function.parsed_arguments.letter) + 3 * "xyz".index(answer.letter)

    settings["model"]["name"] = tiny.save_model(tmp_path / "model", made, tokenizer)
    settings["rollout"] = {"prompts_per_step": 1, "samples_per_prompt": 6, "max_new_tokens": 600}
    for step in rollwright.train(**settings, agent=agent).metrics:
        assert [step[name] for name in ("agent/turns", "agent/segments", "response/retries")] == [2, 1, 0]
        assert (step["mismatch/max_abs"] < 5e-4, step["optim/grad_norm"] > 0) == (True, True)


def test_held_over_environments_leave_room_for_an_evaluation_and_a_resume_goes_on(settings):
    held = Counter()

    class Slow(Box):
        def reset(self, label):
            super().reset(label)
            held["now"] += 1
            held["most"] = max(held["most"], held["now"])

        def get_reward(self):
            return {"score": 0.25, "seen": 1}

        def close(self):
            held["now"] -= hasattr(self, "inside")

    def state_is_there(state, rollout):
        return {"score": rollout.length / 10, "accuracy": state["inside"] == "x"}

    settings |= {"agent": {"environment": Slow, "max_open": 4}, "reward": state_is_there}
    settings |= {"eval": {"data": settings["data"][:3], "allow_overlap": True, "every": 1}}
    settings["rollout"] |= {"oversample": 2.0, "synchronous_steps": 0, "samples_per_prompt": 2}
    rollwright.train(**settings)
    assert (held["now"], held["most"] <= 4) == (0, True)
    result = rollwright.train(**settings | {"steps": 4})
    assert [row["accuracy"] for row in result.evaluations] == [1 / 3] * 5
    last = result.metrics[-1]
    assert (last["groups/trained"], last["reward/parts/agent"], last["reward/parts/agent/seen"]) == (12, 0.25, 1)
    assert last["reward/mean"] == pytest.approx(0.25 + last["response/mean_length"] / 10)


def test_an_agent_that_raises_or_hangs_is_counted_and_the_run_goes_on(settings, caplog):
    async def agent(prompt, policy):
        await policy.chat(prompt.messages)
        if policy.rollout_id == "0.0":
            raise KeyError("mine")
        if policy.rollout_id == "1.0":
            await asyncio.Event().wait()
        return None if policy.rollout_id == "2.0" else policy.seed % 7

    settings["rollout"] |= {"timeout": 2, "retries": 0}
    result = rollwright.train(**settings, agent=agent)
    assert [(step["agent/failures"], step["reward/failures"]) for step in result.metrics] == [(3, 3), (0, 0)]
    errors = [row["error"] for row in rows_of(result.out / "rollouts" / "train_rollout_1.jsonl") if row["error"]]
    for error, expected in zip(errors, ("KeyError: 'mine'", "rollout.timeout", "gave no reward"), strict=True):
        assert expected in error
    assert "Left out 3 rollouts with no reward" in caplog.text


def test_a_pause_does_not_count_towards_an_agents_deadline(settings):
    async def agent(prompt, policy):
        for _ in range(12 if policy.rollout_id.startswith("0.") else 1):
            await policy.chat(prompt.messages, max_tokens=2)
        return policy.seed % 7

    settings["rollout"] = {
        "prompts_per_step": 1,
        "samples_per_prompt": 2,
        "oversample": 1.0,
        "synchronous_steps": 0,
        "max_staleness": 99,
        "timeout": 2,
    }
    dawdle = {"on_step": lambda step: time.sleep(2.1 * (step == 1))}
    metrics = rollwright.train(**settings | {"steps": 3}, agent=agent, callbacks=dawdle).metrics
    assert metrics[0]["groups/running"] == 1
    assert sum(step["response/retries"] for step in metrics) == 0


@pytest.mark.parametrize("answer", [42, True, np.float32(0.5)])
def test_a_bare_number_beside_a_reward_stops_the_run_at_once(settings, answer):
    begun = Counter()

    async def agent(prompt, policy):
        begun[policy.rollout_id] += 1
        await policy.chat(prompt.messages, max_tokens=1)
        return answer

    with pytest.raises(RunError, match=r'could be its answer or a score. Return str.answer.*\{"score": number\}'):
        rollwright.train(**settings, agent=agent, reward=by_length)
    assert set(begun.values()) == {1}


def test_a_huge_returned_text_is_graded_whole_and_stored_cut(settings):
    async def agent(prompt, policy):
        await policy.chat(prompt.messages, max_tokens=1)
        return "x" * 5_000_000

    settings["rollout"] |= {"prompts_per_step": 1, "samples_per_prompt": 2}
    out = rollwright.train(**settings | {"steps": 1}, agent=agent, reward=lambda response: len(response)).out
    for row in rows_of(out / "rollouts" / "train_rollout_1.jsonl"):
        assert (row["reward"]["score"], len(row["response"]) < 21_000) == (5_000_000, True)
        assert "characters left out" in row["response"]


def test_no_checkpoint_holds_an_environments_attributes_and_their_rollout_begins_again(settings, tmp_path):
    class Connected(Box):
        token = "made-up-secret"

    async def held_up(rollout, state):
        """The first step ends while group 0 waits here, and the second cannot end without it."""
        group, has_resumed = rollout.id.partition(".")[0], (tmp_path / "resumed").exists()
        await asyncio.sleep(0.2 if group == ("0" if has_resumed else "1") else 20)
        return len(state["token"])

    settings |= {"steps": 1, "agent": {"environment": Connected, "max_turns": 1}, "reward": held_up}
    settings["rollout"] = {
        "prompts_per_step": 1,
        "samples_per_prompt": 2,
        "max_new_tokens": 2,
        "oversample": 1.0,
        "synchronous_steps": 0,
    }
    out = rollwright.train(**settings).out
    assert [each for each in out.rglob("*") if each.is_file() and b"made-up-secret" in each.read_bytes()] == []
    (tmp_path / "resumed").touch()
    rollwright.train(**settings | {"steps": 2})
    rows = rows_of(out / "rollouts" / "train_rollout_2.jsonl")
    assert [(row["group_id"], row["reward"]["score"]) for row in rows] == [(0, len(Connected.token))] * 2


def test_tools_and_a_command_are_found_beside_the_config(tmp_path, caller, capsys):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "?", "label": "x"}\n')
    (tmp_path / "tools.py").write_text("def look():\n    return 'x'\n")
    (tmp_path / "agent.py").write_text(
        "import os, urllib.request as r\n"
        "key = {'x-api-key': os.environ['OPENAI_API_KEY']}\n"
        "r.urlopen(r.Request(os.environ['OPENAI_BASE_URL'] + '/responses', b'{\"input\": \"?\"}', key))\n"
    )
    head = f'model = "{caller}"\ndata = "rows.jsonl"\nreward = {{ name = "exact", workers = 1 }}\n'
    head += "[rollout]\nprompts_per_step = 1\nsamples_per_prompt = 2\n"
    for name, line in (("tools", 'tools = ["tools.py:look"]'), ("command", f'command = "{sys.executable} agent.py"')):
        (config := tmp_path / f"{name}.toml").write_text(f'out = "{name}"\n{head}[agent]\n{line}\n')
        assert main(["train", str(config)]) == 0
        assert rows_of(tmp_path / name / "metrics.jsonl")[0]["agent/turns"] >= 1
    assert main(["eval", str(tmp_path / "tools.toml")]) == main(["check", str(tmp_path / "tools.toml")]) == 0
    assert "agent    look, for up to 16 turns" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agent": {"environment": Box}}, "no method get_reward"),
        ({"agent": {"tools": [look]}}, "reward.name is not set"),
        ({"agent": {"max_turns": 3}, "reward": "exact"}, "agent.max_turns needs one of"),
        ({"agent": {"tools": [look], "name": look}}, "set agent.name or agent.tools, not both"),
        ({"agent": {"name": lambda prompt, policy: 0, "listen": "192.0.2.1"}}, "cannot listen on '192.0.2.1'"),
    ],
)
def test_an_agent_that_cannot_work_is_refused(settings, changes, message):
    with pytest.raises(InputError, match=message):
        rollwright.train(**settings | changes)
