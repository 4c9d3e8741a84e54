"""Give a user's servers their weights back, after a test of the transport that did not end well."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial

from rollwright.core.errors import RunError
from rollwright.core.protocols import Replica
from rollwright.engines.config import EngineConfig

log = logging.getLogger(__name__)

Send = Callable[[Sequence[Replica]], Awaitable[None]]
"""Sends the learner's weights to paused servers."""
Check = Callable[[Replica], Awaitable[bool]]


async def restore(
    config: EngineConfig, servers: Mapping[str, Replica], ways: Sequence[Send], is_sound: Check
) -> dict[str, Replica]:
    """Send the weights by each way in turn, and return the servers that could not be shown to hold them.

    `ways` are those that sent the changed weights. One that carries only a part puts back the part that it changed.
    """
    patience = min(config.start_timeout, config.health_timeout * config.health_misses)
    altered = dict(servers)
    for send in ways:
        reached = await _passing(altered, _reach, patience)
        if not reached:
            break
        try:
            await send(list(reached.values()))
        except RunError as error:
            log.warning("Sending the weights back failed: %s", error)
        for url in await _passing(reached, partial(_resume_and_check, is_sound), config.timeout):
            del altered[url]
    return altered


def left_altered(urls: Iterable[str]) -> str:
    """The sentences that tell the user which servers not to trust."""
    return (
        f"The test of the transport may have left altered weights in {', '.join(urls)}. "
        "Restart each of those servers before anything else uses it."
    )


async def _passing(servers: Mapping[str, Replica], check: Check, seconds: float) -> dict[str, Replica]:
    """The servers that pass the check. One that raises or takes too long has not passed, and holds up no other."""

    async def passes(replica: Replica) -> bool:
        async with asyncio.timeout(seconds):
            return await check(replica)

    results = await asyncio.gather(*map(passes, servers.values()), return_exceptions=True)
    return {url: servers[url] for url, result in zip(servers, results, strict=True) if result is True}


async def _reach(replica: Replica) -> bool:
    """Pause a server, attaching to it again if the connection was given up."""
    if not await replica.health():
        await replica.kill()
        await replica.start()
    await replica.pause()
    return True


async def _resume_and_check(is_sound: Check, replica: Replica) -> bool:
    await replica.resume()
    return await is_sound(replica)
