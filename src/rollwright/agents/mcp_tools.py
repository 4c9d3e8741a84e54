"""The tools of an MCP server, through the official SDK."""

import asyncio
import os
import shlex
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import IO, Any
from urllib.parse import urlsplit

from rollwright.agents.config import MCP_PREFIX, AgentConfig
from rollwright.agents.server_tools import ServerTool, ToolFailed
from rollwright.core.errors import CallFailed, InputError
from rollwright.core.redaction import scrubbed
from rollwright.runtime import supervised
from rollwright.runtime.event_loop import uncancellable

_CLOSE_SECONDS = 10.0
_MAX_PAGES = 100
_INVALID_PARAMS = -32602


class McpServer:
    """An entry of `agent.tools`: `mcp:URL`, or `mcp:COMMAND` for a server that speaks on its standard streams."""

    def __init__(self, entry: str, config: AgentConfig) -> None:
        try:
            from mcp import Client  # noqa: F401
        except ImportError:
            raise InputError(
                'The MCP SDK 2 is not installed. Run `pip install ".[mcp]"` in Rollwright\'s folder.'
            ) from None
        self._target, self._config = entry.removeprefix(MCP_PREFIX), config
        self._title = f"MCP server {self._target}"

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[list[ServerTool]]:
        """Yield the tools of a new session. The SDK cancels the task that opened it on a fault, so it has its own."""
        seconds, closing = self._config.environment_timeout, asyncio.Event()
        opened: asyncio.Future[tuple[Any, list[Any]]] = asyncio.Future()
        with tempfile.TemporaryFile("w+", errors="replace") as printed:
            holder = asyncio.create_task(self._hold(opened, closing, printed))
            try:
                either: list[asyncio.Future[Any]] = [opened, holder]
                await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
                if holder.done():
                    raise self._failure(holder.exception(), printed)
                if not opened.done():
                    raise CallFailed.overran(self._title, f"{seconds:g} s (agent.environment_timeout) to start")
                client, listed = opened.result()
                call = partial(self._call, client, holder, printed)
                yield [
                    ServerTool(each.name, each.description or "", each.input_schema, partial(call, each.name))
                    for each in listed
                ]
            finally:
                closing.set()
                await uncancellable(_wind_up(holder, _CLOSE_SECONDS if opened.done() else 0))

    async def _hold(self, opened: asyncio.Future[Any], closing: asyncio.Event, printed: IO[str]) -> None:
        from httpx2 import AsyncClient
        from mcp import Client, StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        server: Any = self._target
        if not server.startswith(("http://", "https://")):
            words = ["-P", supervised.__file__, str(os.getpid()), *shlex.split(server)]
            command = StdioServerParameters(command=sys.executable, args=words, env=self._config.variables())
            server = stdio_client(command, errlog=printed)
        async with AsyncExitStack() as cleanup:
            if isinstance(server, str) and urlsplit(server).hostname in ("127.0.0.1", "::1", "localhost"):
                direct = AsyncClient(trust_env=False, timeout=None, follow_redirects=True)  # past any proxy
                server = streamable_http_client(server, http_client=await cleanup.enter_async_context(direct))
            client = await cleanup.enter_async_context(Client(server))
            tools, cursor = [], None
            for _ in range(_MAX_PAGES):
                page = await client.list_tools(cursor=cursor)
                tools += page.tools
                if (cursor := page.next_cursor) is None:
                    break
            else:
                raise ValueError(f"it lists more than {_MAX_PAGES} pages of tools")
            opened.set_result((client, tools))
            await closing.wait()

    async def _call(
        self, client: Any, holder: asyncio.Task[None], printed: IO[str], name: str, arguments: dict[str, Any]
    ) -> object:
        try:
            async with asyncio.timeout(self._config.tool_timeout):
                result = await client.call_tool(name, arguments)
        except Exception as error:
            if isinstance(error, TimeoutError) and not holder.done():
                raise
            if getattr(error, "code", None) == _INVALID_PARAMS:
                raise ToolFailed(str(error)) from None
            raise self._failure((holder.done() and holder.exception()) or error, printed) from None
        if result.is_error:
            raise ToolFailed("\n".join(block.text for block in result.content if block.type == "text"))
        return list(map(_as_part, result.content)) or result.structured_content or ""

    def _failure(self, error: BaseException | None, printed: IO[str]) -> CallFailed:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        printed.seek(0)
        said = f"The {self._title} failed. {type(error).__name__}: {error}\n{printed.read()[-1000:]}"
        return CallFailed(scrubbed(said.strip()))


async def _wind_up(holder: asyncio.Task[None], patience: float) -> None:
    await asyncio.wait([holder], timeout=patience)
    holder.cancel()
    await asyncio.wait([holder], timeout=_CLOSE_SECONDS)
    if holder.done() and not holder.cancelled():
        holder.exception()  # a fault has been reported by now, or came after the last call


def _as_part(block: Any) -> dict[str, Any]:
    if block.type == "image":
        return {"type": "image", "image": f"data:{block.mime_type};base64,{block.data}"}
    return {"type": "text", "text": block.text if block.type == "text" else block.model_dump_json(exclude_none=True)}
