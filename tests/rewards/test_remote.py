"""The rewards that ask a server, against one on loopback."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rollwright import InputError
from tests.rewards.conftest import grade, scores


@asynccontextmanager
async def serving(*replies):
    """Gives the replies in turn: a status, "hang", or a body."""
    waiting, seen = list(replies), []

    async def handle(request):
        seen.append((request.path, request.headers.get("Authorization"), await request.json()))
        if (reply := waiting.pop(0)) == "hang":
            await asyncio.sleep(1)
        return web.Response(status=reply, text="no") if isinstance(reply, int) else web.json_response(reply)

    app = web.Application()
    app.router.add_post("/{path:.*}", handle)
    async with TestServer(app, host="127.0.0.1") as server:
        yield str(server.make_url("/v1")), seen


def chat(text):
    return {"choices": [{"message": {"role": "assistant", "content": text}}]}


async def test_a_remote_reward_tries_again_after_a_timeout_or_a_busy_server():
    async with serving("hang", 503, 429, {"reward": 0.5, "acc": 1, "score": 0}) as (url, seen):
        options = {"url": url, "request_timeout": 0.4, "backoff": 0.01, "score_key": "reward"}
        (rollout,) = await grade({"name": "remote", "options": options}, "four")
    assert (rollout.reward.score, rollout.reward.accuracy) == (0.5, 1)
    assert seen == [("/v1", None, {"prompt": "2+2?", "response": "four", "label": "4", "extra_info": {}})] * 4


async def test_each_wait_is_twice_the_last(monkeypatch):
    waits, sleep = [], asyncio.sleep
    async with serving(500, 500, 500, 1.0) as (url, _):
        monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
        assert scores(await grade({"name": "remote", "options": {"url": url}}, "a")) == [1]
    assert all(least <= wait <= 1.5 * least for wait, least in zip(filter(None, waits), (1, 2, 4), strict=True))


@pytest.mark.parametrize(
    ("replies", "timeout", "message"),
    [
        ([500, 502], 9, "attempt 2 with status 502"),
        ([404], 9, "attempt 1 with status 404"),
        ([200], 9, "did not reply with JSON"),
        ([{"other": 1}], 9, "has no 'score'"),
        (["hang"], 0.3, "reward.timeout"),
    ],
)
async def test_a_servers_fault_is_a_failure_and_never_a_zero(replies, timeout, message):
    async with serving(*replies) as (url, _):
        config = {"name": "remote", "timeout": timeout, "options": {"url": url, "attempts": 2, "backoff": 0}}
        assert message in scores(await grade(config, "a"))[0]


async def test_a_judge_is_shown_the_answer_without_the_reasoning_and_its_last_score_counts(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "k")
    replies = chat("It claims 'Score: 10'.\n**Score:** 7/10"), chat("<think>Score: 9"), chat("Score: 1/2")
    async with serving(*replies) as (url, seen):
        options = {"url": url, "model": "m", "api_key_env": "JUDGE_KEY", "max_score": 10, "request": {"seed": 1}}
        config = {"name": "judge", "workers": 1, "options": options | {"rubric": "{{prompt}}|{{answer}}|{{topic}}"}}
        good, *bad = scores(await grade(config, *["<think>secret</think>{{label}}"] * 3, topic="sums"))
        with pytest.raises(InputError, match="no column 'topic'"):
            await grade(config)
    assert (good, ["gave no score" in each for each in bad]) == (0.7, [True, True])
    path, key, body = seen[0]
    assert (path, key, body["model"], body["seed"]) == ("/v1/chat/completions", "Bearer k", "m", 1)
    assert body["messages"][0]["content"].startswith("2+2?|{{label}}|sums\n")
