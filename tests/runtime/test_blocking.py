"""Code that blocks ends at its deadline, or stops the run with a checkpoint and its name, in every kind of plugin."""

import asyncio
import os
import re
import signal
import time

import pytest

import rollwright
from rollwright.agents import programs
from rollwright.core.errors import RunError
from rollwright.runtime import dispatcher
from rollwright.runtime.event_loop import run_blocking
from tests.agents.rig import played, results_of
from tests.contracts.test_plugins import Plain
from tests.rewards.conftest import grade, scores

LIMIT = 0.1
CALL = '<tool_call>{"name": "stuck", "arguments": {}}</tool_call>'


def sleep():
    time.sleep(60)


def regex():
    re.match("(a+)+$", "a" * 40 + "!")


def plain(block):
    def stuck(first=None, second=None):
        block()

    return stuck


def after_an_await(block):
    async def stuck(first=None, second=None):
        await asyncio.sleep(0)
        block()

    return stuck


def reward(stuck, _):
    for error in scores(run_blocking(grade({"name": stuck, "timeout": LIMIT}, "a", "b"))):
        assert error == "The reward stuck took more than 0.1 s (reward.timeout)."


def tool(stuck, _):
    rollout = run_blocking(played([CALL, "5"], tools=[stuck], tool_timeout=LIMIT))
    assert results_of(rollout) == ["Error: stuck gave no result within 0.1 s"]


def environment(stuck, _):
    rollout = run_blocking(played(["5"], environment=type("Stuck", (), {"reset": stuck}), environment_timeout=LIMIT))
    assert rollout.error == "The environment's stuck took more than 0.1 s (agent.environment_timeout)."


def agent(stuck, _):
    with pytest.raises(TimeoutError):  # as rollout.timeout cancels it
        run_blocking(asyncio.wait_for(played(["5"], name=stuck), LIMIT))


def in_a_run(section, key, timeout_key="timeout"):
    def kind(stuck, settings):
        settings[section] = settings.get(section, {}) | {key: stuck, timeout_key: LIMIT}
        with pytest.raises(RunError, match=rf"stuck took more than 0\.1 s \({section}\.{timeout_key}\)"):
            rollwright.train(settings)
        assert_saved(settings)

    kind.__name__ = key
    return kind


def assert_saved(settings):
    assert (settings["out"] / "checkpoints" / "step-1").is_dir()


MAY_BE_ASYNC = [reward, tool, environment, agent, in_a_run("callbacks", "on_step")]
WAYS = [(plain, sleep), (plain, regex), (after_an_await, sleep), (after_an_await, regex)]
FREEZES = [(environment, plain, regex), (agent, plain, regex)]
"""These run on threads of their own, so they are the watchdog's, which test_executor.py tries."""


@pytest.mark.parametrize(
    ("kind", "form", "block"), [(kind, *way) for kind in MAY_BE_ASYNC for way in WAYS if (kind, *way) not in FREEZES]
)
def test_a_plugin_that_blocks_ends_at_its_deadline(kind, form, block, run_settings, monkeypatch):
    monkeypatch.setattr(programs, "_CLEANUP_SECONDS", LIMIT)
    began = time.monotonic()
    kind(form(block), run_settings)
    assert time.monotonic() - began < 25


def in_step_2(key, block, settings):
    """Return a filter, an advantage or a loss, none of which may be async, that works until a step has been learned."""
    steps = []
    settings["callbacks"] = {"on_step": lambda step: steps.append(step)}

    def then(result):
        return block() if steps else result

    return {
        "filter": lambda group: then(True),
        "advantage": lambda scores: then([1.0, -1.0] * (len(scores) // 2)),
        "loss": lambda logprobs, advantages: then(-logprobs * advantages),
    }[key]


@pytest.mark.parametrize("block", [sleep, regex])
@pytest.mark.parametrize(
    "where", [("rollout", "filter", "filter_timeout"), ("algorithm", "advantage"), ("algorithm", "loss")], ids=str
)
def test_a_function_of_the_algorithm_that_blocks_stops_the_run_with_a_checkpoint(where, block, run_settings):
    stuck = in_step_2(where[1], block, run_settings)
    stuck.__name__ = "stuck"
    in_a_run(*where)(stuck, run_settings)


@pytest.mark.parametrize("kind", ["reward", "filter"])
def test_sigterm_saves_and_stops_while_a_function_holds_the_interpreter(kind, run_settings, monkeypatch):
    def signal_and_block():
        os.kill(os.getpid(), signal.SIGTERM)
        regex()

    monkeypatch.setattr(dispatcher, "STOP_SECONDS", LIMIT)
    stuck = in_step_2("filter", signal_and_block, run_settings)
    if kind == "reward":
        run_settings["reward"] = lambda response: stuck(None) * len(response)
    else:
        run_settings["rollout"]["filter"] = stuck
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        rollwright.train(run_settings)
    assert time.monotonic() - began < 25
    assert_saved(run_settings)


def test_an_engine_that_blocks_stops_the_run_with_a_checkpoint(run_settings):
    stuck = in_step_2("filter", regex, run_settings)

    class Stuck(Plain):
        async def generate(self, request):
            stuck(None)
            return await super().generate(request)

    rollout = {"prompts_per_step": 1, "max_new_tokens": 1, "timeout": 1, "retries": 0}
    with pytest.raises(RunError, match=r"more than 1 s \(rollout\.timeout\)"):
        rollwright.train(run_settings, engine={"kind": Stuck}, rollout=rollout)
    assert_saved(run_settings)


def test_an_engine_that_blocks_in_the_first_probe_is_named(run_settings):
    class Stuck(Plain):
        async def generate(self, request):
            regex()

    with pytest.raises(RunError, match=r"engine Stuck took more than 2 s \(engine\.timeout\)"):
        rollwright.train(run_settings, engine={"kind": Stuck, "timeout": 2})
