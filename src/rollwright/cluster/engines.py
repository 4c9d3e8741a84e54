"""Engines in actors: the driver's proxy for one, and the built-in engine as a replica with weights of its own."""

import asyncio
import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import ray
import torch
from ray.exceptions import GetTimeoutError, RayError

from rollwright.chat.loading import load_chat
from rollwright.cluster.actors import Actor
from rollwright.cluster.placement import Place
from rollwright.core.errors import EngineDown, RoutesLost, RunError
from rollwright.core.protocols import Post, Progress, Replica, WeightReceiver
from rollwright.core.requests import ABORTED, Generation, Request
from rollwright.core.routes import Routes, RoutesHandle, RoutesPiece, RouteStore, resolve_routes
from rollwright.core.types import derive_seed
from rollwright.engines.backends import SERVERS
from rollwright.engines.builtin.engine import BuiltinEngine, MemoryBudget
from rollwright.engines.config import TOKEN_VARIABLE, EngineConfig, EngineSpec
from rollwright.engines.servers.host import Host
from rollwright.engines.servers.replica import ServerReplica
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.device import Device
from rollwright.models.loading import load_model, load_policy
from rollwright.weight_sync.broadcast import TorchGroup, join_store

_KILL_SECONDS = 90


def _in_actor(method: str) -> Any:
    """Make a method that calls its namesake in the actor."""

    async def call(self: "RemoteReplica") -> Any:
        return await self._live_actor().call(method)

    return call


class RemoteReplica(Replica):
    """The proxy for a built-in engine or a server's client in an actor. Replies are read there, and routes stay there.

    Each start takes a new actor, since the old one may be dead or frozen.
    """

    pause = _in_actor("pause")
    resume = _in_actor("resume")
    sleep = _in_actor("sleep")
    wake = _in_actor("wake")
    counters = _in_actor("counters")
    context = _in_actor("context")

    def __init__(
        self, config: EngineConfig, spec: EngineSpec, index: int, place: Place, store: RouteStore, progress: Progress
    ) -> None:
        self._config, self._spec, self._index, self._place = config, spec, index, place
        self._store, self._progress = store, progress
        self.name = f"host-{index}" if config.is_server else f"engine-{index}"
        # Making a server's backend refuses what it cannot do, before any process is started.
        self.logprob_kind = SERVERS[config.name](config, spec).logprob_kind if config.is_server else "tempered"
        self._actor: Actor | None = None
        self._starts, self._has_servers = 0, False
        self._receivers: Sequence[WeightReceiver] = ()

    async def start(self, weights: Path | None = None) -> None:
        self._actor = actor = Actor(self.name, self._place, self._spec.logs, EngineDown, leaves_results=True)
        self._starts += 1
        if self._config.is_server:
            seed = derive_seed(self._spec.seed, self._starts)  # or each start would draw the same random numbers
            spec = replace(self._spec, seed=seed)
            token = os.environ.get(TOKEN_VARIABLE)
            await actor.build(_server_replica, self._config, spec, self._index, self._place.address, token)
            self._has_servers = True
            await actor.call("start", weights)
            self._receivers = await actor.call("receivers")
        else:  # this loads weights, for which the pool has the deadline
            await actor.build(ActorEngine.create, self._config, self._spec, weights, timeout=None)
            self._receivers = [_ActorReceiver(f"ray://{self._place.address}", actor)]

    async def kill(self) -> None:
        await self._end("kill")

    async def close(self) -> None:
        await self._end("close")

    async def generate(self, request: Request) -> Generation:
        reply, key = await self._live_actor().call_and_leave(_split_routes, "generate", request)
        generation, stored = cast(tuple[Generation, RoutesPiece | None], reply)
        self._progress.count_tokens(len(generation.ids))
        routes = None if stored is None else RoutesHandle(self._store, (replace(stored, key=key),))
        return replace(generation, routes=routes)

    async def load(self, weights: Path) -> None:
        await self._live_actor().call("load", weights)
        if self._has_servers:  # one that reads a folder only when it starts has another address now
            self._receivers = await self._live_actor().call("receivers")

    async def load_adapter(self, folder: Path | None) -> None:
        await self._live_actor().call("load_adapter", folder)

    def receivers(self) -> Sequence[WeightReceiver]:
        return self._receivers

    async def health(self) -> bool:
        return self._actor is not None and await self._actor.call("health")

    async def _end(self, method: str) -> None:
        """Servers would go with the actor, but only its answer tells that their memory is free."""
        actor, has_servers = self._actor, self._has_servers
        self._actor, self._has_servers = None, False
        if actor is None:
            return
        try:
            if has_servers:
                with contextlib.suppress(EngineDown, TimeoutError):
                    await asyncio.wait_for(actor.call(method), _KILL_SECONDS)
        finally:
            actor.kill()

    def _live_actor(self) -> Actor:
        if self._actor is None:
            raise EngineDown(f"{self.name} is not running.")
        return self._actor


