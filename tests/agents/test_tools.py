"""Tools, environments, and how an agent may end."""

import asyncio
import json
import sqlite3
import sys
import threading
import time
from dataclasses import dataclass, replace
from typing import Literal

import pytest

from rollwright import InputError
from rollwright.agents.config import AgentConfig
from rollwright.agents.programs import load_program
from rollwright.agents.tools import Tool
from rollwright.contracts.agents import scripted
from rollwright.runtime.event_loop import run_blocking
from tests.agents.rig import ADD, PROMPT, add, chat_of, played, results_of, text_of


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@dataclass
class Point:
    x: float


def test_a_schema_comes_from_the_signature_and_the_docstring():
    def move(to: Point, schema: Literal["a", "b"] = "a", title=None):
        """Go there.

        :param to: The place.
        """

    assert Tool(add).schema["function"] == {
        "name": "add",
        "description": "Add two numbers.",
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"description": "The first.", "type": "integer"},
                "b": {"description": "The second.", "type": "integer"},
            },
            "required": ["a", "b"],
        },
    }
    parameters = Tool(move).schema["function"]["parameters"]
    assert (parameters["required"], parameters["properties"]["schema"]["enum"]) == (["to"], ["a", "b"])
    assert Tool(move).arguments({"to": {"x": "1.5"}}) == {"to": Point(1.5), "schema": "a", "title": None}


@pytest.mark.parametrize(
    ("written", "told"),
    [
        ('<tool_call>{"name": "add", "arguments": {"a": 2,</tool_call>', "cannot be read"),
        ("<tool_call>[]</tool_call>", "must be an object"),
        ('<tool_call>{"name": "add", "arguments": [2, 3]}</tool_call>', "must be an object"),
        ('<tool_call>{"name": "add", "arguments": {"a": NaN, "b": "\\ud800"}}</tool_call>', "cannot be read"),
        ("<tool_call>" + "[" * 3000, "cannot be read"),
        (call("sub", a=1), "no tool 'sub', only add"),
        (call("add", a=1), "b: Field required"),
        (call("add", a="two", b=1), "a: Input should be a valid integer"),
        (call("add", a=1, b=1, c=1), "c: Extra inputs"),
    ],
    ids=range(9),
)
async def test_a_malformed_call_is_counted_and_the_model_is_told(written, told):
    rollout = await played([written, ADD, "5"], tools=[add])
    first, second = results_of(rollout)
    assert (first.startswith("Error: "), told in first, second) == (True, True, "5")
    assert (rollout.episode.counts["malformed_calls"], len(rollout.segments)) == (1, 1)
    assert first in text_of(rollout.segments[0])


async def test_a_call_inside_the_reasoning_is_not_made():
    assert results_of(await played([f"<think>{ADD}</think>5"], tools=[add])) == []


def test_tools_that_raise_hang_or_flood_give_results_and_the_rollout_goes_on():
    spinning = threading.Event()

    def fail():
        raise TimeoutError("of its own")

    def leave():
        sys.exit(3)

    def spin():
        try:
            while True:
                time.sleep(0.01)
        finally:
            spinning.set()

    async def wait():
        await asyncio.Event().wait()

    async def block():
        time.sleep(1.5)

    async def flood():
        return {"text": "x" * 100_000}

    tools = [fail, leave, spin, wait, block, flood]
    rollout = run_blocking(played(["".join(call(each.__name__) for each in tools), "5"], tools=tools, tool_timeout=0.2))
    *errors, long = results_of(rollout)
    late = [f"Error: {name} gave no result within 0.2 s" for name in ("spin", "wait", "block")]
    assert errors == ["Error: TimeoutError: of its own", "Error: SystemExit: 3", *late]
    assert (len(long) < 8100, "characters left out" in long, spinning.is_set()) == (True, True, True)
    assert [rollout.episode.counts[name] for name in ("tool_calls", "tool_errors", "tool_timeouts")] == [6, 2, 3]


class Counter:
    """In the form that TRL takes, with a database that only one thread may use."""

    def __init__(self, events, fault=None):
        self._events, self._fault, self._base = events, fault, sqlite3.connect(":memory:")
        self._note("made")

    def reset(self, label, **row):
        self.count, self._label = 0, label
        self._note("reset")
        return " Count up."

    def increment(self, step: int) -> int:
        """Add to the count."""
        self.count = self._base.execute("select ? + ?", (self.count, step)).fetchone()[0]
        self._note("increment")
        return self.count

    @property
    def is_done(self):
        return self.count == self._label

    def get_reward(self):
        self._note("get_reward")
        return float(self.is_done)

    async def close(self):
        self._note("close")

    def _note(self, event):
        self._events.append(event)
        if self._fault == event and "close" in self._events:
            raise OSError(event)
        while self._fault == f"slow {event}" and "close" in self._events:
            time.sleep(0.01)


