"""Run the loop of verifiers' `null` harness in this process.

The library's own installs its packages from the network, and starts an interpreter for each of the user's turns.
"""

from argparse import Namespace
from contextlib import AsyncExitStack
from types import ModuleType
from typing import Any

import httpx
from openai import APIError, AsyncOpenAI
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.null.harness import NullHarness, NullHarnessConfig
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import ProgramResult

__all__ = ["ChatLoop", "NullHarnessConfig"]

# The loop's modules cannot be imported one by one: each uses the others' names, in the script that joins them.
_program = ModuleType("chat_program")
exec(CHAT_PROGRAM_SOURCE, vars(_program))


class ChatLoop(NullHarness):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        limits = httpx.Limits(max_connections=None)
        self._http: Any = httpx.AsyncClient(timeout=None, limits=limits, trust_env=False)

    async def setup(self, runtime: Any) -> None:
        """There is nothing to install."""

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> Any:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        messages += [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt)
        client = AsyncOpenAI(base_url=endpoint, api_key=secret, http_client=self._http, timeout=None, max_retries=0)
        flags = Namespace(
            api_key=secret, tool_interception_url=tool_interception_url, bash=False, edit=False, search=False
        )
        specs = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        async with AsyncExitStack() as stack:
            tools, dispatch, servers = await _program.connect_mcp({"mcpServers": specs}, stack)
            model = _program.Compactor(client, ctx.model, tools, enabled=False, threshold=None)
            try:
                await _program.run_chat_loop(flags, model, messages, dispatch, servers, self._http)
            except (APIError, SystemExit) as error:  # the program would have exited, which is how a stop ends it
                return ProgramResult(exit_code=1, stdout="", stderr=repr(error.__cause__ or error))
        return ProgramResult(exit_code=0, stdout="", stderr="")
