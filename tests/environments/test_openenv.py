"""Servers made with OpenEnv itself. Faulty ones are in tests/agents/test_openenv.py."""

import asyncio
from dataclasses import replace

import pytest

import rollwright
from tests.agents.rig import PROMPT, results_of
from tests.conftest import rows_of
from tests.environments.rig import call, player, serving, tiny_run

pytestmark = pytest.mark.environments


@pytest.fixture(scope="module")
def walk():
    with serving("games.py", "walk") as (url, _):
        yield url


async def own_clients_reward(url, actions, **reset):
    from openenv import GenericEnvClient

    await asyncio.sleep(0.5)  # for the server to free its one session
    async with GenericEnvClient(base_url=url) as client:
        await client.reset(**reset)
        return sum([(await client.step(action)).reward for action in actions])


async def test_the_reward_is_that_of_the_librarys_own_client(walk):
    prompt = replace(PROMPT, columns={"reset": {"distance": 1}})
    async with player(environment=f"openenv:{walk}") as play:
        rollouts = await asyncio.gather(*(play(["y", "z", '{"move": "x"}', "x"], prompt) for _ in range(5)))
    theirs = await own_clients_reward(walk, [{"move": each} for each in "yxx"], distance=1)
    for rollout in rollouts:
        assert rollout.episode.reward.parts["environment"] == theirs == 0.5
        assert rollout.episode.reward.score == theirs - 1  # for "z", which the server never saw
        assert rollout.episode.counts["malformed_calls"] == 1 and len(rollout.segments) == 1


async def test_an_environments_tools_are_shown_and_called():
    with serving("games.py", "bell") as (url, _):
        async with player(environment=f"openenv:{url}") as play:
            rollout = await play([call("ring", '{"times": 2}'), call("ring", '{"times": "often"}'), "Done."])
        theirs = await own_clients_reward(url, [{"type": "call_tool", "tool_name": "ring", "arguments": {"times": 2}}])
    assert rollout.episode.reward.score == theirs == 0.5
    rung, refused = results_of(rollout)
    assert rung == "dingding" and "wrong arguments for ring" in refused


def test_it_trains(walk, tmp_path):
    agent = {"environment": f"openenv:{walk}", "max_turn_tokens": 1, "invalid_action_reward": -0.5}
    rollwright.train(**tiny_run(tmp_path), data=["Walk.", "Go."], agent=agent)
    steps = rows_of(tmp_path / "run/metrics.jsonl")
    assert len(steps) == 2 and any(step["reward/parts/steps"] for step in steps)
    assert all(step["reward/failures"] == 0 and step["mismatch/max_abs"] < 5e-4 for step in steps)
