"""A forking agent, from the engine to the gradient."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from rollwright.algorithms.batch import BatchMaker
from rollwright.algorithms.config import AlgorithmConfig
from rollwright.chat.chat import Chat
from rollwright.core.types import Group, Reward
from rollwright.learner.optimizer import Optimizer
from rollwright.models.fast_path import wrap_model
from rollwright.runs.metrics import _agent_metrics
from tests import tiny
from tests.agents.rig import PROMPT, add, played

CHAT = Chat(tiny.make_tokenizer(), {}, False, frozenset({tiny.END}), 128)


def forking(forks):
    async def agent(prompt, policy):
        messages = [{"role": "user", "content": "task"}]
        for turn in range(3):
            messages.append((await policy.chat(messages)).message)
            if turn < forks:
                await policy.chat([*messages, {"role": "user", "content": "aside"}])
            messages.append({"role": "user", "content": str(forks)})
        if forks == 2:
            await policy.chat([{"role": "user", "content": "summary"}])

    return agent


@pytest.mark.parametrize(
    ("family", "normalize"), [("llama", "token"), ("llama", "rollout"), ("qwen3_moe", "rollout"), ("qwen3_5", "token")]
)
async def test_forks_give_the_gradient_of_their_calls_worked_out_one_by_one(device, monkeypatch, family, normalize):
    model, calls, rollouts = tiny.make_model(family), [], []
    plain, policy = copy.deepcopy(model), wrap_model(model)
    engine = tiny.make_engine(policy, device)

    async def generate(request):
        generation = await engine.generate(replace(request, seed=request.seed + len(rollouts)))
        calls.append((len(rollouts), request.ids, generation.ids))
        return generation

    for forks, score in enumerate((1.0, 0.0, 0.25)):
        rollout = await played(generate, CHAT, name=forking(forks), max_turn_tokens=4)
        rollouts.append(replace(rollout, id=f"0.{forks}", reward=Reward(score)))
    assert [len(each.segments) for each in rollouts] == [1, 2, 4]

    # One baseline of three scores, however many segments there are.
    scores = np.array([each.reward.score for each in rollouts])
    for owner, context, reply in calls:
        share = 3 * rollouts[owner].length if normalize == "rollout" else sum(each.length for each in rollouts)
        logprobs = tiny.plain_logprobs(plain, tiny.unscored(context, reply))
        (-(scores[owner] - scores.mean()) * logprobs.sum() / share).backward()

    found, algorithm = {}, {"advantage": "dr_grpo", "normalize": normalize}

    def note(*_):
        found.update({name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None})
        return 1.0

    monkeypatch.setattr(Optimizer, "step", note)
    batch = BatchMaker(AlgorithmConfig(**algorithm))(1, [Group(0, PROMPT, tuple(rollouts))])
    update = await tiny.make_learner(policy, device, algorithm=algorithm).update(batch)
    assert update.mismatch.max_abs < 5e-4
    assert update.metrics["tokens/computed"] < sum(len(context) + len(reply) for _, context, reply in calls) / 1.5
    expected = {name: each.grad for name, each in plain.named_parameters() if each.grad is not None}
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        torch.testing.assert_close(found[name], gradient, atol=1e-5 * max(1, gradient.abs().max()), rtol=0)


SYSTEM, TASK, MORE = (
    {"role": "system", "content": "s"},
    {"role": "user", "content": "t"},
    {"role": "user", "content": "m"},
)
SAID = {"role": "assistant", "content": "a"}
FIRST = [SYSTEM, TASK]


@pytest.mark.parametrize(
    ("calls", "settings", "causes"),
    [
        ([[*FIRST, SAID, MORE]], {}, {}),
        ([[{**SYSTEM, "content": turn}, TASK, *[SAID, MORE] * int(turn)] for turn in "12"], {}, {"system": 2}),
        ([[*FIRST, SAID, MORE, "with a tool"]], {}, {"tools": 1}),
        ([[*FIRST, {**SAID, "content": "edited"}, MORE]], {}, {"history": 1}),
        ([[*FIRST, SAID, MORE], [*FIRST, SAID, TASK, SAID, MORE]], {}, {"history": 1}),
        ([[*FIRST, SAID, MORE], [*FIRST, SAID, TASK]], {}, {"branch": 1}),
        ([[*FIRST, SAID, MORE]], {"history": "template"}, {"template": 1}),
        ([FIRST, [MORE]], {}, {"new": 2}),
    ],
)
async def test_the_metrics_give_a_cause_for_each_further_segment(calls, settings, causes):
    async def agent(prompt, policy):
        for call in [FIRST, *calls]:
            messages = [each for each in call if isinstance(each, dict)]
            await policy.chat(messages, tools=[add] * (len(call) - len(messages)))

    metrics = _agent_metrics([await played(["<think>hm</think>a"], name=agent, **settings)])
    found = {name.removeprefix("agent/forks/"): count for name, count in metrics.items() if "forks" in name and count}
    assert (found, metrics["agent/segments"]) == (causes, 1 + sum(causes.values()))
