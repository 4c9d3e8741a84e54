"""The built-in engine in an actor."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rollwright.chat.loading import load_chat
from rollwright.cluster.broadcast import BroadcastSink, Manifest, ProcessGroup
from rollwright.cluster.placement import Place
from rollwright.cluster.replicas import ActorReplica, Reply, Surroundings, split_reply
from rollwright.core.errors import EngineDown, RunError
from rollwright.core.protocols import Progress
from rollwright.core.routes import resolve_routes
from rollwright.core.types import ABORTED, Generation, Request, Segment
from rollwright.engines.builtin.engine import BuiltinEngine
from rollwright.engines.config import EngineConfig
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.device import Device
from rollwright.models.loading import load_model, load_policy


@dataclass(frozen=True)
class EnginePlan:
    config: EngineConfig
    model: ModelConfig
    with_image: Segment | None


class ActorEngine(ActorReplica):
    def __init__(self, name: str, plan: EnginePlan, place: Place, around: Surroundings) -> None:
        super().__init__(name, place, around, _Served, plan)


def broadcast_to(address: str, timeout: float, engines: Sequence[Any]) -> BroadcastSink:
    """`address` is that of the learner's first rank."""
    key = " ".join(engine.life for engine in engines)
    return BroadcastSink(key, [engine.actor.handle for engine in engines], address, timeout)


class _Served:
    """In the actor. Whatever it does not define is the built-in engine's."""

    def __init__(self, plan: EnginePlan) -> None:
        self._plan, self._device = plan, Device(plan.model, plan.config.timeout)
        self._engine: Any = None
        self._model: Any = None
        self._group: ProcessGroup | None = None
        self._fetching: set[Request] = set()
        """Those that wait for their routes. The engine does not know them yet, so it cannot abort them."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def start(self, weights: Path | None) -> None:
        plan, device = self._plan, self._device
        chat = await device.prepare(partial(load_chat, plan.model))
        policy = await device.prepare(partial(load_policy, self._of(weights), LoraConfig(), device, 0, plan.with_image))
        self._model = policy.model.requires_grad_(False)
        self._engine = BuiltinEngine(plan.config, policy, device, chat.decode, Progress())
        await self._engine.pause()

    async def generate(self, request: Request) -> Reply:
        if request.routes is not None:
            self._fetching.add(request)
            try:
                routes = await asyncio.to_thread(resolve_routes, request.routes)
                if request not in self._fetching:
                    return split_reply(ABORTED)
            finally:
                self._fetching.discard(request)
            request = replace(request, routes=routes)
        try:
            generation: Generation = await self._engine.generate(request)
        except RunError as error:
            if await self._engine.health():
                raise
            raise EngineDown(str(error)) from error
        return split_reply(generation)

    async def abort(self, request_id: str) -> None:
        self._fetching = {request for request in self._fetching if request.id != request_id}
        await self._engine.abort(request_id)

    async def pause(self) -> None:
        self._fetching.clear()
        await self._engine.pause()

    async def load(self, weights: Path) -> None:
        def read() -> None:
            model, _ = load_model(self._of(weights), LoraConfig(), self._device, 0)
            self._model.load_state_dict(model.state_dict())

        self._engine.set_version(0)
        await self._device.run(read)

    async def join(self, address: str, port: int, rank: int, size: int, timeout: float) -> None:
        joining = partial(ProcessGroup.join, address, port, rank, size, self._device.torch, timeout)
        self._group = await self._device.run(joining)

    async def receive(self, manifest: Manifest) -> None:
        def take() -> None:
            assert self._group is not None
            held = self._model.state_dict()
            for name, tensor in self._group.receive(manifest):
                held[name].copy_(tensor)

        self._engine.set_version(0)
        await self._device.run(take)

    async def sleep(self) -> None:
        await self._engine.sleep()
        await self._device.run(partial(self._move, torch.device("cpu")))

    async def wake(self) -> None:
        await self._device.run(partial(self._move, self._device.torch))

    def _move(self, device: torch.device) -> None:
        for weight in self._model.parameters():
            weight.data = weight.data.to(device)
        self._device.tidy(for_others=True)

    def _of(self, weights: Path | None) -> ModelConfig:
        return self._plan.model if weights is None else self._plan.model.model_copy(update={"name": str(weights)})
