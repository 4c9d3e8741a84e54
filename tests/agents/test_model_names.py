"""Only the calls that name the policy are answered, trained and graded."""

import asyncio
import contextlib
import sys

import openai
import pytest

from rollwright.core.errors import RunError
from tests.agents.clients import anthropic_client, openai_client
from tests.agents.rig import played, text_of

COMMAND = """
import contextlib, json, os, sys, urllib.error, urllib.request as r
for model in sys.argv[1:]:
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": model}]}).encode()
    key = {"x-api-key": os.environ["OPENAI_API_KEY"]}
    with contextlib.suppress(urllib.error.HTTPError):
        r.urlopen(r.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key))
"""


def calling(*models):
    async def agent(prompt, policy):
        async with openai_client(policy) as client:
            for model in models:
                with contextlib.suppress(openai.NotFoundError):
                    await client.responses.create(model=model, input=model)

    return agent


def asked_in(rollout):
    return [each[0]["content"] for each in rollout.episode.conversations]


async def test_a_commands_call_to_a_moderator_is_neither_trained_nor_graded(caplog):
    rollout = await played(["answer", "safe"], command=[sys.executable, "-c", COMMAND, "policy", "moderator"])
    assert (rollout.response, [text_of(each, trained=True) for each in rollout.segments]) == (
        "answer",
        ["answer<|im_end|>"],
    )
    assert rollout.episode.counts["refused_requests"] == 1
    assert "There is no model 'moderator' here" in caplog.text


@pytest.mark.parametrize("models", [("gpt-4o", "moderator"), ("moderator", "policy")])
async def test_two_names_of_which_the_first_may_be_another_models_stop_the_run(models, caplog):
    async def agent(prompt, policy):
        await calling(*models)(prompt, policy)
        await asyncio.sleep(3)  # as a client that tries again
        ended.append(True)

    ended = []
    with pytest.raises(RunError, match=rf"two models, '{models[0]}' and '{models[1]}'.*agent\.policy_names"):
        await played(["a"], name=agent)
    assert (ended, caplog.messages) == ([], [])


@pytest.mark.parametrize(
    ("names", "trained"),
    [("gpt-4o", ["gpt-4o", "policy"]), (["gpt-*", "big[1m]"], ["gpt-4o-mini", "gpt-4o", "policy", "big[1m]"])],
)
async def test_the_config_says_which_names_mean_the_policy(names, trained):
    agent = calling("moderator", "gpt-4o-mini", "gpt-4o", "policy", "big[1m]", "moderator")
    assert asked_in(await played(["a"], name=agent, policy_names=names)) == trained


async def test_any_single_name_means_the_policy_and_counting_tokens_uses_none():
    async def agent(prompt, policy):
        async with anthropic_client(policy) as client:
            await client.messages.count_tokens(model="small", messages=prompt.messages)
        await calling("gpt-4o", "gpt-4o")(prompt, policy)

    assert asked_in(await played(["a"], name=agent)) == ["gpt-4o", "gpt-4o"]
