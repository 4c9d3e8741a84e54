"""Find the ways by which changed weights really arrive, since an engine may answer "ok" and keep some old ones."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollwright.algorithms.mismatch import exceeds
from rollwright.core.errors import EngineDown, InputError, LearnerDown, RunError
from rollwright.core.protocols import Engine, Replica
from rollwright.core.types import Mismatch
from rollwright.engines.config import EngineConfig
from rollwright.runtime.event_loop import gather_or_cancel
from rollwright.weight_sync.choice import Candidates
from rollwright.weight_sync.publisher import Publisher, Way

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    way: Way
    name: str
    """The way, with what carries it if it is a stream."""
    seconds: float
    """How long the weights took to arrive in the test."""
    reasons: Sequence[str]
    """Why no faster way was taken."""


class TransportSelfTest:
    """It perturbs the learner's weights, sends them, and probes the engines for them."""

    def __init__(
        self,
        config: EngineConfig,
        candidates: Candidates,
        publisher: Publisher,
        probe: Callable[[Engine], Awaitable[Mismatch]],
        limit: float,
    ) -> None:
        self._config, self._candidates, self._publisher, self._probe = config, candidates, publisher, probe
        self._pool, self._learner = publisher.pool, publisher.learner
        self._limit = 2 * limit  # a probe is short, and a perturbed model a noisy one
        self._attached = dict(zip(config.urls, self._pool.replicas, strict=False))
        """The servers of `engine.urls`, by their URL. They are the user's, and outlive the run."""
        self._tried: set[Way] = set()
        """The ways by which perturbed weights have replaced the engines' own."""
        self._faults: dict[str, str] = {}
        self._seconds: dict[str, float] = {}
        self._last_gap = 0.0

    async def run(self) -> Choice:
        """Set the publisher to the fastest way that works, or raise `InputError`.

        Engines that the run launched may be left with perturbed weights, so a publication must follow. The servers of
        `engine.urls` are given the model's own weights again, however the test ends.
        """
        wanted, candidates = self._config.transport, self._candidates
        if (wanted == "stream" and not candidates.streams) or (wanted == "adapter" and not candidates.adapter):
            why = " and ".join(candidates.ruled_out) or "it needs [lora] and a server"
            raise InputError(f'engine.transport is "{wanted}", which this engine does not offer here: {why}.')
        if not (candidates.files or candidates.streams):
            raise InputError(f"The servers of engine.urls take no folder, and {' and '.join(candidates.ruled_out)}.")
        self._publisher.verify = self._verify_restarted
        try:
            name = await self._choose_adapter() or await self._choose_for_whole_weights()
        except BaseException as error:
            if self._attached and self._tried:
                await self._restore_after(error)
            raise
        if absent := [url for url, replica in self._attached.items() if replica not in self._pool.replicas]:
            log.warning("%s Each is given sound weights if it comes back to the pool.", _left_altered(absent))
        reasons = [*candidates.ruled_out, *(f"the test by {way} failed" for way in self._faults)]
        reasons = reasons if wanted == "auto" else ["engine.transport asks for it"]
        return Choice(self._publisher.way, name, self._seconds[name], [] if name == "adapter" else reasons)

    async def _choose_adapter(self) -> str | None:
        if not self._candidates.adapter:
            return None
        if self._attached:  # an earlier run may have left them with its weights
            await self._learner.set_perturbed("no adapter")
            await self._works("disk", "the base model from disk")
        await self._learner.set_perturbed("adapter")
        works = not self._faults and await self._works("adapter", "adapter")
        await self._learner.set_perturbed(None)
        # In 16 bits the limit is wide enough to pass a server that ignores the adapter. That would now agree better.
        if works and (await self._probe(self._pool)).k3_kl <= self._last_gap:
            works, self._faults["adapter"] = False, f"k3 KL {self._last_gap:.2g}, and no more without the change"
        await self._pool.pause()
        if works:
            self._publisher.way = self._publisher.file_way = "adapter"
            await self._publisher.send(0, "adapter")
            return "adapter"
        await self._pool.on_each(lambda replica: replica.load_adapter(None))
        if self._config.transport == "adapter":
            raise self._nothing_works()
        return None

    async def _choose_for_whole_weights(self) -> str:
        """Files are tried even where there is a stream, since a restarted engine takes those."""
        publisher, wanted = self._publisher, self._config.transport
        await self._learner.set_perturbed("weights")
        by_files = await self._choose_files()
        if by_files:
            await self._learner.set_perturbed(None)  # back again, which is a change to the engines too
        by_stream = await self._choose_stream(by_files) if wanted in ("auto", "stream") else None
        await self._learner.set_perturbed(None)
        name = by_stream or (None if wanted == "stream" else by_files)
        if name is None:
            raise self._nothing_works()
        if self._faults.keys() - ({"adapter"} if self._attached else set()):  # the user's may not be set up for one
            log.warning("Weights did not arrive whole %s, so they go by %s.", self._listed_faults(), name)
        if self._attached and not (by_files and by_stream):  # the last weights sent were perturbed
            await self._pool.pause()
            await publisher.send(0, publisher.way)
        return name

    async def _choose_files(self) -> str | None:
        wanted = self._config.transport
        ways: list[Way] = [wanted] if wanted in ("disk", "restart") else ["disk", "restart"]
        if not self._candidates.files:
            self._publisher.file_way = "stream"
            return None
        for way in ways:
            if await self._works(way, way):
                self._publisher.way = self._publisher.file_way = way
                return way
        return None

    async def _choose_stream(self, by_files: str | None) -> str | None:
        for carrier, make_sink in self._candidates.streams.items():
            self._publisher.make_sink = make_sink
            if await self._works("stream", name := f"stream over {carrier}"):
                self._publisher.way = "stream"
                return name
            if by_files:  # the engines may wait for the rest. They come back on other weights than the next is to send.
                await self._learner.set_perturbed("weights")
                await self._pool.pause()
                await self._publisher.send(0, "restart")
                await self._learner.set_perturbed(None)
        return None

    async def _works(self, way: Way, name: str) -> bool:
        await self._pool.pause()
        self._tried.add(way)
        began = time.monotonic()
        try:
            await self._publisher.send(0, way, self._on_all)
        except LearnerDown:
            raise
        except RunError as error:
            self._faults[name] = str(error)
            return False
        self._seconds[name] = time.monotonic() - began
        await self._pool.resume()
        mismatch = await self._probe(self._pool)
        self._last_gap = mismatch.k3_kl
        if exceeds(mismatch, self._limit):
            self._faults[name] = f"k3 KL {mismatch.k3_kl:.2g}"
        return name not in self._faults

    async def _on_all(self, action: Callable[[Replica], Coroutine[Any, Any, None]]) -> None:
        """A failure counts against the way. The pool would restart the engine, which could then pass the probe."""
        try:
            async with asyncio.timeout(self._config.start_timeout):
                await gather_or_cancel(map(action, self._pool.replicas))
        except TimeoutError:
            raise EngineDown("Loading took longer than engine.start_timeout.") from None

    def _listed_faults(self) -> str:
        return ", ".join(f"by {name} ({fault})" for name, fault in self._faults.items())

    def _nothing_works(self) -> InputError:
        return InputError(
            "After a publication of changed weights, the engine's logprobs are not the learner's: "
            f"{self._listed_faults()}. It keeps some old weights, or computes another model. "
            "Try another engine.transport or engine.kind."
        )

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
            await self._learner.set_perturbed("no adapter")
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
        files, _ = await self._publisher.write_files("disk")

        async def load(replica: Replica) -> None:
            if "adapter" in self._tried:
                await replica.load_adapter(None)
            await replica.load(files)

        await asyncio.gather(*map(load, replicas), return_exceptions=True)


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
