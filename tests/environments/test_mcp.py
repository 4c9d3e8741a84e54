"""Tools of MCP servers."""

import shlex
import sys

import pytest

from rollwright.contracts.agents import scripted
from rollwright.core.errors import InputError
from tests.agents.rig import ADD, chat_of, results_of, text_of
from tests.environments.rig import PACKAGES, call, player, serving

pytestmark = pytest.mark.environments
COMMAND = f"mcp:{shlex.join([sys.executable, str(PACKAGES / 'adder.py')])}"


def misbehave(how):
    return call("misbehave", f'{{"how": "{how}"}}')


def double(number: int) -> int:
    """Double a number."""
    return 2 * number


async def test_each_rollout_has_its_own_process_beside_plain_tools():
    replies = [ADD, call("double", '{"number": 5}'), ADD, call("add", '{"a": 1}'), misbehave("raise"), "Done."]
    async with player(tools=[COMMAND, double]) as play:
        for _ in range(2):
            rollout = await play(replies)
            *good, wrong, raised = results_of(rollout)
            assert good == ["5 is sum 1", "10", "5 is sum 2"]
            assert "'b' is a required property" in wrong and "not today" in raised
            assert rollout.episode.counts["tool_errors"] == rollout.episode.counts["malformed_calls"] == 1
            assert "Add two numbers." in text_of(rollout.segments[0])


async def test_a_death_costs_the_rollout_and_a_late_tool_is_counted():
    async with player(tools=[COMMAND], tool_timeout=1) as play:
        died, late = await play([misbehave("die"), "Done."]), await play([misbehave("hang"), "Done."])
    assert "The MCP server" in died.error and "closed" in died.error
    assert late.error is None and late.episode.counts["tool_timeouts"] == 1


async def test_a_server_on_this_machine_is_not_reached_through_the_users_proxy(dead_proxy):
    with serving("adder.py") as (url, _):
        async with player(tools=[f"mcp:{url}/mcp"]) as play:
            assert results_of(await play([ADD, "Done."])) == ["5 is sum 1"]


async def test_a_server_is_reached_by_its_address_until_it_dies():
    with serving("adder.py") as (url, process):

        async def kill_it(request):
            process.kill()
            return await scripted(chat_of(), [ADD])(request)

        async with player(tools=[f"mcp:{url}/mcp"]) as play:
            assert results_of(await play([ADD, "Done."])) == ["5 is sum 1"]
            for rollout in await play(kill_it), await play([ADD, "Done."]):
                assert f"The MCP server {url}/mcp failed" in rollout.error


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("raise SystemExit('no licence')", "no licence"),
        ("import time; print('nonsense', flush=True); time.sleep(600)", "agent.environment_timeout"),
    ],
)
async def test_a_program_that_is_no_server_is_refused_at_the_start(code, message):
    with pytest.raises(InputError, match=message):
        async with player(tools=[f"mcp:{shlex.join([sys.executable, '-c', code])}"], environment_timeout=3):
            pass
