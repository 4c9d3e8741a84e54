"""The rewards that ask a server, against one on loopback."""

import asyncio
import time
from contextlib import asynccontextmanager
from email.utils import formatdate

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rollwright import InputError
from tests.rewards.conftest import grade, scores


@asynccontextmanager
async def serving(*replies, host="127.0.0.1"):
    """Gives the replies in turn: a status, "hang", a whole response, or a body."""
    waiting, seen = list(replies), []

    async def handle(request):
        seen.append((request.rel_url.path_qs, request.headers.get("Authorization"), await request.json()))
        if (reply := waiting.pop(0)) == "hang":
            await asyncio.Event().wait()
        if isinstance(reply, web.Response):
            return reply
        return web.Response(status=reply, text="no") if isinstance(reply, int) else web.json_response(reply)

    app = web.Application()
    app.router.add_post("/{path:.*}", handle)
    async with TestServer(app, host=host) as server:
        yield str(server.make_url("/v1")), seen


def chat(text):
    return {"choices": [{"message": {"role": "assistant", "content": text}}]}


async def test_a_remote_reward_tries_again_after_a_timeout_or_a_busy_server():
    async with serving("hang", 503, 429, {"reward": 0.5, "acc": 1, "score": 0}) as (url, seen):
        options = {"url": url, "request_timeout": 0.3, "backoff": 0.01, "score_key": "reward"}
        (rollout,) = await grade({"name": "remote", "options": options}, "four")
    assert (rollout.reward.score, rollout.reward.accuracy) == (0.5, 1)
    assert seen == [("/v1", None, {"prompt": "2+2?", "response": "four", "label": "4", "extra_info": {}})] * 4


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each sleep, which is cut short."""
    asked, sleep = [], asyncio.sleep

    async def note(seconds):
        asked.extend([seconds] if seconds else [])
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", note)
    return asked


async def test_each_wait_is_twice_the_last(waits):
    async with serving(500, 500, 500, 1.0) as (url, _):
        assert scores(await grade({"name": "remote", "options": {"url": url}}, "a")) == [1]
    assert all(least <= wait <= 1.5 * least for wait, least in zip(waits, (1, 2, 4), strict=True))


async def test_a_server_is_left_alone_for_as_long_as_it_asks(waits):
    asked = ["90", formatdate(time.time() + 300, usegmt=True), formatdate(0, usegmt=True), "soon"]
    busy = [web.Response(status=429, headers={"Retry-After": each}) for each in asked]
    async with serving(*busy, 1.0) as (url, _):
        assert scores(await grade({"name": "remote", "options": {"url": url, "backoff": 0}}, "a")) == [1]
    assert waits == [90, pytest.approx(295, abs=5)]


@pytest.mark.parametrize(
    ("name", "path", "posted"),
    [("remote", "", "/"), ("remote", "/v1", "/v1"), ("judge", "/v1/", "/v1/chat/completions")],
)
async def test_a_query_reaches_the_server_and_no_message(name, path, posted):
    query = "?api-version=2024-06-01&user=me@work"
    async with serving(404) as (url, seen):
        options = {"url": url.removesuffix("/v1") + path + query} | ({"model": "m"} if name == "judge" else {})
        (error,) = scores(await grade({"name": name, "options": options}, "a"))
    assert (seen[0][0], "status 404" in error, "me@work" in error) == (posted + query, True, False)


async def test_a_proxy_is_used_unless_the_server_is_exempt_or_on_this_machine(monkeypatch):
    async with (
        serving(0.25) as (proxy, _),
        serving(0.5, host="127.0.0.2") as (other, _),
        serving(1.0) as (local, _),
    ):
        monkeypatch.setenv("http_proxy", proxy.removesuffix("/v1"))
        for url, exempt, score in ((other, "", 0.25), (other, "127.0.0.2", 0.5), (local, "", 1)):
            monkeypatch.setenv("no_proxy", exempt)
            assert scores(await grade({"name": "remote", "options": {"url": url, "attempts": 1}}, "a")) == [score]


async def test_https_asks_its_proxy_for_a_tunnel(monkeypatch):
    asked = []

    async def refuse(reader, writer):
        asked.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as proxy, serving(host="127.0.0.2") as (url, _):
        monkeypatch.delenv("https_proxy", raising=False)
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter22@127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        (error,) = scores(await grade({"name": "remote", "options": {"url": url.replace("http", "https")}}, "a"))
    assert [each.split(b":")[0] for each in asked] == [b"CONNECT 127.0.0.2"]
    assert ("status 403" in error, "hunter22" in error) == (True, False)


@pytest.mark.parametrize(
    ("replies", "timeout", "message"),
    [
        ([500, 502], 9, "attempt 2 with status 502"),
        ([404], 9, "attempt 1 with status 404"),
        ([200], 9, "did not reply with JSON"),
        ([{"other": 1}], 9, "has no 'score'"),
        (["hang"], 0.3, "reward.timeout"),
        ([web.Response(status=503, headers={"Retry-After": "600"})], 0.3, "reward.timeout"),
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


async def test_a_score_that_a_judge_quoted_before_it_was_cut_off_does_not_count():
    reply = chat("The answer says 'Score: 1', but")
    reply["choices"][0]["finish_reason"] = "length"
    async with serving(reply) as (url, _):
        (result,) = scores(await grade({"name": "judge", "options": {"url": url, "model": "m"}}, "Score: 1"))
    assert "the judge was cut off" in result
