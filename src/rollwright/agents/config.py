"""The [agent] section."""

import os
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from rollwright.agents.commands import ENDPOINT_VARIABLES
from rollwright.core.errors import InputError
from rollwright.core.redaction import HIDDEN, masked
from rollwright.core.section import Function, MayChange, Section
from rollwright.data.config import VERIFIERS_PREFIX

OPENENV_PREFIX = "openenv:"
MCP_PREFIX = "mcp:"


def has_prefix(value: object, prefix: str | tuple[str, ...]) -> bool:
    return isinstance(value, str) and value.startswith(prefix)


class AgentConfig(Section):
    """Rollouts of [several turns](agents.md). Without this section, a rollout is one response."""

    tools: tuple[Function, ...] = ()
    """Functions that the model may call, each as `file.py:function` or `package.module:function`, and MCP servers,
    as `mcp:URL` or `mcp:COMMAND`. From Python, also callables."""
    environment: dict[str, Function] | Function | None = None
    """A class, of which each rollout gets an instance whose methods are tools. Or a table of them, by the values of
    the rows' `environment` column. Or [another library's](environments.md): `openenv:URL`, or `verifiers:NAME`, which
    such a `data.path` implies."""
    name: Function | None = None
    """Instead of those: your own agent, `async def run(prompt, policy)`."""
    command: tuple[str, ...] = ()
    """Instead of those: a program and its arguments, to run for each rollout with the chat endpoint's address and key
    in its environment."""
    env: Annotated[dict[str, str | None], MayChange] = Field(default_factory=dict)
    """Variables for a command, which otherwise gets only `PATH`, the locale and the like. A list of `"NAME"`, to pass
    on the run's own, and `"NAME=value"`; or a table of values. Also for MCP and verifiers processes."""
    policy_names: Annotated[tuple[str, ...], MayChange] = ()
    """The model names that mean the policy at the chat endpoint, besides `policy`; `*` matches any text. Calls to
    other names are refused. Unset: the agent may use any one name."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for your agent, or for your environment's constructor. For OpenEnv, those of `reset`."""
    invalid_action_reward: float | None = None
    """For OpenEnv: added to the reward for each reply or call that is no valid action. Unset: -1, or 0 where the
    environment takes tool calls."""
    on_error: dict[str, float] = Field(default_factory=dict)
    """Scores for exceptions by which an agent says that the model went wrong, by their class's name, such as
    `{JSONDecodeError = 0}`. A command that exits with an error raises `CommandFailed`. Any other is a failure, bar
    [those of known frameworks](reference/agents.md#limits-and-failures)."""
    max_turns: int = Field(default=16, ge=1)
    """Replies of the model in one rollout. Together they may have `rollout.max_new_tokens`."""
    max_turn_tokens: int | None = Field(default=None, ge=1)
    """The longest reply. Unset: what the rollout has left."""
    max_result_chars: int = Field(default=8000, ge=100)
    """A tool's result is cut in its middle to so many characters."""
    history: Literal["sampled", "template"] = "sampled"
    """What the model reads of its earlier replies: the tokens that it sampled, or what the chat template makes of
    them, which may drop their reasoning and so begin a new segment."""
    tool_timeout: Annotated[float, MayChange] = Field(default=60.0, gt=0)
    """Seconds for one call of a tool."""
    environment_timeout: Annotated[float, MayChange] = Field(default=600.0, gt=0)
    """Seconds for each of an environment's constructor, `reset`, `get_reward` and `close`, and for each answer
    of an environment's server."""
    max_open: Annotated[int, MayChange] = Field(default=64, ge=1)
    """Rollouts whose environment, agent or command is open at once. The others wait."""
    listen: Annotated[str, MayChange] = Field(default="127.0.0.1", min_length=1)
    """The address of this machine that the chat endpoint listens on. Every request needs a rollout's key."""
    max_request_mb: Annotated[float, MayChange] = Field(default=32.0, gt=0)
    """The largest request that the endpoint takes."""

    @property
    def is_set(self) -> bool:
        return bool(self._kinds)

    def variables(self) -> dict[str, str]:
        """Return the variables that `env` names, with this process's values for those that it passes on."""
        for name, value in self.env.items():
            if value is None and name not in os.environ:
                raise InputError(f"agent.env names {name}, which is not set. Export it, or write {name}=VALUE.")
        return {name: os.environ[name] if value is None else value for name, value in self.env.items()}

    @property
    def _kinds(self) -> list[str]:
        return [key for key in ("name", "command", "tools", "environment") if getattr(self, key) not in (None, (), {})]

    @field_validator("env", mode="before")
    @classmethod
    def _list_as_table(cls, value: object) -> object:
        if not isinstance(value, list | tuple) or not all(isinstance(each, str) for each in value):
            return value
        entries = (each.partition("=") for each in value)
        return {name: text if equals else None for name, equals, text in entries}

    @field_validator("policy_names", mode="before")
    @classmethod
    def _one_name_as_list(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if len(kinds := self._kinds) > 1 and kinds != ["tools", "environment"]:
            raise ValueError(f"set agent.{kinds[0]} or agent.{kinds[1]}, not both")
        if self.options and self.name is None and not self.environment:
            raise ValueError("agent.options are for agent.name or agent.environment, and neither is set")
        if not kinds and (idle := [key for key, value in self if value != getattr(_DEFAULTS, key, value)]):
            raise ValueError(f"agent.{idle[0]} needs one of agent.tools, environment, name and command")
        return self

    @model_validator(mode="after")
    def _endpoint_settings_apply(self) -> Self:
        is_verifiers = has_prefix(self.environment, VERIFIERS_PREFIX)
        starts_processes = is_verifiers or any(has_prefix(each, MCP_PREFIX) for each in self.tools)
        for key in ("policy_names",) if starts_processes else ("env", "policy_names"):
            if getattr(self, key) and self.name is None and not self.command:
                raise ValueError(f"agent.{key} is for agent.name or agent.command, and neither is set")
        for name in () if starts_processes else ENDPOINT_VARIABLES:
            if name in self.env:
                raise ValueError(f"agent.env names {name}, which is the chat endpoint's. Pass yours under another name")
        return self

    @model_validator(mode="after")
    def _other_libraries(self) -> Self:
        prefixes = OPENENV_PREFIX, VERIFIERS_PREFIX
        if isinstance(self.environment, dict) and any(has_prefix(each, prefixes) for each in self.environment.values()):
            raise ValueError("a table in agent.environment takes only classes")
        if self.tools and has_prefix(self.environment, prefixes):
            raise ValueError("agent.tools cannot be added to an environment of OpenEnv or verifiers")
        if self.invalid_action_reward and not has_prefix(self.environment, OPENENV_PREFIX):
            raise ValueError("agent.invalid_action_reward is for an agent.environment of OpenEnv")
        for entry in map(str, (self.environment, *self.tools)):
            if entry.startswith((OPENENV_PREFIX, f"{MCP_PREFIX}http:", f"{MCP_PREFIX}https:")):
                url = urlsplit(entry.partition(":")[2])
                if url.scheme not in ("http", "https") or not url.hostname:
                    raise ValueError("a server's address in [agent] must be like http://127.0.0.1:8000")
                if url.username or url.password or url.query:
                    raise ValueError("a server's address in [agent] is stored, so it may have no password or query")
            elif entry.strip() == MCP_PREFIX:
                raise ValueError("mcp: in agent.tools must be followed by an address or a command")
            elif entry.startswith(MCP_PREFIX) and HIDDEN in str(masked(entry.split())):
                raise ValueError("a command in agent.tools is stored, so pass its secret by a variable in agent.env")
        return self


_DEFAULTS = AgentConfig.model_construct()
