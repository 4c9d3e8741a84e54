"""The engine that is a client of vLLM, SGLang or LMDeploy."""

import asyncio
import contextlib
import json
import re
import secrets
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

from rollwright.chat.chat import Chat
from rollwright.core.errors import EngineDown, RunError
from rollwright.core.protocols import Post, Progress, Replica
from rollwright.core.requests import ABORTED, Generation, Request, Sampling
from rollwright.core.types import derive_seed
from rollwright.engines.servers.backend import ContextLimit, ServerBackend, ServerReply
from rollwright.engines.servers.client import Rejected, Server, ServerError, allow_connections
from rollwright.engines.servers.continuation import Continuation
from rollwright.engines.servers.host import Host
from rollwright.engines.servers.images import ImageEncoder
from rollwright.engines.servers.launch import attach, launch
from rollwright.runtime.event_loop import gather_or_cancel

_METRICS = {"drafted": "draft_tokens", "accepted": "accepted_tokens", "passes": "drafts"}
_ABORT_AGAIN_SECONDS = 0.1
_Asleep = Literal["wholly", "cache", None]


class ServerReplica(Replica):
    """Requests beyond `engine.max_running` wait here and not in the server, so that a pause always reaches them."""

    def __init__(self, backend: ServerBackend, index: int, host: Host, chat: Chat, progress: Progress) -> None:
        """It attaches to `engine.urls[index]` if there are urls, and otherwise launches its servers on `host`."""
        self._backend, self._config, self._spec = backend, backend.config, backend.spec
        self._index, self._host, self._chat, self._progress = index, host, chat, progress
        self.name, self.logprob_kind = f"{self._config.kind}-{index}", backend.logprob_kind
        self._images = ImageEncoder(chat)
        self._timeout = max(60.0, self._config.health_timeout * self._config.health_misses)
        self._servers: list[Server] = []
        self._router: Server | None = None
        self._places = asyncio.Semaphore(self._config.max_running)
        self._requests = 0
        """How many are running or waiting for a place."""
        self._idle = asyncio.Event()
        self._open_calls: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._paused, self._skips_health, self._starts = True, False, 0
        self._asleep: _Asleep = None
        self._limit: ContextLimit | None = None
        self._has_adapter = False

    async def start(self, weights: Path | None = None) -> None:
        await self.kill()
        allow_connections(self._config.max_running * (len(self._config.urls) or 1))
        self._starts += 1
        try:
            if self._config.urls:
                self._servers = [await attach(self._backend, self._config.urls[self._index])]
            else:
                # Servers that shared a seed would give a group's samples the same tokens.
                seed = derive_seed(self._spec.seed, self._index, self._starts) % 2**30
                model = str(weights.absolute()) if weights else self._spec.model.name
                self._servers = await launch(self._backend, self._host, self.name, model, seed)
                self._router = self._servers.pop() if self._config.prefill else None
            await self._post_to_all(self._backend.pause, self._timeout)
            self._limit = await self._read_limit()
            if self._config.urls:
                await self._try_on_all(self._backend.close_update)
                if weights:
                    await self.load(weights)
        except BaseException:
            await self.kill()
            raise

    async def kill(self) -> None:
        self._servers, self._paused, self._asleep, self._has_adapter = [], True, None, False
        self._counts.clear()
        await self._host.kill()

    async def close(self) -> None:
        if self._config.urls:  # it is the user's, and is left able to serve
            with contextlib.suppress(RunError, TimeoutError):
                async with asyncio.timeout(5):
                    await self.pause()
                    await self._post_to_all(self._backend.resume, None)
        await self.kill()

    async def generate(self, request: Request) -> Generation:
        self._live_servers()
        if not len(request.ids):
            raise ValueError(f"request {request.id} has no token to continue from")
        if self._paused:
            return ABORTED
        so_far, arrived = Continuation(request, self._spec.routes, self._chat.decode), time.monotonic()
        self._requests += 1
        try:
            async with self._places:
                queued = time.monotonic() - arrived
                self._live_servers()
                while so_far.finish_reason is None and not self._paused:
                    await self._continue(request, so_far)
            return replace(so_far.generation(), queued=queued)
        finally:
            self._requests -= 1
            if not self._requests:
                self._idle.set()

    async def pause(self) -> None:
        """Requests are aborted first, since one that reached a paused server would wait there until the resume."""
        self._live_servers()
        if self._paused and not self._requests:
            return
        self._paused = True
        deadline = time.monotonic() + self._timeout
        while self._requests:  # again and again, because an abort can overtake its request
            if time.monotonic() > deadline:
                raise EngineDown(f"{self.name} has not given up {self._requests} requests in {self._timeout:g} s.")
            self._idle.clear()
            await self._post_to_all([self._backend.abort_all], self._timeout)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ABORT_AGAIN_SECONDS):
                    await self._idle.wait()
        await self._post_to_all(self._backend.pause, self._timeout)

    async def resume(self) -> None:
        await self.wake()
        if self._asleep == "cache":  # only now, when the learner has no more use for the memory
            await self._change_memory(self._backend.wake_cache, None)
        await self._post_to_all(self._backend.resume, self._timeout)
        self._paused = False

    async def sleep(self) -> None:
        if self._spec.colocated and self._asleep != "wholly":
            if self._asleep == "cache":  # a server would release its cache a second time
                await self._change_memory(self._backend.wake_cache, None)
            await self._change_memory(self._backend.sleep, "wholly")

    async def wake(self) -> None:
        if self._asleep == "wholly":
            await self._change_memory(self._backend.wake_weights, "cache")

    async def load(self, weights: Path) -> None:
        if (posts := self._backend.load(weights.absolute())) is not None:
            await self.wake()
            await self._post_slowly(posts)
        elif self._config.urls:
            raise RunError(f"{self.name} reads a folder only when it starts, so its weights must be streamed to it.")
        else:
            with self._without_health_checks():
                await self.start(weights)

    async def load_adapter(self, folder: Path | None) -> None:
        await self.wake()
        self._has_adapter = False
        await self._try_on_all(self._backend.unload_adapter)
        if folder is not None:
            await self._post_slowly(self._backend.load_adapter(folder.absolute()))
            self._has_adapter = True

    async def context(self) -> int | None:
        return None if self._limit is None else self._limit.total

    def receivers(self) -> list[Server]:
        return self._live_servers()

    async def health(self) -> bool:
        if self._skips_health:
            return True
        if not (self._config.urls or self._host.is_running()):
            return False
        was_paused = self._paused
        path = self._backend.paused_health_path if was_paused else self._backend.health_path
        try:
            await self._get_from_all(path, self._config.health_timeout)
        except RunError:
            if self._paused and not was_paused:  # the pause may have held the check back
                return await self.health()
            return False
        return True

    async def counters(self) -> Mapping[str, float]:
        if (prefix := self._backend.metrics_prefix) is None:
            return dict(self._counts)
        pages = "\n".join(await self._get_from_all("/metrics", self._timeout))
        found = {
            name: re.findall(rf"^{prefix}:spec_decode_num_{key}_total(?:{{.*}})? (\S+)", pages, re.MULTILINE)
            for name, key in _METRICS.items()
        }
        return {name: sum(map(float, values)) for name, values in found.items() if values}

    async def _read_limit(self) -> ContextLimit | None:
        path = self._backend.info_path
        pages = await self._get_from_all(path, self._timeout) if path else ["null"]
        try:
            limits = [self._backend.context_limit(json.loads(page)) for page in pages]
        except (LookupError, TypeError, ValueError) as error:
            raise RunError(f"{self.name} gave a reply to {path} that cannot be read ({error!r}).") from error
        return min(filter(None, limits), key=lambda each: each.total, default=None)

    async def _continue(self, request: Request, so_far: Continuation) -> None:
        """Add one reply's tokens, or end the request if the server cannot go on with it."""
        backend, limit = self._backend, self._limit
        if limit is not None and so_far.length > limit.prompt:
            so_far.end_at_context_limit()
            return
        if not backend.reads_stray_placeholders and self._images.has_stray_placeholder(so_far.sequence, request.pixels):
            so_far.finish_reason = "length"
            return
        sampling = so_far.next_sampling(await self.context(), finds_stop_strings=backend.finds_stop_strings)
        reply = await self._ask(request, so_far, sampling)
        self._progress.count_tokens(so_far.add(reply, sampling.max_new_tokens))

    async def _ask(self, request: Request, so_far: Continuation, sampling: Sampling) -> ServerReply:
        """Ask the router, or else the least busy server, for more tokens."""
        ids, image_urls = self._images.encode(so_far.sequence, request.pixels)
        rest = replace(request, id=str(secrets.randbits(62)), ids=ids, sampling=sampling)
        post = self._backend.generate(rest, image_urls, so_far.routed, adapted=self._has_adapter)
        least_busy = min(self._live_servers(), key=lambda each: self._open_calls[each.url])
        server = self._router or least_busy
        self._open_calls[server.url] += 1
        try:
            reply = await server.post(post, None)
        except Rejected as error:
            if self._backend.is_too_long(str(error)):
                return ServerReply((), (), "length")
            raise
        except ServerError:
            if self._paused and self._router:  # to a router, an abort during the prefill is a failure
                return ServerReply((), (), "abort")
            raise
        finally:
            self._open_calls[server.url] -= 1
        try:
            parsed = self._backend.parse(reply, so_far.routed)
        except (LookupError, TypeError, ValueError) as error:
            raise RunError(f"{self.name} gave a reply that cannot be read ({error!r}): {str(reply)[:300]}") from error
        self._counts.update(parsed.counts)
        return parsed

    async def _change_memory(self, posts: Iterable[Post], asleep: _Asleep) -> None:
        await self._post_slowly(posts)
        self._asleep = asleep

    async def _post_slowly(self, posts: Iterable[Post]) -> None:
        """Make calls that move weights."""
        with contextlib.nullcontext() if self._backend.answers_while_loading else self._without_health_checks():
            await self._post_to_all(posts, self._config.start_timeout)

    async def _post_to_all(self, posts: Iterable[Post], seconds: float | None) -> None:
        """Each call goes to all servers at once, because those that share experts wait for each other."""
        servers = self._live_servers()
        try:
            for post in posts:
                await gather_or_cancel(server.post(post, seconds) for server in servers)
        except Rejected as error:  # SGLang reports its own failures so
            raise ServerError(str(error)) from error

    async def _try_on_all(self, posts: Iterable[Post]) -> None:
        """Make calls that a server refuses if it has nothing to do."""
        for post in posts:
            calls = (server.post(post, self._timeout) for server in self._live_servers())
            await asyncio.gather(*calls, return_exceptions=True)

    async def _get_from_all(self, path: str, seconds: float) -> list[str]:
        return await gather_or_cancel(server.get(path, seconds) for server in self._live_servers())

    @contextlib.contextmanager
    def _without_health_checks(self) -> Iterator[None]:
        """For work during which the server cannot answer. That work has a deadline of its own."""
        self._skips_health = True
        try:
            yield
        finally:
            self._skips_health = False

    def _live_servers(self) -> list[Server]:
        if not self._servers:
            raise EngineDown(f"{self.name} is not running.")
        return self._servers
