"""What a user's agent is given of the policy."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rollwright.agents import commands, sandboxed_command
from rollwright.agents.messages import TOOL_MODES, Ask, Refused, Reply, read_tool_choice
from rollwright.agents.sandbox import Ran, Sandbox
from rollwright.agents.session import Session
from rollwright.agents.tools import Tool, by_name, use_tools
from rollwright.runtime.event_loop import start_task

T = TypeVar("T")


class Policy:
    """The model that is being trained, for one rollout. Every token that it samples here is trained."""

    def __init__(self, session: Session, origin: str, key: str) -> None:
        self._session, self._origin = session, origin
        self._run_loop = asyncio.get_running_loop()
        self._running: set[asyncio.Task[Any]] | None = set()
        self.base_url = f"{origin}/v1"
        """The chat endpoint's address, for OpenAI's clients and for Anthropic's."""
        self.api_key = key
        """This rollout's own key, which stops working when the rollout ends."""
        self.rollout_id, self.seed = session.attempt.id, session.attempt.seed

    async def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Callable[..., Any] | Mapping[str, Any]] = (),
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        schema: Mapping[str, Any] | None = None,
        tool_choice: str = "auto",
    ) -> Reply:
        """Sample one reply. `tools`, as functions or as schemas, are shown to the model and are not called.

        With a JSON `schema`, any reply but a call fits it. `tool_choice` is auto, none, required or a tool's name.
        """
        if not isinstance(schema, Mapping | None):
            raise Refused(f"schema must be a JSON schema as a dict, but is {schema!r:.80}.")
        if not isinstance(tool_choice, str):
            raise Refused(f"tool_choice must be auto, none, required or a tool's name, but is {tool_choice!r:.80}.")
        name = None if tool_choice in TOOL_MODES else tool_choice
        max_calls, must_call = read_tool_choice(tool_choice, name)
        schemas = [Tool(each).schema if callable(each) else each for each in tools]
        ask = Ask(messages, schemas, max_tokens, stop, max_calls, must_call, schema)
        return await self._on_run_loop(self._session.chat(ask))

    async def use_tools(self, messages: list[Any], tools: Sequence[Callable[..., Any]]) -> Reply:
        """Call the tools that the model asks for, until it answers without one. All is appended to `messages`."""
        return await self._on_run_loop(use_tools(self._session, messages, by_name(map(Tool, tools))))

    async def complete(self, text: str, *, max_tokens: int | None = None, stop: Sequence[str] = ()) -> Reply:
        """Continue plain text, with no chat template. To go on, pass `text + reply.text` and what you add."""
        return await self._on_run_loop(self._session.complete(text, max_tokens, stop))

    async def run_command(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        stdin: str = "",
        folder: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> str:
        """Run a program in `folder` or an empty one, and return its output.

        It gets a plain environment, the variables of `agent.env`, the endpoint's address and key, and `env`.
        """
        words, variables = commands.as_words(command), self._variables(self._origin, env)
        workdir = None if folder is None else Path(folder)
        return await self._on_run_loop(commands.run_command(words, variables, stdin, workdir))

    async def run_in_sandbox(
        self,
        sandbox: Sandbox,
        command: Sequence[str | os.PathLike[str]],
        *,
        files: Mapping[str, str | bytes] | None = None,
        stdin: str = "",
        env: Mapping[str, str] | None = None,
        collect: Sequence[str] = (),
    ) -> Ran:
        """Run a program as `sandbox.run` does, with a way to the endpoint and to nothing else.

        The result's `files` has those of the paths in `collect` that the program left as regular files.
        """
        origin = self._origin if sandbox.unsandboxed else sandboxed_command.inner_origin(self._origin)
        job = sandboxed_command.Job(sandbox, command, files or {}, stdin, self._variables(origin, env), collect)
        ran = await self._on_run_loop(sandboxed_command.run(job, self._origin, self._session.tool_limits.is_paused))
        # After a reply the model may be to blame, and a rollout that is left out would spare it a low score.
        if ran.status and not self._session.has_replies:
            raise commands.CommandFailed(f"{command[0]} ended before any reply of the model.\n{str(ran)[-2000:]}")
        return ran

    def _variables(self, origin: str, env: Mapping[str, str] | None) -> dict[str, str]:
        """Return a program's variables: those of `agent.env`, those that lead to the endpoint, and `env`."""
        named = self._session.config.variables()
        return named | commands.endpoint_variables(origin, self.api_key, named) | dict(env or {})

    async def _end(self) -> None:
        """Stop whatever the agent has left running."""
        running, self._running = self._running, None
        for task in running or ():
            task.cancel()
        if running:
            await asyncio.wait(running)

    async def _on_run_loop(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` on the session's event loop, since the agent may be on another thread or loop."""

        async def tracked() -> T:
            if self._running is None:
                work.close()
                raise Refused("The rollout has ended.")
            return await start_task(self._running, work)

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(tracked(), self._run_loop))
