"""Start a replica's servers, or find those that are running, and wait until they answer."""

import asyncio
import contextlib
import os
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rollwright.core.errors import EngineDown
from rollwright.core.protocols import Host
from rollwright.engines.config import TOKEN_VARIABLE
from rollwright.engines.servers.backend import Launch, ServerBackend
from rollwright.engines.servers.client import Client, Server
from rollwright.engines.servers.host import GPU_PLACES

_GPU_FILE = "ROLLWRIGHT_GPU_FILE"
_LOG_LINES = 25


@dataclass(frozen=True)
class Running:
    """One life of a replica."""

    servers: Sequence[Server]
    """Those that hold the model."""
    router: Server | None = None
    life: str = field(default_factory=lambda: secrets.token_hex(8))


async def attach(dialect: ServerBackend, client: Client, url: str) -> Running:
    server = Server(url, os.environ.get(TOKEN_VARIABLE), dialect.config.server_gpus)
    deadline = time.monotonic() + dialect.config.start_timeout
    while (problem := await _problem(client, server, dialect.paused_health_path)) is not None:
        if time.monotonic() > deadline:
            raise EngineDown(f"No server came up within engine.start_timeout: {problem}")
        await asyncio.sleep(0.2)
    return Running([server])


async def launch(dialect: ServerBackend, client: Client, host: Host, name: str, model: str, seed: int) -> Running:
    """Even on loopback there is a token, because whoever can call a server can make it run code."""
    token = os.environ.get(TOKEN_VARIABLE) or secrets.token_hex(24)
    launches = await dialect.launches(host, model, seed)
    names = [name] if len(launches) == 1 else [f"{name}-{each.role}-{n}" for n, each in enumerate(launches)]
    logs = [dialect.spec.logs.absolute() / f"{each}.log" for each in names]
    deadline = time.monotonic() + dialect.config.start_timeout
    shares_gpus = dialect.spec.colocated and dialect.spec.device == "cuda"

    async def spawn(each: Launch, log: Path, first_gpu: int) -> None:
        environment = {**each.environment, TOKEN_VARIABLE: token}
        if len(launches) > 1 and each.gpus and dialect.spec.device == "cuda":
            environment[GPU_PLACES] = ",".join(map(str, range(first_gpu, first_gpu + each.gpus)))
        if shares_gpus and each.gpus:
            environment[_GPU_FILE] = str(log.with_suffix(".gpus"))
        await host.spawn(each.command, environment, log)

    async def answering(each: Launch, log: Path) -> Server:
        path = dialect.health_path if each.gpus else "/readiness"
        while (problem := await _problem(client, Server(each.url, token), path)) is not None:
            if not await host.is_running():
                raise EngineDown(f"{name} ended while it was starting.{_last_words(logs)}")
            if time.monotonic() > deadline:
                raise EngineDown(f"{name} did not start within engine.start_timeout: {problem}{_last_words([log])}")
            await asyncio.sleep(0.2)
        ids = log.with_suffix(".gpus").read_text().split()[: each.gpus] if shares_gpus and each.gpus else ()
        return Server(each.url, token, each.gpus, tuple(ids))

    holders = [(each, log) for each, log in zip(launches, logs, strict=True) if each.role != "router"]
    for number, (each, log) in enumerate(holders):
        await spawn(each, log, number * each.gpus)
    servers = [await answering(each, log) for each, log in holders]
    if len(holders) == len(launches):
        return Running(servers)
    await spawn(launches[-1], logs[-1], 0)
    return Running(servers, await answering(launches[-1], logs[-1]))


async def _problem(client: Client, server: Server, path: str) -> str | None:
    try:
        await client.get(server, path, 30)
    except EngineDown as error:
        return str(error)
    return None


def _last_words(logs: Sequence[Path]) -> str:
    words = ""
    for log in logs:
        with contextlib.suppress(OSError):
            lines = log.read_bytes()[-20_000:].decode(errors="replace").splitlines()[-_LOG_LINES:]
            words += f"\nThe end of {log}:\n" + "\n".join(f"  {line[:300]}" for line in lines)
    return words
