"""A server's place on the cluster."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rollwright.cluster.actors import Actor
from rollwright.cluster.placement import Place
from rollwright.engines.servers.host import LocalHost
from rollwright.errors import EngineDown

_KILL_SECONDS = 90


class ActorHost:
    """After a kill it takes a new actor, since the old one may be dead or frozen too."""

    def __init__(self, name: str, place: Place, logs: Path) -> None:
        self._spawn, self._address = partial(Actor, name, place, logs, EngineDown), place.address
        self._actor: Actor | None = None
        self._starting = asyncio.Lock()

    async def endpoint(self) -> tuple[str, int]:
        endpoint: tuple[str, int] = await self._call("endpoint")
        return endpoint

    async def spawn(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        await self._call("spawn", command, environment, log)

    async def is_running(self) -> bool:
        try:
            return self._actor is not None and bool(await self._call("is_running"))
        except EngineDown:
            return False

    async def kill(self) -> None:
        if (actor := self._actor) is not None:
            self._actor = None
            with contextlib.suppress(EngineDown, TimeoutError):
                await asyncio.wait_for(actor.call("kill"), _KILL_SECONDS)
            actor.kill()

    async def _call(self, method: str, *args: Any) -> Any:
        async with self._starting:
            if (actor := self._actor) is None:
                actor = self._actor = self._spawn()
                await actor.build(LocalHost, self._address)
        return await actor.call(method, *args)
