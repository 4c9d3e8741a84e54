"""The built-in engine in an actor."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rollwright.cluster.actors import Actor
from rollwright.cluster.broadcast import BroadcastSink, Group, Manifest
from rollwright.cluster.placement import Place
from rollwright.engines.builtin.engine import BuiltinEngine
from rollwright.engines.config import EngineConfig
from rollwright.errors import EngineDown, RunError
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.device import Device
from rollwright.models.loading import load_chat, load_model, load_policy, model_class
from rollwright.protocols import LogprobKind, Progress
from rollwright.types import Generation, Request, Segment


@dataclass(frozen=True)
class EnginePlan:
    config: EngineConfig
    model: ModelConfig
    with_image: Segment | None


class ActorEngine:
    logprob_kind: LogprobKind = "tempered"

    def __init__(self, name: str, plan: EnginePlan, place: Place, logs: Path, progress: Progress) -> None:
        self.name, self._plan, self._progress = name, plan, progress
        self._spawn = partial(Actor, name, place, logs, EngineDown)
        self.actor: Actor | None = None
        self.life = ""
        """Differs after each start."""

    async def start(self, weights: Path | None = None) -> None:
        self.actor, self.life = self._spawn(), uuid.uuid4().hex
        await self.actor.build(_Served, self._plan)
        await self._call("start", weights)

    async def kill(self) -> None:
        if self.actor is not None:
            self.actor.kill()
        self.actor = None

    async def load(self, weights: Path) -> None:
        await self._call("load", weights)

    async def counters(self) -> Mapping[str, float]:
        return {}

    async def generate(self, request: Request) -> Generation:
        generation: Generation = await self._call("generate", request)
        self._progress.count_tokens(len(generation.ids))
        return generation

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

    async def _call(self, method: str, *args: Any) -> Any:
        if self.actor is None:
            raise EngineDown(f"{self.name} is not running.")
        return await self.actor.call(method, *args)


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
        self._group: Group | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def start(self, weights: Path | None) -> None:
        plan, device = self._plan, self._device
        chat = await device.prepare(partial(load_chat, plan.model))
        policy = await device.prepare(partial(load_policy, self._of(weights), LoraConfig(), device, 0, plan.with_image))
        self._model = policy.model.requires_grad_(False)
        self._engine = BuiltinEngine(plan.config, policy, device, chat.decode, Progress())
        await self._engine.pause()

    async def generate(self, request: Request) -> Generation:
        try:
            generation: Generation = await self._engine.generate(request)
        except RunError as error:
            if await self._engine.health():
                raise
            raise EngineDown(str(error)) from error
        return generation

    async def load(self, weights: Path) -> None:
        def read() -> None:
            model, _ = load_model(self._of(weights), LoraConfig(), self._device, 0, model_class(str(weights)))
            self._model.load_state_dict(model.state_dict())

        self._engine.adopt(0)
        await self._device.run(read)

    async def join(self, address: str, port: int, rank: int, size: int, timeout: float) -> None:
        joining = partial(Group.join, address, port, rank, size, self._device.torch, timeout)
        self._group = await self._device.run(joining)

    async def receive(self, manifest: Manifest) -> None:
        def take() -> None:
            assert self._group is not None
            held = self._model.state_dict()
            for name, tensor in self._group.receive(manifest):
                held[name].copy_(tensor)

        self._engine.adopt(0)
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
