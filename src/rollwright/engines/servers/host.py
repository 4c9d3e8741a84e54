"""Servers as children of this process."""

import asyncio
import json
import os
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from rollwright.core.redaction import known_secrets, remember
from rollwright.runtime.allocation import untuned_environment
from rollwright.runtime.supervised import HIDE_VARIABLE
from rollwright.runtime.supervisor import ChildProcess

GPU_PLACES = "ROLLWRIGHT_GPU_PLACES"
"""In `spawn`'s environment: which of the host's GPUs the process gets, counted from 0, such as `2,3`."""


class LocalHost:
    """It may hold several processes, such as a prefill server, a decode server and their router."""

    def __init__(self, address: str = "127.0.0.1") -> None:
        self._address = address
        self._children: list[ChildProcess] = []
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
        variables = {**untuned_environment(), "PYTHONUNBUFFERED": "1", **environment}
        if places := variables.pop(GPU_PLACES, None):
            own = os.environ.get("CUDA_VISIBLE_DEVICES")
            chosen = [own.split(",")[int(place)] if own else place for place in places.split(",")]
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(chosen)
        # A server prints its arguments as it starts.
        remember(environment, command)
        variables[HIDE_VARIABLE] = json.dumps(known_secrets())
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            child = ChildProcess(command, env=variables, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        self._children.append(child)

    async def is_running(self) -> bool:
        return bool(self._children) and all(each.poll() is None for each in self._children)

    async def kill(self) -> None:
        """On return their memory and ports are free."""
        children, self._children = self._children, []
        self._given.clear()
        await asyncio.gather(*(each.stop() for each in children))