def _split_routes(generation: Generation) -> tuple[tuple[Generation, RoutesPiece | None], Routes | None]:
    """Split a generation into the part for the driver, and the routes that stay on the actor's node."""
    routes = resolve_routes(generation.routes)
    stored = None if routes is None else RoutesPiece.of(routes, key=None)
    return (replace(generation, routes=None), stored), routes


@dataclass(frozen=True)
class ObjectStore:
    """Routes in Ray's object store, by Ray's references. An object dies with its owner, so the driver owns them all."""

    timeout: float

    def put(self, routes: Routes) -> object:
        return ray.put(routes)

    def get(self, keys: Sequence[Any]) -> list[Routes]:
        try:
            return ray.get(list(keys), timeout=self.timeout)
        except GetTimeoutError:
            raise RunError(f"A rollout's routes have not arrived in {self.timeout:g} s (cluster.timeout).") from None
        except RayError as error:
            raise RoutesLost(
                f"A rollout's routes are gone, as when the node that sampled it is lost ({type(error).__name__})."
            ) from None


def _server_replica(config: EngineConfig, spec: EngineSpec, index: int, address: str, token: str | None) -> Replica:
    if token is not None:
        os.environ[TOKEN_VARIABLE] = token
    return ServerReplica(SERVERS[config.name](config, spec), index, Host(address), load_chat(spec.model), Progress())


@dataclass(frozen=True)
class _ActorReceiver(WeightReceiver):
    """It takes a `WeightApi`'s calls as the methods of an `ActorEngine`."""

    actor: Actor

    async def post(self, post: Post, seconds: float) -> None:
        await self.actor.call(post.path.removeprefix("/"), post.body, seconds)


class ActorEngine(BuiltinEngine):
    """The built-in engine in an actor, where it has weights of its own."""

    _model: ModelConfig
    _group: TorchGroup
    _pauses = 0

    @classmethod
    async def create(cls, config: EngineConfig, spec: EngineSpec, weights: Path | None) -> Self:
        model = spec.model if weights is None else spec.model.model_copy(update={"name": str(weights)})
        device = Device(model, config.timeout)
        chat = await device.prepare(partial(load_chat, spec.model))
        policy = await device.prepare(partial(load_policy, model, LoraConfig(), device, 0, spec.sample_image))
        policy.model.requires_grad_(False)
        engine = cls(config, policy, device, chat.decode, Progress(), MemoryBudget(while_asleep=0), chat.tokenizer)
        engine._model = model
        await engine.pause()
        return engine

    async def generate(self, request: Request) -> Generation:
        if request.routes is not None:
            pauses = self._pauses
            request = replace(request, routes=await asyncio.to_thread(resolve_routes, request.routes))
            if self._pauses > pauses:  # the engine did not know the request yet, so that pause could not abort it
                return ABORTED
        try:
            return await super().generate(request)
        except RunError as error:
            if await self.health():
                raise
            raise EngineDown(str(error)) from error

    async def pause(self) -> None:
        self._pauses += 1
        await super().pause()

    async def sleep(self) -> None:
        await super().sleep()
        await self._device.run(partial(self._move_to, torch.device("cpu")))

    async def wake(self) -> None:
        await self._device.run(partial(self._move_to, self._device.torch))

    async def counters(self) -> Mapping[str, float]:
        return {"flops": self._core.flops}

    async def load(self, weights: Path) -> None:
        def read() -> None:
            config = self._model.model_copy(update={"name": str(weights)})
            model, _ = load_model(config, LoraConfig(), self._device, 0)
            self._policy.model.load_state_dict(model.state_dict())

        self.set_version(0)
        await self._device.run(read)

    async def init_weights_update_group(self, info: Mapping[str, Any], seconds: float) -> None:
        def join() -> None:
            store = join_store(info["master_address"], info["master_port"], seconds)
            self._group = TorchGroup(info, store, self._device.torch, seconds)
            self._group.connect()

        await self._device.run(join)

    async def update_weights_from_distributed(self, bucket: Mapping[str, Any], seconds: float) -> None:
        def receive() -> None:
            held = self._policy.model.state_dict()
            for name, dtype, shape in zip(bucket["names"], bucket["dtypes"], bucket["shapes"], strict=True):
                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=self._device.torch)
                self._group.broadcast([tensor])
                held[name].copy_(tensor)

        self.set_version(0)
        await self._device.run(receive)

    def _move_to(self, device: torch.device) -> None:
        for weight in self._policy.model.parameters():
            weight.data = weight.data.to(device)
        self._device.tidy()
