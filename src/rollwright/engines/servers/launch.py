"""Launch a replica's servers as children of this process, or attach to one that runs, and wait until they answer."""

import contextlib
import os
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import tenacity

from rollwright.core.errors import EngineDown
from rollwright.engines.config import TOKEN_VARIABLE
from rollwright.engines.servers.backend import Launch, ServerBackend
from rollwright.engines.servers.client import Server
from rollwright.engines.servers.host import Host

_GPU_FILE = "ROLLWRIGHT_GPU_FILE"
_LOG_LINES = 25
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
"""They are meant for the learner. Expandable segments cannot be put to sleep."""


async def attach(backend: ServerBackend, url: str) -> Server:
    server = Server(url, os.environ.get(TOKEN_VARIABLE), gpus=backend.config.server_gpus)
    try:
        await _wait_for(server, backend.paused_health_path, backend.config.start_timeout, lambda: True)
    except EngineDown as error:
        raise EngineDown(f"No server came up within engine.start_timeout: {error}") from None
    return server


async def launch(backend: ServerBackend, host: Host, name: str, model: str, seed: int) -> list[Server]:
    """A router comes last. Even on loopback there is a token, since whoever can call a server can make it run code."""
    token = os.environ.get(TOKEN_VARIABLE) or secrets.token_hex(24)
    spec, launches = backend.spec, backend.launches(host, model, seed)
    names = [name] if len(launches) == 1 else [f"{name}-{each.role}-{n}" for n, each in enumerate(launches)]
    logs = [spec.logs.absolute() / f"{each}.log" for each in names]
    deadline = time.monotonic() + backend.config.start_timeout
    shares_gpus = spec.colocated and spec.on_gpu

    async def started(process: Launch, log: Path) -> Server:
        path = "/readiness" if process.role == "router" else backend.health_path
        try:
            await _wait_for(Server(process.url, token), path, deadline - time.monotonic(), host.is_running)
        except EngineDown as error:
            if not host.is_running():
                raise EngineDown(f"{name} ended while it was starting.{_log_tails(logs)}") from None
            raise EngineDown(f"{name} did not start within engine.start_timeout: {error}{_log_tails([log])}") from None
        gpu_ids = log.with_suffix(".gpus").read_text().split() if shares_gpus and process.gpus else []
        return Server(process.url, token, gpus=process.gpus, gpu_ids=tuple(gpu_ids[: process.gpus]))

    workers = [(process, log) for process, log in zip(launches, logs, strict=True) if process.role != "router"]
    for number, (process, log) in enumerate(workers):
        environment = {**spec.nccl_variables, **process.environment, TOKEN_VARIABLE: token}
        if len(launches) > 1 and spec.on_gpu:
            environment["CUDA_VISIBLE_DEVICES"] = _visible_devices(number * process.gpus, process.gpus)
        if shares_gpus:
            environment[_GPU_FILE] = str(log.with_suffix(".gpus"))
            environment |= dict.fromkeys(_ALLOCATOR_SETTINGS, "")
        await host.spawn(process.command, environment, log)
    servers = [await started(process, log) for process, log in workers]
    if launches[-1].role == "router":
        await host.spawn(launches[-1].command, {**launches[-1].environment, TOKEN_VARIABLE: token}, logs[-1])
        servers.append(await started(launches[-1], logs[-1]))
    return servers


async def _wait_for(server: Server, path: str, seconds: float, is_running: Callable[[], bool]) -> None:
    """Ask until the server answers. Raise the last failure once the time is up or the server has ended."""
    retry = tenacity.retry_if_exception(lambda error: isinstance(error, EngineDown) and is_running())
    stop, wait = tenacity.stop_after_delay(seconds), tenacity.wait_fixed(0.2)
    await tenacity.AsyncRetrying(retry=retry, stop=stop, wait=wait, reraise=True)(server.get, path, 30)


def _visible_devices(first: int, count: int) -> str:
    """Name `count` of the GPUs that this process sees, from its `first` on."""
    own = os.environ.get("CUDA_VISIBLE_DEVICES")
    return ",".join(own.split(",")[index] if own else str(index) for index in range(first, first + count))


def _log_tails(logs: Sequence[Path]) -> str:
    text = ""
    for log in logs:
        with contextlib.suppress(OSError):
            lines = log.read_bytes()[-20_000:].decode(errors="replace").splitlines()[-_LOG_LINES:]
            text += f"\nThe end of {log}:\n" + "\n".join(f"  {line[:300]}" for line in lines)
    return text
