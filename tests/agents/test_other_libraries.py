"""The settings for verifiers, OpenEnv and MCP, which are read without those libraries."""

import sys

import pytest

from rollwright.agents.config import AgentConfig
from rollwright.agents.programs import load_program
from rollwright.config.reading import read_config
from rollwright.core.errors import InputError


def test_a_verifiers_path_brings_its_agent_and_its_reward():
    config = read_config({"model": "m", "data": {"path": "verifiers:gsm8k", "task_options": {"size": 3}}}, {})
    assert config.data.path == config.agent.environment == "verifiers:gsm8k"
    assert config.agent.options == {"size": 3} and config.agent_must_reward


def test_the_environment_gets_its_task_options_also_when_it_is_named_twice():
    data = {"path": "verifiers:gsm8k", "task_options": {"size": 3}}
    config = read_config({"model": "m", "data": data, "agent": {"environment": "verifiers:gsm8k"}}, {})
    assert config.agent.options == {"size": 3}


def test_an_mcp_command_finds_its_script_beside_the_config(tmp_path):
    (tmp_path / "server.py").touch()
    (tmp_path / "config.toml").write_text('agent.tools = ["mcp:python server.py", "mcp:http://127.0.0.1:1/mcp"]')
    config = read_config(tmp_path / "config.toml", {"model": "m", "data": "d", "reward": "math"})
    assert config.agent.tools == (f"mcp:python {tmp_path}/server.py", "mcp:http://127.0.0.1:1/mcp")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"agent.environment": "openenv:127.0.0.1:1"}, "must be like http://"),
        ({"agent.environment": "openenv:http://me:word@127.0.0.1:1"}, "no password or query"),
        ({"agent.environment": {"a": "openenv:http://127.0.0.1:1"}}, "only classes"),
        ({"agent.environment": "openenv:http://127.0.0.1:1", "agent.tools": ["t.py:f"]}, "cannot be added"),
        ({"agent.environment": "game.py:Guess", "agent.invalid_action_reward": -1}, "of OpenEnv"),
        ({"agent.tools": ["mcp:"]}, "an address or a command"),
        ({"agent.tools": ["mcp:search --api-key made-up-1234"]}, "by a variable in agent.env"),
        ({"data": "verifiers:gsm8k", "data.system_prompt": "Be brief."}, "writes its own prompts"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        read_config({"model": "m", "data": "d", "reward": "math"}, settings)


@pytest.mark.parametrize(
    ("extra", "agent"), [("verifiers", {"environment": "verifiers:a"}), ("mcp", {"tools": ["mcp:a"]})]
)
async def test_a_missing_extra_is_named_with_its_pip_command(extra, agent, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(InputError, match=rf'pip install "\.\[{extra}\]"'):
        await load_program(AgentConfig(**agent))
