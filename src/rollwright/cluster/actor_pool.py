"""Actors of one kind, spread over the nodes. Work goes to the least busy, and one that dies or freezes is replaced."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from rollwright.cluster.actors import Actor
from rollwright.core.errors import RunError

_PING_SECONDS = 10.0
_FROZEN_SECONDS = 300.0


class ActorDown(RunError):
    """The actor's process is gone."""


class ActorPool:
    def __init__(self, name: str, count: int, logs: Path, build: Callable[[Actor], Awaitable[None]]) -> None:
        """`build` makes a new actor ready for work."""
        self._name, self._logs, self._build = name, logs, build
        self._actors: list[asyncio.Task[Actor] | None] = [None] * count
        self._loads = [0] * count
        self._watches: dict[Actor, asyncio.Task[None]] = {}

    async def start(self) -> None:
        """Start them all now. Otherwise each starts when it is first needed."""
        await asyncio.gather(*map(self._starting, range(len(self._actors))))

    @asynccontextmanager
    async def least_busy(self) -> AsyncIterator[Actor]:
        """If the block raises `ActorDown`, later work gets a new actor."""
        starting = self._starting(index := self._loads.index(min(self._loads)))
        self._loads[index] += 1
        try:
            if (actor := await asyncio.shield(starting)) not in self._watches:
                self._watches[actor] = asyncio.create_task(self._watch(actor, index))
            yield actor
        except ActorDown:
            if self._actors[index] is starting:
                self._actors[index] = None
            raise
        finally:
            self._loads[index] -= 1

    async def _watch(self, actor: Actor, index: int) -> None:
        """Ping an actor for as long as it has work. Its own deadlines are no help once its event loop stands still."""
        try:
            await asyncio.sleep(_PING_SECONDS)
            while self._loads[index]:
                async with asyncio.timeout(_FROZEN_SECONDS):
                    await actor.ping()
                await asyncio.sleep(_PING_SECONDS)
        except TimeoutError:
            actor.kill()
        except ActorDown:
            pass
        finally:
            del self._watches[actor]

    def _starting(self, index: int) -> asyncio.Task[Actor]:
        async def start() -> Actor:
            await self._build(actor := Actor(f"{self._name}-{index}", None, self._logs, ActorDown))
            return actor

        starting = self._actors[index] = self._actors[index] or asyncio.create_task(start())
        return starting
