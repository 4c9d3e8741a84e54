"""A `Replica` for any make of server."""

import asyncio
import contextlib
import re
import secrets
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, TypeVar

from rollwright.core.errors import EngineDown, RunError
from rollwright.core.protocols import Host, LogprobKind
from rollwright.core.types import ABORTED, Generation, Request, derive_seed
from rollwright.engines.servers.backend import Answer, Question, ServerBackend
from rollwright.engines.servers.client import Call, Client, Server, ServerError, allow_connections
from rollwright.engines.servers.continuation import Continuation
from rollwright.engines.servers.images import Images
from rollwright.engines.servers.processes import Running, attach, launch

T = TypeVar("T")
_METRICS = {"drafted": "draft_tokens", "accepted": "accepted_tokens", "passes": "drafts"}
_ABORT_AGAIN_SECONDS = 0.1


@dataclass(eq=False)
class _Job:
    request: Request
    turn: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when it has a place, or is not to wait for one any longer."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    aborted: bool = False
    ticket: int = 0
    server: Server | None = None


class ServerReplica:
    """Requests beyond `engine.max_running` wait here and not in the server, so that an abort always reaches them."""

    def __init__(self, dialect: ServerBackend, index: int, host: Host) -> None:
        self._dialect, self._config, self._spec = dialect, dialect.config, dialect.spec
        self._index, self._host, self._images = index, host, Images(dialect.spec.chat)
        self._patience = max(60.0, self._config.health_timeout * self._config.health_misses)
        self._client: Client | None = None
        self._running: Running | None = None
        self._waiting: OrderedDict[_Job, None] = OrderedDict()  # a queue that can be left from the middle at once
        self._placed: set[_Job] = set()
        self._loads: Counter[str] = Counter()
        """The calls that each server is answering, by its URL."""
        self._counts: Counter[str] = Counter()
        self._paused, self._silent, self._starts = True, False, 0
        self._asleep: Literal["wholly", "cache", None] = None

    @property
    def name(self) -> str:
        return f"{self._config.kind}-{self._index}"

    @property
    def logprob_kind(self) -> LogprobKind:
        return self._dialect.logprob_kind

    @property
    def running(self) -> Running:
        return self._connected()[1]

    async def start(self, weights: Path | None = None) -> None:
        await self.kill()
        allow_connections(self._config.max_running * (len(self._config.urls) or 1))
        self._client = client = Client()
        self._starts += 1
        try:
            if self._config.urls:
                self._running = await attach(self._dialect, client, self._config.urls[self._index])
            else:
                # Servers that shared a seed would give a group's samples the same tokens.
                seed = derive_seed(self._spec.seed, self._index, self._starts) % 2**30
                model = str(weights.absolute()) if weights else self._spec.model
                self._running = await launch(self._dialect, client, self._host, self.name, model, seed)
            await self._tell(self._dialect.pause, self._patience)
            if weights and self._config.urls:
                await self.load(weights)
        except BaseException:
            await self.kill()
            raise

    async def kill(self) -> None:
        client, self._client, self._running = self._client, None, None
        self._paused, self._asleep = True, None
        self._counts.clear()
        self._release(list(self._waiting))
        if client is not None:
            await client.close()
        if not self._config.urls:
            await self._host.kill()

    async def close(self) -> None:
        if self._config.urls and self._running is not None:  # it is someone's, and is left able to serve
            with contextlib.suppress(RunError, TimeoutError):
                async with asyncio.timeout(5):
                    await self.pause()
                    await self._tell(self._dialect.resume, None)
        await self.kill()

    async def generate(self, request: Request) -> Generation:
        self._connected()
        if not len(request.ids):
            raise ValueError(f"request {request.id} has no token to continue from")
        if self._paused:
            return ABORTED
        job, so_far = _Job(request), Continuation(request, self._spec)
        self._waiting[job] = None
        try:
            self._admit()
            arrived = time.monotonic()
            await job.turn.wait()
            queued = time.monotonic() - arrived
            while so_far.finish_reason is None and not job.aborted:
                stray = self._images.has_stray_placeholder(so_far.sequence, request.pixels)
                if stray and not self._dialect.reads_stray_placeholders:
                    so_far.finish_reason = "length"
                else:
                    self._spec.progress.count_tokens(so_far.add(await self._ask(job, so_far)))
                    if so_far.finish_reason == "abort" and self._config.prefill and not job.aborted:
                        so_far.finish_reason = None  # it was meant for another request
            return replace(so_far.generation(), queued=queued)
        finally:
            self._release([job])
            self._placed.discard(job)
            job.ended.set()
            self._admit()

    async def abort(self, request_id: str) -> None:
        jobs = [job for job in (*self._waiting, *self._placed) if job.request.id == request_id]
        await self._drain(jobs, lambda: _all(self._abort_one(job) for job in jobs if job in self._placed))

    async def pause(self) -> None:
        self._connected()
        if self._paused and not self._placed:
            return
        self._paused = True
        # Drained first, since a request that reached a paused server would wait there until the resume.
        await self._drain(
            [*self._waiting, *self._placed], lambda: self._tell([self._dialect.abort_all], self._patience)
        )
        await self._tell(self._dialect.pause, self._patience)

    async def resume(self) -> None:
        await self.wake()
        if self._asleep == "cache":  # only now, when the learner has no more use for the memory
            await self._change_memory(self._dialect.wake_cache, None)
        await self._tell(self._dialect.resume, self._patience)
        self._paused = False

    async def sleep(self) -> None:
        if self._spec.colocated and self._asleep != "wholly":
            if self._asleep == "cache":  # vLLM ignores a sleep while it is half awake
                await self._change_memory(self._dialect.wake_cache, None)
            await self._change_memory(self._dialect.sleep, "wholly")

    async def wake(self) -> None:
        if self._asleep == "wholly":
            await self._change_memory(self._dialect.wake_weights, "cache")

    async def load(self, weights: Path) -> None:
        if (calls := self._dialect.load(weights.absolute())) is not None:
            await self.wake()
            await self._tell(calls, self._config.start_timeout)
        elif self._config.urls:
            raise RunError(f"{self.name} reads a folder only when it starts, so its weights must be streamed to it.")
        else:
            with self._unable_to_answer():
                await self.start(weights)

    async def health(self) -> bool:
        if self._silent:  # what it is doing has a deadline of its own
            return True
        paused = self._paused
        path = self._dialect.paused_health_path if paused else self._dialect.health_path
        try:
            client, running = self._connected()
            if not (self._config.urls or await self._host.is_running()):
                return False
            await _all(client.get(server, path, self._config.health_timeout) for server in running.servers)
        except RunError:
            if self._paused and not paused:  # the pause may have held the check back
                return await self.health()
            return False
        return True

    async def counters(self) -> Mapping[str, float]:
        client, running = self._connected()
        if (prefix := self._dialect.metrics_prefix) is None:
            return dict(self._counts)
        pages = "\n".join(await _all(client.get(server, "/metrics", self._patience) for server in running.servers))
        found = {
            name: re.findall(rf"^{prefix}:spec_decode_num_{key}_total(?:{{.*}})? (\S+)", pages, re.MULTILINE)
            for name, key in _METRICS.items()
        }
        return {name: sum(map(float, values)) for name, values in found.items() if values}

    async def _ask(self, job: _Job, so_far: Continuation) -> Answer:
        client, running = self._connected()
        ids, images = self._images.fold(so_far.sequence, job.request.pixels)
        sampling = so_far.next_sampling(finds_stop_strings=self._dialect.finds_stop_strings)
        job.ticket = secrets.randbits(62)
        question = Question(job.ticket, ids, sampling, job.request.seed, images, so_far.routed)
        job.server = server = running.router or min(running.servers, key=lambda each: self._loads[each.url])
        self._loads[server.url] += 1
        try:
            reply = await client.post(server, self._dialect.ask(question), None)
        except ServerError:
            if job.aborted and running.router:  # to a router, an abort during the prefill is a failure
                return Answer((), (), "abort")
            raise
        finally:
            self._loads[server.url] -= 1
        try:
            answer = self._dialect.read(question, reply)
        except (LookupError, TypeError, ValueError) as error:
            raise RunError(f"{self.name} gave a reply that cannot be read ({error!r}): {str(reply)[:300]}") from error
        self._counts.update(answer.counts)
        return answer

    async def _abort_one(self, job: _Job) -> None:
        client, running = self._connected()
        for server in running.servers:
            if running.router or server is job.server:
                try:
                    await client.post(server, self._dialect.abort(job.ticket), self._patience)
                except EngineDown:
                    raise
                except RunError:  # LMDeploy refuses an id that it does not know yet, or any more
                    pass

    async def _drain(self, jobs: list[_Job], abort: Callable[[], Awaitable[object]]) -> None:
        """Again and again, because an abort can overtake its request."""
        for job in jobs:
            job.aborted = True
        self._release(jobs)
        deadline = time.monotonic() + self._patience
        while left := [job for job in jobs if job in self._placed]:
            if time.monotonic() > deadline:
                raise EngineDown(f"{self.name} has not given up {len(left)} requests in {self._patience:g} s.")
            await abort()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ABORT_AGAIN_SECONDS):
                    for job in left:
                        await job.ended.wait()

    def _admit(self) -> None:
        while self._waiting and len(self._placed) < self._config.max_running:
            job, _ = self._waiting.popitem(last=False)
            self._placed.add(job)
            job.turn.set()

    def _release(self, jobs: list[_Job]) -> None:
        """Those of them that are waiting go on without a place, to find themselves aborted or the server gone."""
        for job in jobs:
            self._waiting.pop(job, None)
            job.turn.set()

    async def _change_memory(self, call: Call, asleep: Literal["wholly", "cache", None]) -> None:
        with contextlib.nullcontext() if self._dialect.answers_while_waking else self._unable_to_answer():
            await self._tell([call], self._config.start_timeout)
        self._asleep = asleep

    async def _tell(self, calls: Iterable[Call], seconds: float | None) -> None:
        """All servers at once, because those that share experts wait for each other."""
        client, running = self._connected()
        for call in calls:
            await _all(client.post(server, call, seconds) for server in running.servers)

    @contextlib.contextmanager
    def _unable_to_answer(self) -> Iterator[None]:
        self._silent = True
        try:
            yield
        finally:
            self._silent = False

    def _connected(self) -> tuple[Client, Running]:
        if self._client is None or self._running is None:
            raise EngineDown(f"{self.name} is not running.")
        return self._client, self._running


async def _all(calls: Iterable[Awaitable[T]]) -> list[T]:
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
