"""Choose the agent that a config names. Three kinds are here: tools, a user's function, and a command."""

import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rollwright.agents.config import MCP_PREFIX, OPENENV_PREFIX, AgentConfig, has_prefix
from rollwright.agents.environments import EnvironmentInstance, offered_to_reset
from rollwright.agents.mcp_tools import McpServer
from rollwright.agents.messages import LimitReached
from rollwright.agents.openenv import OpenEnvProgram
from rollwright.agents.policy import Policy
from rollwright.agents.program import Ending, Program, joined
from rollwright.agents.server_tools import ServerTool
from rollwright.agents.session import Session
from rollwright.agents.tools import Tool, by_name, use_tools
from rollwright.agents.verifiers.program import VerifiersProgram
from rollwright.core.errors import CallFailed, InputError, suggest
from rollwright.core.prompts import Prompt, Schemas
from rollwright.data import columns
from rollwright.data.columns import fill, places_in
from rollwright.data.config import VERIFIERS_PREFIX
from rollwright.data.equality import TaskColumns
from rollwright.runtime.executor import Executor, Limits
from rollwright.runtime.plugins import Parameters, code_fingerprint, load_plugin, name_of, require_signature

_SCRIPTS = (".py", ".sh", ".js", ".mjs", ".ts")
_CLEANUP_SECONDS = 30.0
"""How long a cancelled agent has to run its `finally` blocks."""


async def load_program(config: AgentConfig) -> Program:
    variables = config.variables()
    if config.name is not None:
        return _Function(config.name, config.options)
    if config.command:
        return _Command(config.command, variables.get("PATH"))
    if has_prefix(config.environment, VERIFIERS_PREFIX):
        return VerifiersProgram(config)
    program = OpenEnvProgram(config) if has_prefix(config.environment, OPENENV_PREFIX) else _Tools(config)
    await program.inspect()
    return program


class _Function(Program):
    may_reward = True
    takes_begun_turn = True
    task_columns = TaskColumns(reads_any=True)

    def __init__(self, choice: str | Callable[..., Any], options: Mapping[str, Any]) -> None:
        # rollout.timeout cancels it, since only the producer knows when the engine is paused.
        self._executor = Executor(choice, "agent", Limits(None, grace=_CLEANUP_SECONDS, may_use_main=False))
        function = self._executor.function
        self._options = options
        self._by_name = {"prompt", "policy"} <= Parameters(function).named.keys()
        args, kwargs = self._arguments(None, None)
        require_signature(function, "agent", "async def run(prompt, policy, **agent.options)", *args, **kwargs)
        self.description = name_of(function)
        self.fingerprint = code_fingerprint(function)
        self.own_code = [function]

    def schemas(self, prompt: Prompt) -> Schemas:
        return prompt.tools

    async def __call__(self, prompt: Prompt, policy: Policy, session: Session) -> Ending:
        args, kwargs = self._arguments(_own_copy(prompt), policy)
        return Ending(await self._executor.call(*args, **kwargs))

    def _arguments(self, prompt: Prompt | None, policy: Policy | None) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        if self._by_name:
            return (), {"prompt": prompt, "policy": policy, **self._options}
        return (prompt, policy), self._options


class _Command(Program):
    def __init__(self, command: tuple[str, ...], search_path: str | None) -> None:
        if shutil.which(command[0], path=search_path) is None:
            raise InputError(
                f"agent.command begins with {command[0]!r}, which is no program that can be run. "
                "Give the program and each of its arguments as an item of its own."
            )
        self._command, self.description, self.fingerprint = command, " ".join(command), "a command"
        scripts = [path for path in map(Path, command) if path.is_absolute() and path.suffix in _SCRIPTS]
        self.own_code = [path.read_bytes() for path in scripts if path.is_file()]
        self._columns = {name for word in command for name in places_in(word)} - {"prompt"}
        self.task_columns = TaskColumns(tuple(sorted(self._columns)))

    def check(self, prompt: Prompt) -> None:
        for name in self._columns:
            columns.require(prompt.columns, name, prompt.id)

    async def __call__(self, prompt: Prompt, policy: Policy, session: Session) -> Ending:
        said = next((each["content"] for each in reversed(prompt.messages) if each["role"] == "user"), "")
        text = said if isinstance(said, str) else "".join(part.get("text", "") for part in said)
        values = {name: columns.require(prompt.columns, name, prompt.id) for name in self._columns} | {"prompt": text}
        await policy.run_command([fill(word, values.get) for word in self._command], stdin=text)
        return Ending()


