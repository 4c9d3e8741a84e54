"""Carry weights from a learner to a pool of engines in other processes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from rollwright.algorithms.mismatch import exceeds
from rollwright.core.errors import EngineDown, InputError, LearnerDown, RunError
from rollwright.core.protocols import Engine, Learner, Replica, WeightSink
from rollwright.core.types import Mismatch
from rollwright.engines.pool import Pool
from rollwright.models.weights import FolderSink
from rollwright.runtime.trace import on_track, span
from rollwright.weight_sync.folder import PublishedFolder
from rollwright.weight_sync.restoration import Send, left_altered, restore

log = logging.getLogger(__name__)

Streamer = Callable[[Sequence[Replica]], WeightSink | None]
Probe = Callable[[Engine], Awaitable[Mismatch]]


class _BrokenStream(RunError):
    pass


class Publisher:
    def __init__(
        self, pool: Pool, learner: Learner, folder: Path, describe: Callable[[Path], None], streamer: Streamer
    ) -> None:
        """`describe` adds to a folder of weights whatever else makes it a model. Every node must see `folder`."""
        self._pool, self._learner, self._describe, self._streamer = pool, learner, describe, streamer
        self._folder = PublishedFolder(folder)
        self._files: tuple[Path, int] | None = None
        self._version, self._steady = 0, asyncio.Lock()
        self._streams, self._by_files = False, "disk"
        self._probe: Probe | None = None
        self._limit = 0.0
        self._tried: set[str] = set()
        """The ways by which the test of the transport has begun to send weights."""
        pool.revive = self._revive

    @property
    def way(self) -> str:
        return "stream" if self._streams else self._by_files

    async def publish(self, version: int) -> None:
        try:
            with on_track("publisher"), span(self.way, version=version):
                await self._send(version, self.way)
        except _BrokenStream as error:  # as when an engine dies in the middle of it; the others may still wait for it
            log.warning("The stream of weights broke, so the engines are started again on this version. %s", error)
            await self._send(version, "restart")

    async def choose(self, wanted: str, probe: Probe, limit: float) -> None:
        """Find the ways by which changed weights really arrive. An engine may answer "ok" and keep some old ones.

        Files are tried even where there is a stream, since a restarted engine takes those. Engines that the run
        launched may be left with changed weights, so a publication must follow. The servers of `engine.urls` are
        given the model's own weights again, however the test ends.
        """
        streams = wanted in ("auto", "stream") and self._streamer(self._pool.replicas) is not None
        if wanted == "stream" and not streams:
            raise InputError('engine.transport is "stream", which this engine does not offer here. Use "disk".')
        self._probe, self._limit = probe, 2 * limit  # a probe is short, and a changed model a noisy one
        try:
            await self._test_ways(wanted, probe, streams=streams)
        except BaseException as error:
            if self._pool.attached and self._tried:
                await self._restore_after(error, probe)
            raise
        if absent := [url for url, replica in self._pool.attached.items() if replica not in self._pool.replicas]:
            log.warning("%s Each is given sound weights if it comes back to the pool.", left_altered(absent))

    async def _test_ways(self, wanted: str, probe: Probe, *, streams: bool) -> None:
        faults: dict[str, str] = {}

        async def works(way: str) -> bool:
            await self._pool.pause()
            self._tried.add(way)
            try:
                await self._send(0, way)
            except LearnerDown:
                raise
            except RunError as error:
                faults[way] = str(error)
                return False
            await self._pool.resume()
            if exceeds(mismatch := await probe(self._pool), self._limit):
                faults[way] = f"k3 KL {mismatch.k3_kl:.2g}"
            return way not in faults

        await self._learner.set_perturbed(True)
        for way in ("disk", "restart") if wanted in ("auto", "stream") else (wanted,):
            if by_files := await works(way):
                self._by_files = way
                await self._learner.set_perturbed(False)  # back again, which is a change to the engines too
                break
        self._streams = streams and await works("stream")
        await self._learner.set_perturbed(False)
        found = ", ".join(f"by {way} ({fault})" for way, fault in faults.items())
        if not (self._streams or (by_files and wanted != "stream")):
            raise InputError(
                f"After a publication of changed weights, the engine's logprobs are not the learner's: {found}. "
                "It keeps some old weights, or computes another model. Try another engine.transport or engine.kind."
            )
        if faults:
            log.warning("Weights did not arrive whole %s, so they go by %s.", found, self.way)
        if "stream" in faults:
            await self._pool.pause()
            await self._send(0, "restart")
        elif self._pool.attached and not (by_files and self._streams):  # the last weights sent were the changed ones
            await self._pool.pause()
            await self._send(0, self.way)

    async def _restore_after(self, error: BaseException, probe: Probe) -> None:
        """Give the user's servers the model's own weights. If any may lack them, raise `error` with that added."""

        async def is_sound(replica: Replica) -> bool:
            return not exceeds(await probe(replica), self._limit)

        ways: list[Send] = []
        if self._tried - {"stream"}:
            ways.append(self._load_anew)
        if "stream" in self._tried:
            ways.append(self._stream)
        altered = dict(self._pool.attached)
        log.warning("The test of the transport has changed the weights of engine.urls. Putting them back.")
        try:
            await self._pool.disband()
            await self._learner.set_perturbed(False)
            altered = await restore(self._pool.config, altered, ways, is_sound)
        except Exception as failure:  # as when the learner is down. The first error is the one to report.
            log.warning("The weights could not be put back: %s", failure)
        except BaseException:
            log.warning(left_altered(altered))
            raise
        if altered and isinstance(error, InputError | RunError):
            raise type(error)(f"{error} {left_altered(altered)}") from error
        if altered:
            log.warning(left_altered(altered))

    async def _load_anew(self, replicas: Sequence[Replica]) -> None:
        """The last folder is not removed first, since a server may still be reading it."""
        files, _ = await self._write()
        await asyncio.gather(*(replica.load(files) for replica in replicas), return_exceptions=True)

    async def _send(self, version: int, way: str) -> None:
        async with self._steady:
            self._version, self._files = version, None
            if way == "stream":
                await self._stream(self._pool.replicas)
            elif way == "restart":
                files, _ = await self._written()
                with self._pool.unwatched():
                    await self._pool.on_each(lambda replica: _restart(replica, files))
            else:
                files, _ = await self._written()
                await self._pool.on_each(lambda replica: replica.load(files))
            self._pool.set_version(version)

    async def _stream(self, replicas: Sequence[Replica]) -> None:
        if not replicas:
            return  # each takes files when it comes back
        sink = self._streamer(replicas)
        assert sink is not None
        try:
            await self._learner.send_weights(sink)
        except LearnerDown:
            raise
        except (RuntimeError, OSError) as error:
            raise _BrokenStream(str(error).partition("\n")[0]) from error

    async def _written(self) -> tuple[Path, int]:
        """The files of the last publication. If it had none, those of the learner's weights as they are now."""
        if self._files is None:
            self._folder.remove("version")
            folder, version = await self._write()
            self._files = folder, self._version if version is None else version
        return self._files

    async def _write(self) -> tuple[Path, int | None]:
        """Write the learner's weights to a new model folder, and return it with their version."""
        folder = self._folder.new("version")
        with span("write files"):
            await self._learner.send_weights(FolderSink(folder))
        version = self._learner.version
        await asyncio.to_thread(self._describe, folder)
        return folder, version

    async def _revive(self, replica: Replica, admit: Callable[[int], None]) -> None:
        if self._by_files != "restart":
            await replica.start()  # which may take minutes, in which the others go on
        async with self._steady:
            files, version = await self._written()
            await (replica.start if self._by_files == "restart" else replica.load)(files)
            await self._test(replica, version)
            admit(version)

    async def _test(self, replica: Replica, version: int) -> None:
        """If the learner has moved on meanwhile, the two cannot be compared, and the next step's check must do."""
        if self._probe is not None:
            await replica.resume()
            mismatch = await self._probe(replica)
            await replica.pause()
            if self._learner.version in (None, version) and exceeds(mismatch, 5 * self._limit):
                raise EngineDown(f"It came back with other weights than the learner's (k3 KL {mismatch.k3_kl:.2g}).")


async def _restart(replica: Replica, weights: Path) -> None:
    await replica.kill()
    await replica.start(weights)
