"""Find the ways by which changed weights really arrive, since an engine may answer "ok" and keep some old ones."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence

from rollwright.algorithms.mismatch import exceeds
from rollwright.core.errors import EngineDown, InputError, LearnerDown, RunError
from rollwright.core.protocols import Engine, Replica
from rollwright.core.types import Mismatch
from rollwright.engines.config import EngineConfig
from rollwright.weight_sync.publisher import Publisher, Way

log = logging.getLogger(__name__)


class TransportSelfTest:
    """It perturbs the learner's weights, sends them, and probes the engines for them."""

    def __init__(
        self, config: EngineConfig, publisher: Publisher, probe: Callable[[Engine], Awaitable[Mismatch]], limit: float
    ) -> None:
        self._config, self._publisher, self._probe = config, publisher, probe
        self._pool, self._learner = publisher.pool, publisher.learner
        self._limit = 2 * limit  # a probe is short, and a perturbed model a noisy one
        self._attached = dict(zip(config.urls, self._pool.replicas, strict=False))
        """The servers of `engine.urls`, by their URL. They are the user's, and outlive the run."""
        self._tried: set[Way] = set()
        self._faults: dict[Way, str] = {}

    async def run(self) -> None:
        """Set the publisher to the fastest way that works, or raise `InputError`.

        Engines that the run launched may be left with perturbed weights, so a publication must follow. The servers of
        `engine.urls` are given the model's own weights again, however the test ends.
        """
        if self._config.transport == "stream" and self._publisher.make_sink is None:
            raise InputError('engine.transport is "stream", which this engine does not offer here. Use "disk".')
        self._publisher.verify = self._verify_restarted
        try:
            await self._choose()
        except BaseException as error:
            if self._attached and self._tried:
                await self._restore_after(error)
            raise
        if absent := [url for url, replica in self._attached.items() if replica not in self._pool.replicas]:
            log.warning("%s Each is given sound weights if it comes back to the pool.", _left_altered(absent))

    async def _choose(self) -> None:
        """Files are tried even where there is a stream, since a restarted engine takes those."""
        publisher, wanted = self._publisher, self._config.transport
        file_ways: list[Way] = [wanted] if wanted in ("disk", "restart") else ["disk", "restart"]
        await self._learner.set_perturbed(True)
        for way in file_ways:
            files_work = await self._works(way)
            if files_work:
                publisher.way = publisher.file_way = way
                await self._learner.set_perturbed(False)  # back again, which is a change to the engines too
                break
        may_stream = wanted in ("auto", "stream") and publisher.make_sink is not None
        streams = may_stream and await self._works("stream")
        if streams:
            publisher.way = "stream"
        await self._learner.set_perturbed(False)
        found = ", ".join(f"by {way} ({fault})" for way, fault in self._faults.items())
        if not (streams or (files_work and wanted != "stream")):
            raise InputError(
                f"After a publication of changed weights, the engine's logprobs are not the learner's: {found}. "
                "It keeps some old weights, or computes another model. Try another engine.transport or engine.kind."
            )
        if self._faults:
            log.warning("Weights did not arrive whole %s, so they go by %s.", found, publisher.way)
        if "stream" in self._faults:
            await self._pool.pause()
            await publisher.send(0, "restart")
        elif self._attached and not (files_work and streams):  # the last weights sent were perturbed
            await self._pool.pause()
            await publisher.send(0, publisher.way)

    async def _works(self, way: Way) -> bool:
        await self._pool.pause()
        self._tried.add(way)
        try:
            await self._publisher.send(0, way)
        except LearnerDown:
            raise
        except RunError as error:
            self._faults[way] = str(error)
            return False
        await self._pool.resume()
        mismatch = await self._probe(self._pool)
        if exceeds(mismatch, self._limit):
            self._faults[way] = f"k3 KL {mismatch.k3_kl:.2g}"
        return way not in self._faults

    async def _verify_restarted(self, replica: Replica, version: int) -> None:
        """If the learner has moved on meanwhile, the two cannot be compared, and the next step's check must do."""
        await replica.resume()
        mismatch = await self._probe(replica)
        await replica.pause()
        if self._learner.version in (None, version) and exceeds(mismatch, 5 * self._limit):
            raise EngineDown(f"It came back with other weights than the learner's (k3 KL {mismatch.k3_kl:.2g}).")

    async def _restore_after(self, error: BaseException) -> None:
        """Give the user's servers the model's own weights. If any may lack them, raise `error` with that added."""
        altered = dict(self._attached)
        log.warning("The test of the transport has changed the weights of engine.urls. Putting them back.")
        try:
            await self._pool.stop_using()
            await self._learner.set_perturbed(False)
            # By each way that sent the perturbed weights: one that carries only a part puts that part back.
            if self._tried - {"stream"}:
                altered = await self._restore(altered, self._load_files)
            if "stream" in self._tried:
                altered = await self._restore(altered, self._publisher.stream_to)
        except Exception as failure:  # as when the learner is down. The first error is the one to report.
            log.warning("The weights could not be put back: %s", failure)
        except BaseException:
            log.warning(_left_altered(altered))
            raise
        if altered and isinstance(error, InputError | RunError):
            raise type(error)(f"{error} {_left_altered(altered)}") from error
        if altered:
            log.warning(_left_altered(altered))

    async def _restore(
        self, servers: dict[str, Replica], send: Callable[[Sequence[Replica]], Awaitable[None]]
    ) -> dict[str, Replica]:
        """Send the weights to the servers that can be reached, and return those that are not shown to hold them."""

        async def is_sound(replica: Replica) -> bool:
            await replica.resume()
            return not exceeds(await self._probe(replica), self._limit)

        config = self._config
        seconds = min(config.start_timeout, config.health_timeout * config.health_misses)
        reached = await _passing(servers, _reach_and_pause, seconds)
        if not reached:
            return servers
        try:
            await send(list(reached.values()))
        except RunError as error:
            log.warning("Sending the weights back failed: %s", error)
        sound = await _passing(reached, is_sound, config.timeout)
        return {url: replica for url, replica in servers.items() if url not in sound}

    async def _load_files(self, replicas: Sequence[Replica]) -> None:
        """The last folder is not removed first, since a server may still be reading it."""
        files, _ = await self._publisher.write_files()
        await asyncio.gather(*(replica.load(files) for replica in replicas), return_exceptions=True)


async def _passing(
    servers: Mapping[str, Replica], check: Callable[[Replica], Awaitable[bool]], seconds: float
) -> dict[str, Replica]:
    """The servers that pass the check. One that raises or takes too long has not passed, and holds up no other."""

    async def passes(replica: Replica) -> bool:
        async with asyncio.timeout(seconds):
            return await check(replica)

    results = await asyncio.gather(*map(passes, servers.values()), return_exceptions=True)
    return {url: servers[url] for url, result in zip(servers, results, strict=True) if result is True}


async def _reach_and_pause(replica: Replica) -> bool:
    if not await replica.health():  # the connection may have been given up
        await replica.kill()
        await replica.start()
    await replica.pause()
    return True


def _left_altered(urls: Iterable[str]) -> str:
    return (
        f"The test of the transport may have left altered weights in {', '.join(urls)}. "
        "Restart each of those servers before anything else uses it."
    )
