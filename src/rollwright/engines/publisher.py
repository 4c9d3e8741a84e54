"""Carry weights from a learner to a pool of engines in other processes."""

import asyncio
import logging
import shutil
from collections.abc import Awaitable, Callable, Sequence
from itertools import count
from pathlib import Path

from rollwright.algorithms.mismatch import exceeds
from rollwright.engines.pool import Pool
from rollwright.errors import InputError, LearnerDown, RunError
from rollwright.models.weights import FolderSink
from rollwright.protocols import Learner, Replica, WeightSink
from rollwright.types import Mismatch

log = logging.getLogger(__name__)

Streamer = Callable[[Sequence[Replica]], WeightSink | None]


class Publisher:
    def __init__(
        self, pool: Pool, learner: Learner, folder: Path, describe: Callable[[Path], None], streamer: Streamer
    ) -> None:
        """`describe` adds to a folder of weights whatever else makes it a model. Every node must see `folder`."""
        self._pool, self._learner, self._describe, self._streamer = pool, learner, describe, streamer
        self._folder, self._serials = folder, count()
        self._files: tuple[Path, int] | None = None
        self._version, self._steady = 0, asyncio.Lock()
        self.way = "disk"
        pool.revive = self._revive

    async def publish(self, version: int) -> None:
        async with self._steady:
            self._version, self._files = version, None
            if not (self.way == "stream" and await self._stream()):
                files, _ = await self._written()
                if self.way == "restart":
                    with self._pool.unwatched():
                        await self._pool.on_each(lambda replica: _restart(replica, files))
                else:
                    await self._pool.on_each(lambda replica: replica.load(files))
            self._pool.adopt(version)

    async def choose(self, wanted: str, probe: Callable[[], Awaitable[Mismatch]], limit: float) -> None:
        """Take the first way by which changed weights really arrive. An engine may answer "ok" and keep some old ones.

        The engines are left with those changed weights, so a publication must follow.
        """
        can_stream = self._streamer(self._pool.replicas) is not None
        if wanted == "stream" and not can_stream:
            raise InputError('engine.transport is "stream", which this engine does not offer here. Use "disk".')
        gaps: list[str] = []
        await self._learner.nudge()
        for self.way in ["stream"] * can_stream + ["disk", "restart"] if wanted == "auto" else [wanted]:
            await self._pool.pause()
            await self.publish(0)
            await self._pool.resume()
            if not exceeds(mismatch := await probe(), 2 * limit):  # the probe is short, and its model is a noisy one
                await self._learner.nudge()
                if gaps:
                    log.warning("Weights did not arrive whole %s, so they go by %s.", " or ".join(gaps), self.way)
                return
            gaps.append(f"by {self.way} (k3 KL {mismatch.k3_kl:.2g})")
        raise InputError(
            f"After a publication of changed weights, the engine's logprobs are not the learner's: {', '.join(gaps)}. "
            'It keeps some old weights, or computes another model. Try engine.transport = "auto", or another engine.'
        )

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _stream(self) -> bool:
        if not self._pool.replicas or (sink := self._streamer(self._pool.replicas)) is None:
            return False
        try:
            await self._learner.send_weights(sink)
        except LearnerDown:
            raise
        except (RunError, RuntimeError, OSError) as error:  # as when an engine dies in the middle of it
            log.warning("The stream of weights broke, so this version goes by disk. %s", str(error).split("\n")[0])
            return False
        return True

    async def _written(self) -> tuple[Path, int]:
        """The files of the last publication. If it had none, those of the learner's weights as they are now."""
        if self._files is None:
            self.close()
            (folder := self._folder / f"version-{self._version}-{next(self._serials)}").mkdir(parents=True)
            await self._learner.send_weights(FolderSink(folder))
            version = self._learner.version
            await asyncio.to_thread(self._describe, folder)
            self._files = folder, self._version if version is None else version
        return self._files

    async def _revive(self, replica: Replica, admit: Callable[[int], None]) -> None:
        if self.way != "restart":
            await replica.start()  # which may take minutes, in which the others go on
        async with self._steady:
            files, version = await self._written()
            await (replica.start if self.way == "restart" else replica.load)(files)
            admit(version)


async def _restart(replica: Replica, weights: Path) -> None:
    await replica.kill()
    await replica.start(weights)