async def counted(fault=None, **settings):
    events, replies = [], [call("increment", step=2), call("increment", step=3), "done"]
    rollout = await played(replies, environment=Counter, options={"events": events, "fault": fault}, **settings)
    assert events[:2] == ["made", "close"]  # to see its methods
    return rollout, events[2:]


async def test_an_environment_is_reset_used_scored_and_closed():
    rollout, events = await counted()
    assert events == ["made", "reset", "increment", "increment", "get_reward", "close"]
    assert (results_of(rollout), rollout.episode.reward.score) == (["2", "5"], 1)
    assert {name: rollout.episode.state[name] for name in ("count", "is_done")} == {"count": 5, "is_done": True}
    text = text_of(rollout.segments[0])
    assert ("What is 2 + 3? Count up." in text, '"close"' in text, "get_reward" in text) == (True, False, False)


@pytest.mark.parametrize("fault", ["reset", "get_reward", "slow reset", "slow get_reward"])
def test_an_environment_that_fails_is_a_failure_and_is_closed(fault):
    rollout, events = run_blocking(counted(fault, environment_timeout=0.3))
    assert ("agent.environment_timeout" if "slow" in fault else f"OSError: {fault}") in rollout.error
    assert events[-2:] == [fault.removeprefix("slow "), "close"]


async def test_an_environment_is_scored_at_the_limit():
    rollout, events = await counted(max_turns=1)
    assert (rollout.episode.reward.score, rollout.finish_reason, events[-1]) == (0, "length", "close")


async def test_an_environment_is_closed_when_its_rollout_is_cancelled_again_and_again():
    events, asked = [], asyncio.Event()

    async def never(request):
        asked.set()
        await asyncio.Event().wait()

    task = asyncio.create_task(played(never, environment=Counter, options={"events": events}))
    await asked.wait()
    while not task.done():
        task.cancel()
        await asyncio.sleep(0)
    assert events[2:] == ["made", "reset", "close"]


async def test_rows_choose_their_environment_and_cannot_change_each_others_columns():
    class Eater:
        def reset(self, items):
            items.clear()

    prompt = replace(PROMPT, columns={"environment": "eat", "items": [1]})
    assert (await played(["a"], prompt=prompt, environment={"eat": Eater})).error is None
    assert prompt.columns["items"] == [1]
    with pytest.raises(InputError, match=r"has the environment 'eat', and agent\.environment has only 'other'"):
        await played(["a"], prompt=prompt, environment={"other": Eater})
    with pytest.raises(InputError, match="reset has an argument 'items', and row:1 has no such column"):
        await played(["a"], environment=Eater)


async def test_what_an_agent_returns_is_its_reward_or_its_response():
    async def ended(result):
        def agent(prompt, policy):
            asyncio.run(policy.use_tools(prompt.messages, [add]))
            return result

        return await played([ADD, "five"], name=agent)

    assert (await ended({"score": 0.5, "steps": 2})).episode.reward.parts == {"steps": 2}
    assert [(await ended(result)).response for result in (None, "5")] == ["five", "5"]
    for wrong in (float("nan"), [1], {"reward": 1}):
        assert "An agent returns None, the response as text, or a reward" in (await ended(wrong)).error


@pytest.mark.parametrize("error", [KeyError("mine"), SystemExit(2), asyncio.CancelledError(), TimeoutError("mine")])
async def test_whatever_an_agent_raises_is_its_failure(error):
    async def agent(prompt, policy):
        await policy.chat(prompt.messages)
        raise error

    rollout = await played(["a"], name=agent)
    assert (type(error).__name__ in rollout.error, rollout.finish_reason) == (True, "abort")


async def test_an_agent_that_never_asks_the_policy_is_a_failure():
    assert "without a reply from the policy" in (await played(["a"], name=lambda prompt, policy: 1.0)).error


