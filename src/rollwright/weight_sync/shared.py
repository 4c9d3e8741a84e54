"""How the built-in engine comes by the learner's weights."""

from functools import partial

from rollwright.engines.builtin.engine import BuiltinEngine
from rollwright.models.device import Device
from rollwright.models.language_model import LanguageModel
from rollwright.models.views import copy_weights
from rollwright.runtime.trace import on_track, span


class SharedWeights:
    """For a learner and an engine that hold the very same tensors: nothing moves."""

    def __init__(self, engine: BuiltinEngine) -> None:
        self._engine = engine

    async def publish(self, version: int) -> None:
        self._engine.set_version(version)


class CopiedWeights:
    """For an engine that serves a frozen copy, so that it can stay at one version while the learner moves on."""

    def __init__(self, engine: BuiltinEngine, learned: LanguageModel, served: LanguageModel, device: Device) -> None:
        self._engine, self._copy, self._device = engine, partial(copy_weights, learned, served), device

    async def publish(self, version: int) -> None:
        self._engine.set_version(version)
        with on_track("publisher"), span("copy", version=version):
            await self._device.run(self._copy)
