"""A server's client in an actor on the server's node, so that its replies are not read by the driver."""

import asyncio
import contextlib
import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from rollwright.chat.loading import load_chat
from rollwright.cluster.actors import Actor
from rollwright.cluster.placement import Place
from rollwright.cluster.replicas import ActorReplica, Reply, Surroundings, split_reply
from rollwright.core.errors import EngineDown
from rollwright.core.types import Request, derive_seed
from rollwright.engines.config import TOKEN_VARIABLE, EngineConfig
from rollwright.engines.servers import ServerSpec, make_replica
from rollwright.engines.servers.host import LocalHost
from rollwright.engines.servers.processes import Running
from rollwright.models.config import ModelConfig

_KILL_SECONDS = 90


@dataclass(frozen=True)
class _Plan:
    config: EngineConfig
    model: ModelConfig
    spec: dict[str, Any]
    """The fields of a `ServerSpec` that can be sent to another process."""
    index: int
    address: str


class ActorServer(ActorReplica):
    def __init__(
        self, config: EngineConfig, model: ModelConfig, spec: ServerSpec, index: int, place: Place, around: Surroundings
    ) -> None:
        sent = {each.name: getattr(spec, each.name) for each in fields(spec) if each.name not in ("chat", "progress")}
        super().__init__(f"host-{index}", place, around, _Served, _Plan(config, model, sent, index, place.address))
        # Never started. Making it refuses what the server cannot do, before any process is.
        self.logprob_kind = make_replica(config, spec, index, LocalHost()).logprob_kind
        self._starts = 0
        self._begun: Actor | None = None
        self._servers: Running | None = None

    @property
    def running(self) -> Running:
        if self._servers is None:
            raise EngineDown(f"{self.name} is not running.")
        return self._servers

    async def load(self, weights: Path) -> None:
        self._servers = await self._call("load", weights)

    async def kill(self) -> None:
        await self._end("kill")

    async def close(self) -> None:
        await self._end("close")

    async def _begin(self, weights: Path | None) -> None:
        self._starts, self._begun = self._starts + 1, self.actor
        self._servers = await self._call("start", weights, self._starts, os.environ.get(TOKEN_VARIABLE))

    async def _end(self, method: str) -> None:
        """The servers would go with the actor, but only its answer tells that their memory is free."""
        actor, has_begun = self.actor, self._begun is self.actor
        self.actor = self._servers = None
        if actor is not None:
            try:
                with contextlib.suppress(EngineDown, TimeoutError):
                    if has_begun:
                        await asyncio.wait_for(actor.call("end", method), _KILL_SECONDS)
            finally:
                actor.kill()


class _Served:
    """In the actor. Whatever it does not define is the `ServerReplica`'s."""

    def __init__(self, plan: _Plan) -> None:
        self._plan = plan
        self._replica: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._replica, name)

    async def start(self, weights: Path | None, starts: int, token: str | None) -> Running:
        if token is not None:
            os.environ[TOKEN_VARIABLE] = token
        plan = self._plan
        spec = ServerSpec(chat=load_chat(plan.model), **plan.spec)
        spec = replace(spec, seed=derive_seed(spec.seed, starts))  # or each life would draw the same random numbers
        self._replica = make_replica(plan.config, spec, plan.index, LocalHost(plan.address))
        await self._replica.start(weights)
        running: Running = self._replica.running
        return running

    async def load(self, weights: Path) -> Running:
        """A server that reads a folder only when it starts has another address afterwards."""
        await self._replica.load(weights)
        running: Running = self._replica.running
        return running

    async def generate(self, request: Request) -> Reply:
        return split_reply(await self._replica.generate(request))

    async def end(self, method: str) -> None:
        if self._replica is not None:
            await getattr(self._replica, method)()