class _Tools(Program):
    """The model calls tools until it answers: functions, those of MCP servers, and an environment's methods."""

    uses_endpoint = False

    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        load = partial(load_plugin, modules={})  # so that functions of one file share its globals
        chosen: Any = config.environment if isinstance(config.environment, dict) else {None: config.environment}
        self._environments = {key: load(each, "environment") for key, each in chosen.items() if each is not None}
        functions = [load(each, "tool") for each in config.tools if not has_prefix(each, MCP_PREFIX)]
        self._servers = [McpServer(str(each), config) for each in config.tools if has_prefix(each, MCP_PREFIX)]
        self._functions = list(map(Tool, functions))
        self._tools = by_name(self._functions)
        self._schemas: dict[str | None, Schemas] = {None: [tool.schema for tool in self._tools.values()]}
        self._needs: dict[str | None, list[str]] = {}
        self.may_reward = bool(self._environments)
        self.takes_begun_turn = not self._environments  # what `reset` returns is added to the last message
        self.description = ", ".join(self._tools)
        self.fingerprint = " ".join(map(code_fingerprint, functions))
        self.own_code = [*functions, *self._environments.values()]

    async def inspect(self) -> None:
        """Ask each server for its tools, and make one of each environment to see its methods."""
        if self._servers:
            try:
                async with AsyncExitStack() as cleanup:
                    self._tools = await self._connect(cleanup)
            except CallFailed as error:
                raise InputError(str(error)) from None
            self._schemas[None] = [tool.schema for tool in self._tools.values()]
            self.description = ", ".join(self._tools)
            self.fingerprint += " " + hashlib.sha256(json.dumps(self._schemas[None]).encode()).hexdigest()[:12]
        for key, factory in self._environments.items():
            require_signature(factory, "environment", "Environment(**agent.options)", **self._config.options)
            try:
                async with EnvironmentInstance(factory, self._config) as opened:
                    self._record(key, opened)
            except CallFailed as error:
                if isinstance(error.__cause__, InputError):
                    raise error.__cause__ from None
                raise InputError(f"The environment {name_of(factory)} cannot be made. {error}") from None

    def check(self, prompt: Prompt) -> None:
        offered = offered_to_reset(prompt)
        if missing := [name for name in self._needs.get(self._key(prompt), ()) if name not in offered]:
            raise InputError(
                f"The environment's reset has an argument {missing[0]!r}, and {prompt.id} has no such column, only "
                f"{columns.listed(offered)}.{suggest(missing[0], map(str, offered))}"
            )

    def schemas(self, prompt: Prompt) -> Schemas:
        return self._schemas[self._key(prompt)]

    async def __call__(self, prompt: Prompt, policy: Policy, session: Session) -> Ending:
        async with AsyncExitStack() as cleanup:
            return await self._play(prompt, session, await self._connect(cleanup))

    async def _connect(self, cleanup: AsyncExitStack) -> dict[str, Tool | ServerTool]:
        """Return the functions, and the tools of a new session with each server."""
        tools: list[Tool | ServerTool] = [*self._functions]
        for server in self._servers:
            tools += await cleanup.enter_async_context(server.connected())
        return by_name(tools)

    async def _play(self, prompt: Prompt, session: Session, tools: dict[str, Tool | ServerTool]) -> Ending:
        messages = prompt.messages
        if not self._environments:
            await use_tools(session, messages, tools)
            return Ending()
        async with EnvironmentInstance(self._environments[self._key(prompt)], self._config) as opened:
            if observation := await opened.reset(_own_copy(prompt)):
                messages[-1]["content"] = joined(messages[-1]["content"], observation)
            try:
                await use_tools(session, messages, tools | by_name(opened.tools))
            except LimitReached:
                if not session.has_replies:
                    raise
            reward = await opened.reward()
            if not isinstance(reward, Mapping | None):
                reward = {"score": reward}
            return Ending(reward, await opened.state())

    def _record(self, key: str | None, opened: EnvironmentInstance) -> None:
        opened.require_shape()
        name = type(opened.instance).__name__
        tools = by_name([*self._tools.values(), *opened.tools])
        self._schemas[key] = [tool.schema for tool in tools.values()]
        reset, known = Parameters(opened.instance.reset), self.task_columns or TaskColumns()
        self._needs[key] = reset.required
        named = {*known.named, *reset.named, *(() if key is None else ("environment",))} - {"prompt"}
        self.task_columns = TaskColumns(tuple(sorted(named)), known.reads_any or reset.takes_all)
        self.may_reward &= hasattr(opened.instance, "get_reward")
        own = ", ".join(each for each in tools if each not in self._tools)
        self.description = "; ".join(filter(None, (self.description, f"{name} with {own or 'no tools'}")))
        methods = [
            opened.instance.reset,
            getattr(opened.instance, "get_reward", None),
            *(tool.run for tool in opened.tools),
        ]
        self.fingerprint += " " + " ".join(code_fingerprint(each) for each in methods if each is not None)

    def _key(self, prompt: Prompt) -> str | None:
        if not self._environments or None in self._environments:
            return None
        name = columns.require(prompt.columns, "environment", prompt.id)
        if not isinstance(name, str) or name not in self._environments:
            known = ", ".join(map(repr, self._environments))
            raise InputError(f"{prompt.id} has the environment {name!r:.80}, and agent.environment has only {known}.")
        return name


def _own_copy(prompt: Prompt) -> Prompt:
    """Copy a row's lists and dicts, since a group's rollouts share the row and an environment may change it."""

    def copied(value: Any) -> Any:
        if type(value) is dict:
            return {key: copied(each) for key, each in value.items()}
        return list(map(copied, value)) if type(value) is list else value

    return replace(
        prompt, content=copied(prompt.content), label=copied(prompt.label), columns=copied(dict(prompt.columns))
    )
