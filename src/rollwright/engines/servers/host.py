"""Servers as children of this process."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from rollwright.engines.servers import tether
from rollwright.errors import EngineDown

GPU_PLACES = "ROLLWRIGHT_GPU_PLACES"
"""In `spawn`'s environment: which of the host's GPUs the process gets, counted from 0, such as `2,3`."""
_KILL_SECONDS = 60


class LocalHost:
    """It may hold several processes, such as a prefill server, a decode server and their router."""

    def __init__(self, address: str = "127.0.0.1") -> None:
        self._address = address
        self._tethers: list[subprocess.Popen[bytes]] = []
        self._given: set[int] = set()

    async def endpoint(self) -> tuple[str, int]:
        while True:
            with socket.socket(socket.AF_INET6 if ":" in self._address else socket.AF_INET) as probe:
                probe.bind((self._address, 0))
                port = probe.getsockname()[1]
            if port not in self._given:  # a server binds its port long after it was given it
                self._given.add(port)
                return self._address, port

    async def spawn(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        """`environment` is added to this process's own."""
        variables = {**os.environ, "PYTHONUNBUFFERED": "1", **environment}
        if places := variables.pop(GPU_PLACES, None):
            own = os.environ.get("CUDA_VISIBLE_DEVICES")
            chosen = [own.split(",")[int(place)] if own else place for place in places.split(",")]
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(chosen)
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            self._tethers.append(tethered(command, env=variables, stdin=subprocess.DEVNULL, stdout=file, stderr=file))

    async def is_running(self) -> bool:
        return bool(self._tethers) and all(each.poll() is None for each in self._tethers)

    async def kill(self) -> None:
        """On return their memory and ports are free."""
        tethers, self._tethers = self._tethers, []
        self._given.clear()
        await end_tethered(tethers)


def tethered(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Neither it nor its descendants outlive this process."""
    # -P keeps the modules beside the script from shadowing others. A new session keeps Ctrl-C from reaching the
    # command before the run has dealt with it.
    held = [sys.executable, "-P", tether.__file__, str(os.getpid()), *command]
    return subprocess.Popen(held, start_new_session=True, **options)


async def end_tethered(tethers: Sequence[subprocess.Popen[bytes]]) -> None:
    dying = [process for each in tethers for process in _kill(each)]
    deadline = time.monotonic() + _KILL_SECONDS
    while dying := [each for each in dying if _is_alive(each)]:
        if time.monotonic() > deadline:
            raise EngineDown(f"Process {dying[0].pid} is still there {_KILL_SECONDS} s after it was killed.")
        await asyncio.sleep(0.02)


def _kill(head: subprocess.Popen[bytes]) -> list[psutil.Process]:
    killed = tether.kill_descendants(psutil.Process(head.pid)) if head.poll() is None else []
    # A tether that ended by itself left nothing. If something else has killed it, its group still holds the server.
    if head.returncode is None or head.returncode < 0:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(head.pid, signal.SIGKILL)
    head.wait()
    return killed


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
