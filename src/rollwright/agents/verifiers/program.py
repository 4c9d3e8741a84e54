"""Have a verifiers environment make each rollout, in a child process that calls the chat endpoint."""

import asyncio
import json
import logging
import os
import re
import secrets
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import aiohttp

from rollwright.agents.config import AgentConfig
from rollwright.agents.policy import Policy
from rollwright.agents.program import Ending, Program
from rollwright.agents.session import Session
from rollwright.core.errors import CallFailed, InputError
from rollwright.core.prompts import Prompt
from rollwright.data.config import VERIFIERS_PREFIX
from rollwright.data.equality import TaskColumns
from rollwright.data.verifiers_rows import NAME_COLUMN, TASK_COLUMN, end_of, require_verifiers, start_module
from rollwright.runtime.supervisor import ChildProcess

log = logging.getLogger(__name__)

_PROBE_SECONDS, _CLOSE_SECONDS = 5.0, 60.0


class RubricError(Exception):
    """One of a rubric's functions raised. `agent.on_error` can give that a score."""


@dataclass(frozen=True)
class _Server:
    process: ChildProcess
    output: IO[bytes]
    url: str
    warnings: Sequence[str] = ()


class VerifiersProgram(Program):
    may_reward = True
    own_code = ()
    task_columns = TaskColumns((TASK_COLUMN,))

    def __init__(self, config: AgentConfig) -> None:
        require_verifiers()
        self._config, self._name = config, str(config.environment).removeprefix(VERIFIERS_PREFIX)
        self.description = self.fingerprint = f"the verifiers environment {self._name}"
        self._server: _Server | None = None
        self._starting = asyncio.Lock()
        self._broken: str | None = None
        self._hidden = {name for name in os.environ if "API_KEY" in name.upper()} - config.variables().keys()

    def check(self, prompt: Prompt) -> None:
        if prompt.columns.get(NAME_COLUMN) != self._name:
            raise InputError(
                f"{prompt.id} is no task of {self.description}. Its rows must come from {VERIFIERS_PREFIX}{self._name}."
            )

    async def start(self) -> None:
        try:
            server = await self._running_server()
        except CallFailed as error:
            raise InputError(str(error)) from None
        for warning in server.warnings:
            log.warning("The verifiers environment %s: %s", self._name, warning)

    async def aclose(self) -> None:
        """The environment may free what it holds elsewhere, before all its processes are killed."""
        if (server := self._server) is not None:
            try:
                await _answers(f"{server.url}/close", min(self._config.environment_timeout, _CLOSE_SECONDS))
            finally:
                await self._stop(server)

    async def __call__(self, prompt: Prompt, policy: Policy, session: Session) -> Ending:
        server = await self._running_server()
        request = {"task": prompt.columns[TASK_COLUMN], "base_url": policy.base_url, "api_key": policy.api_key}
        seconds = self._config.environment_timeout
        try:
            # The server sends spaces while the model has the turn, so only the environment's own time counts.
            async with aiohttp.request(
                "POST", f"{server.url}/rollout", json=request, timeout=aiohttp.ClientTimeout(sock_read=seconds)
            ) as response:
                outcome = json.loads(await response.read())
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            printed = "" if server.output.closed else end_of(server.output)
            if not await _answers(f"{server.url}/alive", min(seconds, _PROBE_SECONDS)):
                await self._stop(server)
            if isinstance(error, TimeoutError):
                limit = f"{seconds:g} s (agent.environment_timeout)"
                raise CallFailed.overran(f"verifiers environment {self._name}", limit) from None
            raise CallFailed(f"The process of {self.description} has died or was ended.\n{printed}".strip()) from None
        if outcome["needs_restart"]:
            await self._stop(server)
        return self._ending(outcome)

    def _ending(self, outcome: dict[str, Any]) -> Ending:
        if outcome["error"] is not None:
            cause = RubricError(outcome["error"]) if outcome["in_rubric"] else None
            raise CallFailed(
                f"The verifiers environment {self._name} failed: {self._with_hint(outcome['error'])}"
            ) from cause
        parts = {_part_name(name, value): value for name, value in outcome["parts"].items() if value is not None}
        return Ending(parts | {"score": outcome["score"]})

    def _with_hint(self, error: str) -> str:
        if not self._hidden or "agent.env" in error or not re.search("api[ _-]?key", error, re.IGNORECASE):
            return error
        names = ", ".join(sorted({name for name in self._hidden if name in error} or self._hidden))
        return f"{error.rstrip()} (It was not given {names}. To pass a variable on, name it in agent.env.)"

    async def _running_server(self) -> _Server:
        """Return the server. One that has died is replaced, unless a replacement has already failed to start."""
        async with self._starting:
            if self._server is not None and self._server.process.poll() is not None:
                await self._stop(self._server)
            if self._broken is not None:
                raise CallFailed(self._broken)
            if self._server is None:
                self._server = await self._start_server()
            return self._server

    async def _start_server(self) -> _Server:
        config, token = self._config, secrets.token_hex(24)
        variables = {name: value for name, value in os.environ.items() if "API_KEY" not in name.upper()}
        output = tempfile.TemporaryFile()  # noqa: SIM115
        with tempfile.TemporaryDirectory() as folder:
            ready = Path(folder, "ready")
            arguments = self._name, config.options, token, ready, min(1.0, config.environment_timeout / 4)
            process = start_module(f"{__package__}.server", arguments, output, variables | config.variables())
            try:
                async with asyncio.timeout(max(config.environment_timeout, 120)):  # imports alone can take a minute
                    while not ready.exists() and process.poll() is None:
                        await asyncio.sleep(0.05)
                return _Server(process, output, **json.loads(ready.read_bytes()))
            except BaseException as error:
                printed = end_of(output)
                await self._stop(_Server(process, output, ""))
                if not isinstance(error, TimeoutError | FileNotFoundError):
                    raise
                how = "within agent.environment_timeout" if isinstance(error, TimeoutError) else "at all"
                self._broken = (
                    f"The verifiers environment {self._name} did not start {how}:\n{self._with_hint(printed)}"
                )
                raise CallFailed(self._broken) from None

    async def _stop(self, server: _Server) -> None:
        if self._server is server:
            self._server = None
        await server.process.stop()
        server.output.close()


def _part_name(name: str, value: float) -> str:
    """Keep a part apart from the keys that have a meaning in a reward's dict."""
    is_taken = name in ("score", "raised") or (name == "accuracy" and not 0 <= value <= 1)
    return f"rubric_{name}" if is_taken else name


async def _answers(url: str, seconds: float) -> bool:
    try:
        async with aiohttp.request("POST", url, timeout=aiohttp.ClientTimeout(total=seconds)) as response:
            return response.ok
    except (aiohttp.ClientError, TimeoutError):
        return False
