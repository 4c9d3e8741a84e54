"""Weights for the built-in engine in the learner's own process: the very same tensors, or a copy of them."""

from functools import partial

from rollwright.engines.builtin.engine import BuiltinEngine
from rollwright.engines.pool import EnginePool
from rollwright.models.device import Device
from rollwright.models.language_model import LanguageModel
from rollwright.models.views import copy_weights
from rollwright.runtime.trace import on_track, span


class SharedWeights:
    """Nothing moves, because the engine holds the learner's tensors or the run has no learner."""

    def __init__(self, engine: BuiltinEngine | EnginePool) -> None:
        self._engine = engine

    async def publish(self, version: int) -> None:
        self._engine.set_version(version)


class CopiedWeights:
    """The engine serves a frozen copy, so that it can stay at one version while the learner moves on."""

    def __init__(self, engine: BuiltinEngine, learned: LanguageModel, served: LanguageModel, device: Device) -> None:
        self._engine, self._copy, self._device = engine, partial(copy_weights, learned, served), device

    async def publish(self, version: int) -> None:
        self._engine.set_version(version)
        with on_track("publisher"), span("copy", version=version):
            await self._device.run(self._copy)
