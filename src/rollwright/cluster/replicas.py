"""An engine in an actor, whose routes stay on its node."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from rollwright.cluster.actors import Actor
from rollwright.cluster.placement import Place
from rollwright.core.errors import EngineDown
from rollwright.core.protocols import LogprobKind, Progress
from rollwright.core.routes import Piece, Routes, RoutesHandle, RouteStore, resolve_routes
from rollwright.core.types import Generation, Request

Reply = tuple[tuple[Generation, Piece | None], Routes | None]
"""What an actor's `generate` returns: the part for the driver, and the part that stays."""


def split_reply(generation: Generation) -> Reply:
    routes = resolve_routes(generation.routes)
    return (replace(generation, routes=None), None if routes is None else Piece.of(routes, key=None)), routes


@dataclass(frozen=True)
class Surroundings:
    logs: Path
    store: RouteStore
    progress: Progress


class ActorReplica:
    """Each start takes a new actor, since the old one may be dead or frozen."""

    logprob_kind: LogprobKind = "tempered"

    def __init__(self, name: str, place: Place, around: Surroundings, served: Any, *args: Any) -> None:
        """The actor holds `served(*args)`."""
        self.name, self._place, self._around, self._served = name, place, around, (served, *args)
        self.actor: Actor | None = None
        self.life = ""
        """Differs after each start."""

    async def start(self, weights: Path | None = None) -> None:
        self.actor = Actor(self.name, self._place, self._around.logs, EngineDown, leaves_results=True)
        self.life = uuid.uuid4().hex
        await self.actor.build(*self._served)
        await self._begin(weights)

    async def kill(self) -> None:
        if self.actor is not None:
            self.actor.kill()
        self.actor = None

    async def load(self, weights: Path) -> None:
        await self._call("load", weights)

    async def counters(self) -> Mapping[str, float]:
        counters: Mapping[str, float] = await self._call("counters")
        return counters

    async def generate(self, request: Request) -> Generation:
        light, key = await self._running().call_and_leave("generate", request)
        generation, piece = cast(tuple[Generation, Piece | None], light)
        self._around.progress.count_tokens(len(generation.ids))
        if piece is None:
            return generation
        return replace(generation, routes=RoutesHandle(self._around.store, (replace(piece, key=key),)))

    async def abort(self, request_id: str) -> None:
        await self._call("abort", request_id)

    async def pause(self) -> None:
        await self._call("pause")

    async def resume(self) -> None:
        await self._call("resume")

    async def sleep(self) -> None:
        await self._call("sleep")

    async def wake(self) -> None:
        await self._call("wake")

    async def health(self) -> bool:
        return self.actor is not None and bool(await self._call("health"))

    async def close(self) -> None:
        await self.kill()

    async def _begin(self, weights: Path | None) -> None:
        await self._call("start", weights)

    async def _call(self, method: str, *args: Any) -> Any:
        return await self._running().call(method, *args)

    def _running(self) -> Actor:
        if self.actor is None:
            raise EngineDown(f"{self.name} is not running.")
        return self.actor
