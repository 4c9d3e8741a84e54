"""Several engines as one. It routes by load, watches their health, and carries on without one that fails."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from rollwright.core.errors import EngineDown, InputError, LearnerDown, RolloutError, RunError
from rollwright.core.protocols import LogprobKind, Replica
from rollwright.core.types import ABORTED, Generation, Request
from rollwright.engines.config import EngineConfig

log = logging.getLogger(__name__)

T = TypeVar("T")

Revive = Callable[[Replica, Callable[[int], None]], Awaitable[None]]
"""Starts an engine again with current weights, and admits it as of their version before they can change."""


@dataclass(eq=False)
class _Member:
    replica: Replica
    version: int = 0
    up_since: float | None = None
    excused: bool = False
    is_fresh: bool = False
    """It has come back, and may still be paused."""
    resuming: asyncio.Lock = field(default_factory=asyncio.Lock)
    calls: set[asyncio.Task[Any]] = field(default_factory=set)
    counted: Counter[str] = field(default_factory=Counter)


class Pool:
    def __init__(self, config: EngineConfig, replicas: Sequence[Replica], *, sleeps: bool) -> None:
        """`sleeps`: the engines share their devices with the learner."""
        self._config, self._sleeps = config, sleeps
        self._members = [_Member(replica) for replica in replicas]
        self._homes: dict[str, _Member] = {}
        self._watches: list[asyncio.Task[None]] = []
        self._recoveries: set[asyncio.Task[None]] = set()
        self._attempts: set[asyncio.Task[None]] = set()
        self._awake, self._changed = asyncio.Event(), asyncio.Event()
        self._paused, self._restarts = True, 0
        self._failure: RunError | None = None
        self.revive: Revive = _start_afresh

    @property
    def config(self) -> EngineConfig:
        return self._config

    @property
    def logprob_kind(self) -> LogprobKind:
        return self._members[0].replica.logprob_kind

    @property
    def replicas(self) -> list[Replica]:
        """Those that are up."""
        return [member.replica for member in self._up()]

    @property
    def attached(self) -> dict[str, Replica]:
        """The servers of `engine.urls` by their URL, up or not. They are the user's, and outlive the run."""
        return {url: member.replica for url, member in zip(self._config.urls, self._members, strict=False)}

    async def start(self) -> None:
        try:
            async with asyncio.TaskGroup() as starting:
                for member in self._members:
                    starting.create_task(self._in_time(member.replica.name, member.replica.start()))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        self._awake.set()
        for member in self._members:
            member.up_since = time.monotonic()
            self._watches.append(asyncio.create_task(self._watch(member)))

    async def generate(self, request: Request) -> Generation:
        """A request whose engine fails starts again on another, with the tokens that it came with."""
        while self._failure is None:
            if self._paused:
                return ABORTED
            if (member := self._route(request)) is None:
                self._changed.clear()
                await self._changed.wait()
                continue
            version = member.version
            if (generation := await self._call(member, self._generate_on(member, request))) is not None:
                return replace(generation, versions=[version] * len(generation.ids))
        raise self._failure

    async def abort(self, request_id: str) -> None:
        await self.on_each(lambda replica: replica.abort(request_id))

    async def pause(self) -> None:
        self._paused = True
        self._changed.set()
        await self.on_each(lambda replica: replica.pause())

    async def resume(self) -> None:
        await self.on_each(lambda replica: replica.resume())
        self._paused = False

    async def sleep(self) -> None:
        if self._sleeps and self._awake.is_set():
            await asyncio.sleep(0)  # an engine that has just left the pool begins its restart
            self._awake.clear()
            if self._attempts:  # one that is starting takes its memory
                await asyncio.wait(self._attempts)
            await self.on_each(lambda replica: replica.sleep())

    async def wake(self) -> None:
        if not self._awake.is_set():
            await self.on_each(lambda replica: replica.wake())
            self._awake.set()

    async def health(self) -> bool:
        return self._failure is None

    async def disband(self) -> None:
        """Stop using, watching and restarting the engines, and leave them running."""
        self._fail(RunError("The engine is closed."))
        for task in (tasks := [*self._watches, *self._recoveries]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def close(self) -> None:
        await self.disband()
        await asyncio.gather(*(member.replica.close() for member in self._members), return_exceptions=True)

    async def on_each(self, action: Callable[[Replica], Coroutine[Any, Any, None]]) -> None:
        """An engine that fails at it, or takes too long, leaves the pool."""
        timeout = max(self._config.timeout, self._config.start_timeout)
        await asyncio.gather(*(self._call(each, action(each.replica), timeout) for each in self._up()))

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """While engines are being started again on purpose."""
        members = self._up()
        for member in members:
            member.excused = True
        try:
            yield
        finally:
            for member in members:
                member.excused, member.up_since = False, member.up_since and time.monotonic()

    def set_version(self, version: int) -> None:
        """Every engine that is up has been given this version. Their caches are empty, so no group has a home."""
        self._homes.clear()
        for member in self._up():
            member.version = version

    async def metrics(self) -> dict[str, float]:
        """Speculation's figures are since the last call. Without a draft the rate is 0, and the length 1."""
        new: Counter[str] = Counter()
        for member in self._up():
            if (found := await self._call(member, member.replica.counters(), self._config.timeout)) is not None:
                totals: Any = Counter(found)
                new += totals - member.counted
                member.counted = totals
        return {
            **({"flops/engine": new["flops"]} if self._config.kind == "builtin" else {}),
            "engine/up": len(self._up()),
            "engine/restarts": self._restarts,
            "speculation/accept_rate": new["accepted"] / (new["drafted"] or 1),
            "speculation/accept_length": 1 + new["accepted"] / (new["passes"] or 1),
        }

    def _up(self) -> list[_Member]:
        return [member for member in self._members if member.up_since is not None]

    def _route(self, request: Request) -> _Member | None:
        """A group or a conversation stays where its prefix is cached."""
        home = self._homes.get(request.conversation_id or "")
        if home is None or home.up_since is None:
            home = min(self._up(), key=lambda member: len(member.calls), default=None)
        if home is not None and request.conversation_id:
            self._homes[request.conversation_id] = home
        return home

    async def _generate_on(self, member: _Member, request: Request) -> Generation:
        async with member.resuming:  # once, though thousands of requests may have waited for it
            if member.is_fresh and not self._paused:  # it came back while the others were running
                await member.replica.resume()
                member.is_fresh = False
                if self._paused:
                    await member.replica.pause()
        return ABORTED if self._paused else await member.replica.generate(request)

    async def _call(self, member: _Member, work: Coroutine[Any, Any, T], timeout: float | None = None) -> T | None:
        """None if the engine has left the pool meanwhile."""
        member.calls.add(call := asyncio.create_task(work))
        try:
            await asyncio.wait([call], timeout=timeout)
        finally:
            member.calls.discard(call)
            is_late = call.cancel()
        if is_late or call.cancelled() or isinstance(call.exception(), EngineDown):
            if not call.cancelled():
                self._drop(member, f"No answer within {timeout:g} s." if is_late else str(call.exception()))
            return None
        return call.result()

    async def _watch(self, member: _Member) -> None:
        config, misses = self._config, 0
        while True:
            await asyncio.sleep(config.health_interval)
            if (since := member.up_since) is None or member.excused:
                continue
            is_well = False
            with contextlib.suppress(Exception):  # whatever keeps it from answering is a miss
                async with asyncio.timeout(config.health_timeout):  # Python 3.11's wait_for can swallow a cancellation
                    is_well = await member.replica.health()
            counts = member.up_since == since and not member.excused
            misses = misses + 1 if counts and not is_well and time.monotonic() - since > config.health_first_wait else 0
            if misses >= config.health_misses:
                self._drop(member, f"It missed {misses} health checks in a row.")
                misses = 0

    def _drop(self, member: _Member, reason: str) -> None:
        if member.up_since is None or self._failure is not None:
            return
        member.up_since, member.counted = None, Counter()
        for call in member.calls:
            call.cancel()
        self._recoveries.add(recovery := asyncio.create_task(self._recover(member, reason)))
        recovery.add_done_callback(self._recoveries.discard)

    async def _recover(self, member: _Member, reason: str) -> None:
        def admit(version: int) -> None:
            member.version, member.up_since, member.is_fresh = version, time.monotonic(), True
            self._changed.set()

        async def restart() -> None:
            await member.replica.kill()
            await self.revive(member.replica, admit)

        name = member.replica.name
        while self._restarts < self._config.max_restarts:
            self._restarts += 1
            log.warning("%s has left the pool, and is being started again. %s", name, reason)
            try:
                if not self._awake.is_set():
                    await member.replica.kill()
                while not self._awake.is_set():
                    await self._awake.wait()
                self._attempts.add(attempt := asyncio.create_task(self._in_time(name, restart())))
                attempt.add_done_callback(self._attempts.discard)
                return await attempt
            except LearnerDown as error:
                return self._fail(error)
            except (RunError, InputError, OSError) as error:
                reason = str(error)
            except Exception as error:  # such as torch's, from an actor. Nothing awaits this task to hear of it.
                reason = f"{type(error).__name__}: {error}"
        spent = f"the run has had its {self._restarts} restarts (engine.max_restarts)"
        return self._fail(
            RolloutError(f"{name} has failed, and {spent}. Its log is in the run's logs folder. {reason}")
        )

    async def _in_time(self, name: str, starting: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(2 * self._config.start_timeout):  # to start, and to load weights
                await starting
        except TimeoutError:
            raise EngineDown(f"{name} did not start in time (engine.start_timeout).") from None

    def _fail(self, failure: RunError) -> None:
        self._failure = self._failure or failure
        self._changed.set()
        for member in self._members:
            member.up_since = None
            for call in member.calls:
                call.cancel()


async def _start_afresh(replica: Replica, admit: Callable[[int], None]) -> None:
    await replica.start()
    admit(0)
