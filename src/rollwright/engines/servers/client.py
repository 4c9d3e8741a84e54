"""HTTP calls to a server, whose failures become the run's errors."""

import contextlib
import json
import resource
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from rollwright.core.errors import EngineDown, RunError
from rollwright.core.protocols import Post, WeightReceiver
from rollwright.engines.config import TOKEN_VARIABLE

_CONNECT_SECONDS = 30
_OTHER_FILES = 1024


class ServerError(EngineDown):
    """The server is there, and answered that it has failed."""


class Rejected(RunError):
    """The server answered with status 400."""


@dataclass(frozen=True)
class Server(WeightReceiver):
    token: str | None = field(repr=False)

    async def get(self, path: str, seconds: float) -> str:
        return (await self._request("GET", path, None, seconds)).decode(errors="replace")

    async def post(self, post: Post, seconds: float | None) -> Any:
        content = await self._request("POST", post.path, post.body, seconds)
        try:
            reply = json.loads(content)
        except ValueError:  # some answer with nothing, or with a sentence
            return None
        if isinstance(reply, dict) and reply.get("success") is False:
            raise ServerError(f"{self.url}{post.path} failed: {_excerpt(content)}")
        return reply

    async def _request(self, method: str, path: str, body: Any, seconds: float | None) -> bytes:
        """Each has its own connection: a server may close an idle one as it is reused, which looks like its death."""
        url = self.url + path
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS)
        try:
            async with aiohttp.request(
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
            raise RunError(f"{self.url} wants another token. Set {TOKEN_VARIABLE} to the one that it was given.")
        if status >= 300:
            hint = " See docs/engines.md for the flags that it must be started with." if status in (403, 404) else ""
            kind = Rejected if status == 400 else RunError
            raise kind(f"{url} refused with status {status}: {_excerpt(content)}{hint}")
        return content


def allow_connections(count: int) -> None:
    """Raise the limit on open files, which is often only 1,024. Each connection is such a file."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + _OTHER_FILES if hard == resource.RLIM_INFINITY else min(count + _OTHER_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a further limit, which it does not report
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _excerpt(content: bytes) -> str:
    return " ".join(content[:600].decode(errors="replace").split())
