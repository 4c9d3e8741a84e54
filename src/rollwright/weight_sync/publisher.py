"""Carry weights from the learner to a pool of engines: the adapter alone, a stream, files, or a restart on files."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, Literal

from rollwright.core.errors import EngineDown, LearnerDown
from rollwright.core.protocols import Replica, WeightSource
from rollwright.engines.pool import EnginePool
from rollwright.runtime.trace import on_track, span
from rollwright.weight_sync.choice import MakeSink
from rollwright.weight_sync.files import FolderSink, PublishedFolder

log = logging.getLogger(__name__)

Way = Literal["adapter", "stream", "disk", "restart"]
OnEach = Callable[[Callable[[Replica], Coroutine[Any, Any, None]]], Awaitable[None]]


class Publisher:
    def __init__(
        self, pool: EnginePool, learner: WeightSource, folder: PublishedFolder, describe: Callable[[Path], None]
    ) -> None:
        """`describe` adds to a folder of weights whatever else makes it a model. Every node must see `folder`."""
        self.pool, self.learner = pool, learner
        self._folder, self._describe = folder, describe
        self.way: Way = "disk"
        self.make_sink: MakeSink | None = None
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
            await (self.pool.on_each(_leave_pool) if self.file_way == "stream" else self.send(version, "restart"))

    async def send(self, version: int, way: Way, on_each: OnEach | None = None) -> None:
        """By default an engine that fails to load the files leaves the pool, and takes them when it comes back."""
        async with self._sending:
            self._version, self._files = version, None
            if way == "stream":
                await self.stream_to(self.pool.replicas)
            elif way == "restart":
                await self.pool.restart_all((await self._current_files(way))[0])
            else:
                files, _ = await self._current_files(way)
                await (on_each or self.pool.on_each)(lambda replica: _load(replica, way, files))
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

    async def write_files(self, way: Way) -> tuple[Path, int]:
        """Write the learner's adapter or its whole model to a new folder, and return that with their version."""
        folder = self._folder.new("version")
        with span("write files"):
            if way == "adapter":
                await self.learner.export_adapter(folder)
            else:
                await self.learner.send_weights(FolderSink(folder))
        version = self._learners_version()
        if way != "adapter":
            await asyncio.to_thread(self._describe, folder)
        return folder, version

    def _learners_version(self) -> int:
        return self._version if self.learner.version is None else self.learner.version

    async def _current_files(self, way: Way) -> tuple[Path, int]:
        """The files of the last publication. If it had none, those of the learner's weights as they are now."""
        if self._files is None:
            self._folder.remove("version")
            self._files = await self.write_files(way)
        return self._files

    async def _revive(self, replica: Replica, admit: Callable[[int], None]) -> None:
        way = self.file_way
        if way != "restart":
            await replica.start()  # which may take minutes, in which the others go on
        async with self._sending:
            if way == "stream":
                await self.stream_to([replica])
                version = self._learners_version()
            else:
                files, version = await self._current_files(way)
                await (replica.start(files) if way == "restart" else _load(replica, way, files))
            if self.verify is not None:
                await self.verify(replica, version)
            admit(version)


async def _leave_pool(replica: Replica) -> None:
    raise EngineDown("It may hold only a part of the new weights.")


async def _load(replica: Replica, way: Way, files: Path) -> None:
    await (replica.load_adapter(files) if way == "adapter" else replica.load(files))
