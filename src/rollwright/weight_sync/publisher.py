"""Carry weights from the learner to a pool of engines: by a stream, by files, or by a restart on those files."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from rollwright.core.errors import EngineDown, LearnerDown
from rollwright.core.protocols import Replica, WeightReceiver, WeightSink, WeightSource
from rollwright.engines.backends import SERVERS
from rollwright.engines.config import EngineConfig, EngineSpec
from rollwright.engines.pool import EnginePool
from rollwright.engines.servers.backend import WeightApi
from rollwright.runtime.trace import on_track, span
from rollwright.weight_sync.broadcast import BroadcastSink
from rollwright.weight_sync.cuda_ipc import IpcSink
from rollwright.weight_sync.files import FolderSink, PublishedFolder

log = logging.getLogger(__name__)

Way = Literal["stream", "disk", "restart"]
MakeSink = Callable[[Sequence[WeightReceiver]], WeightSink]


def choose_stream(config: EngineConfig, spec: EngineSpec, actor_timeout: float) -> MakeSink | None:
    """The kind of stream that these engines can take, if there is one."""
    if config.kind == "builtin" and not (spec.colocated and spec.on_gpu):  # NCCL cannot join two ranks on one GPU
        return partial(BroadcastSink, WeightApi(), actor_timeout)
    if config.is_server and spec.on_gpu:
        sink = IpcSink if spec.colocated else BroadcastSink
        return partial(sink, SERVERS[config.name](config, spec), config.start_timeout)
    return None


class Publisher:
    def __init__(
        self,
        pool: EnginePool,
        learner: WeightSource,
        folder: PublishedFolder,
        describe: Callable[[Path], None],
        make_sink: MakeSink | None,
    ) -> None:
        """`describe` adds to a folder of weights whatever else makes it a model. Every node must see `folder`."""
        self.pool, self.learner, self.make_sink = pool, learner, make_sink
        self._folder, self._describe = folder, describe
        self.way: Way = "disk"
        self.file_way: Way = "disk"
        """How weights reach an engine that has been started again."""
        self.verify: Callable[[Replica, int], Awaitable[None]] | None = None
        """It raises `EngineDown` if an engine that has been started again does not hold the given version."""
        self._files: tuple[Path, int] | None = None
        self._version, self._sending = 0, asyncio.Lock()
        pool.revive = self._revive

    async def publish(self, version: int) -> None:
        try:
            with on_track("publisher"), span(self.way, version=version):
                await self.send(version, self.way)
        except EngineDown as error:  # Only a stream raises it. The engines that are left may still wait for the rest.
            log.warning("The stream of weights broke, so the engines are started again on this version. %s", error)
            await self.send(version, "restart")

    async def send(self, version: int, way: Way) -> None:
        async with self._sending:
            self._version, self._files = version, None
            if way == "stream":
                await self.stream_to(self.pool.replicas)
            elif way == "restart":
                files, _ = await self._current_files()
                await self.pool.restart_all(files)
            else:
                files, _ = await self._current_files()
                await self.pool.on_each(lambda replica: replica.load(files))
            self.pool.set_version(version)

    async def stream_to(self, replicas: Sequence[Replica]) -> None:
        assert self.make_sink is not None
        if not replicas:
            return  # each takes files when it comes back
        try:
            receivers = [receiver for replica in replicas for receiver in replica.receivers()]
            await self.learner.send_weights(self.make_sink(receivers))
        except LearnerDown:
            raise
        except (RuntimeError, OSError) as error:
            raise EngineDown(str(error).partition("\n")[0]) from error

    async def write_files(self) -> tuple[Path, int]:
        """Write the learner's weights to a new model folder, and return it with their version."""
        folder = self._folder.new("version")
        with span("write files"):
            await self.learner.send_weights(FolderSink(folder))
        version = self._version if self.learner.version is None else self.learner.version
        await asyncio.to_thread(self._describe, folder)
        return folder, version

    async def _current_files(self) -> tuple[Path, int]:
        """The files of the last publication. If it had none, those of the learner's weights as they are now."""
        if self._files is None:
            self._folder.remove("version")
            self._files = await self.write_files()
        return self._files

    async def _revive(self, replica: Replica, admit: Callable[[int], None]) -> None:
        if self.file_way == "disk":
            await replica.start()  # which may take minutes, in which the others go on
        async with self._sending:
            files, version = await self._current_files()
            if self.file_way == "disk":
                await replica.load(files)
            else:
                await replica.start(files)
            if self.verify is not None:
                await self.verify(replica, version)
            admit(version)
