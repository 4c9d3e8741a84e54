"""HTTP calls to a server, whose failures become the run's errors."""

import contextlib
import json
import resource
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from rollwright.core.errors import EngineDown, RunError
from rollwright.engines.config import TOKEN_VARIABLE

_CONNECT_SECONDS = 30
_OTHER_FILES = 1024


@dataclass(frozen=True)
class Server:
    url: str
    token: str | None = field(repr=False)
    gpus: int = 1
    gpu_ids: tuple[str, ...] = ()
    """Their UUIDs, in the order of its ranks. Known only where it shares them with the learner."""


@dataclass(frozen=True)
class Call:
    """A POST."""

    path: str
    body: Mapping[str, Any] = field(default_factory=dict)


class ServerError(EngineDown):
    """It is there, and answered that it has failed."""


class Client:
    def __init__(self) -> None:
        # A connection for each call: a server may close an idle one just as it is reused, which looks like its death.
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))

    async def get(self, server: Server, path: str, seconds: float) -> str:
        return (await self._ask("GET", server, path, None, seconds)).decode(errors="replace")

    async def post(self, server: Server, call: Call, seconds: float | None) -> Any:
        content = await self._ask("POST", server, call.path, call.body, seconds)
        try:
            reply = json.loads(content)
        except ValueError:  # some answer with nothing, or with a sentence
            return None
        if isinstance(reply, dict) and reply.get("success") is False:
            raise ServerError(f"{server.url}{call.path} failed: {_excerpt(content)}")
        return reply

    async def close(self) -> None:
        """Calls that are under way raise `EngineDown`."""
        await self._session.close()

    async def _ask(self, method: str, server: Server, path: str, body: Any, seconds: float | None) -> bytes:
        url = server.url + path
        if self._session.closed:
            raise EngineDown(f"{server.url} has been stopped.")
        headers = {"Authorization": f"Bearer {server.token}"} if server.token else {}
        timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS)
        try:
            async with self._session.request(
                method, url, json=body, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                status, content = response.status, await response.read()
        except TimeoutError as error:
            raise EngineDown(f"{url} did not answer within {seconds or _CONNECT_SECONDS:g} s.") from error
        except (aiohttp.ClientError, OSError) as error:
            raise EngineDown(f"{url} is out of reach: {error}") from error
        if status >= 500:
            raise ServerError(f"{url} failed with status {status}: {_excerpt(content)}")
        if status == 401:
            raise RunError(f"{server.url} wants another token. Set {TOKEN_VARIABLE} to the one that it was given.")
        if status >= 300:
            hint = " See docs/engines.md for the flags that it must be started with." if status in (403, 404) else ""
            raise RunError(f"{url} refused with status {status}: {_excerpt(content)}{hint}")
        return content


def allow_connections(count: int) -> None:
    """Each is an open file, of which a process may often have only 1,024 unless it asks for more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + _OTHER_FILES if hard == resource.RLIM_INFINITY else min(count + _OTHER_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a further limit, which it does not report
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _excerpt(content: bytes) -> str:
    return " ".join(content[:600].decode(errors="replace").split())