def untyped(connection: sqlite3.Connection):
    pass


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": lambda prompt: 0}, r"lambda\(prompt\) does not fit.*`async def run\(prompt, policy"),
        ({"name": lambda prompt, policy: 0, "options": {"depth": 2}}, "unexpected keyword argument 'depth'"),
        ({"tools": [lambda: 0]}, "needs a name"),
        ({"tools": [add, add]}, "Two tools are called add"),
        ({"tools": [untyped]}, "tool untyped must have types that JSON can hold"),
        ({"environment": object}, r"must have `def reset\(self, \*\*row\)`"),
        ({"environment": Counter}, "missing a required argument: 'events'"),
        ({"environment": Counter, "options": {"events": None}}, "(?s)Counter cannot be made.*AttributeError"),
        ({"command": ["python agent.py"]}, "no program that can be run"),
    ],
)
async def test_a_plugin_of_the_wrong_shape_is_refused_at_the_start(settings, message):
    with pytest.raises(InputError, match=message):
        await load_program(AgentConfig(**settings))


def test_an_environment_keeps_its_thread_through_a_tool_that_is_a_little_late():
    class Stuck(Counter):
        def spin(self):
            time.sleep(0.3)

    replies = [call("spin"), call("increment", step=5), "done"]
    rollout = run_blocking(played(replies, environment=Stuck, options={"events": []}, tool_timeout=0.1))
    assert (results_of(rollout)[1], rollout.episode.reward.score) == ("5", 1)
    assert not [name for name in rollout.episode.state if name.startswith("_")]


async def test_a_tool_that_asks_the_policy_is_not_late_for_waiting():
    generate = scripted(chat_of(), [call("ask"), "inner", "outer"])

    async def slowly(request):
        await asyncio.sleep(0.4 * (request.id == "0.0/1"))
        return await generate(request)

    async def agent(prompt, policy):
        async def ask():
            return (await policy.chat([{"role": "user", "content": "aside"}])).content

        await policy.use_tools(prompt.messages, [ask])

    assert results_of(await played(slowly, name=agent, tool_timeout=0.2)) == ["inner"]


async def test_odd_tools_neither_change_the_history_nor_end_the_rollout(caplog):
    def median(numbers, **others):
        numbers.sort()
        yield from (numbers[1], others)

    def picture():
        return [{"type": "image", "image": b"none"}]

    rollout = await played(
        [call("median", numbers=[3, 1, 2], a=1), *[call("picture")] * 2, "2"], tools=[median, picture]
    )
    assert (len(rollout.segments), results_of(rollout)[0]) == (1, '[2, {"a": 1}]')
    assert rollout.episode.conversations[0][1]["tool_calls"][0]["function"]["arguments"]["numbers"] == [3, 1, 2]
    assert (rollout.episode.counts["tool_errors"], caplog.text.count("The tool picture gave")) == (2, 1)


async def test_a_tools_parts_share_the_limit_on_its_result():
    def pages():
        return [{"type": "text", "text": "x" * 1000}] * 5000

    (result,) = results_of(await played([call("pages"), "5"], tools=[pages]))
    assert (len(result) < 8100, "characters left out" in result) == (True, True)


async def test_a_huge_exception_is_cut():
    def agent(prompt, policy):
        raise KeyError("x" * 5_000_000)

    error = (await played(["a"], name=agent)).error
    assert (len(error) < 8100, "characters left out" in error, "KeyError" in error) == (True, True, True)


def raising(name, wrapped=False):
    async def agent(prompt, policy):
        await policy.chat(prompt.messages)
        error = type(name, (Exception,), {})("of the framework")
        raise ExceptionGroup("tasks", [error]) if wrapped else error

    return agent


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("name", ["MaxTurnsExceeded", "GraphRecursionError", "UsageLimitExceeded"])
async def test_a_frameworks_own_limit_is_a_truncation(name, wrapped):
    rollout = await played(["a"], name=raising(name, wrapped))
    assert (rollout.error, rollout.finish_reason, rollout.episode.counts.get("limited")) == (None, "length", 1)


async def test_output_that_a_framework_cannot_use_scores_0_unless_the_config_says_otherwise():
    for on_error, score in (({}, 0), ({"ModelBehaviorError": -1}, -1)):
        rollout = await played(["a"], name=raising("ModelBehaviorError"), on_error=on_error)
        assert rollout.error is None
        assert (rollout.episode.reward.score, rollout.episode.reward.parts["raised"]) == (score, "ModelBehaviorError")


async def test_an_exception_that_blames_the_model_can_be_scored(caplog):
    async def agent(prompt, policy):
        await policy.chat(prompt.messages)
        raise KeyError("no such tool")

    reward = (await played(["a"], name=agent, on_error={"LookupError": -1})).episode.reward
    assert (reward.score, reward.parts) == (-1, {"accuracy": 0, "raised": "KeyError"})
    assert (await played(["a"], name=agent, on_error={"KeyEror": -1})).error
    assert caplog.messages == ["agent.on_error has no score for KeyError, only for KeyEror."]


def test_environments_whose_tools_wait_overlap_and_each_keeps_one_thread():
    meeting, fetched = threading.Barrier(3), []

    class Remote(Counter):
        def fetch(self):
            fetched.append(self)
            if len(fetched) == 1:
                time.sleep(0.5)
            else:
                meeting.wait(5)
            return self.increment(5)

    async def generate(request):
        return await scripted(chat_of(), ["done" if request.id.endswith("/1") else call("fetch")])(request)

    async def four():
        return await asyncio.gather(*(played(generate, environment=Remote, options={"events": []}) for _ in range(4)))

    assert [results_of(rollout) for rollout in run_blocking(four())] == [["5"]] * 4
    assert len(fetched) == 4
