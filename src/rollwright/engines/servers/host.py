"""The address, the ports and the processes of one replica's servers."""

import asyncio
import json
import secrets
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from rollwright.core.redaction import known_secrets, remember
from rollwright.runtime.allocation import untuned_environment
from rollwright.runtime.supervised import HIDE_VARIABLE
from rollwright.runtime.supervisor import ChildProcess

_UNASSIGNED_PORTS = range(20_000, 32_000)
"""Above those of Ray's workers, and below those that the system hands out."""


class Host:
    """Where one replica's processes run, such as a prefill server, a decode server and their router."""

    def __init__(self, address: str = "127.0.0.1") -> None:
        """They listen on `address`, which is loopback unless other nodes must reach them."""
        self.address = address
        self._children: list[ChildProcess] = []
        self._ports: set[int] = set()

    def free_port(self) -> int:
        while True:
            with socket.socket(socket.AF_INET6 if ":" in self.address else socket.AF_INET) as probe:
                probe.bind((self.address, 0))
                port: int = probe.getsockname()[1]
            if port not in self._ports:  # a server binds its port long after it was given it
                self._ports.add(port)
                return port

    def free_ports(self, count: int) -> int:
        """Return the first of so many in a row on loopback, for a server that counts on from one that it is given."""
        for _ in range(1000):
            ports = range(first := secrets.choice(_UNASSIGNED_PORTS), first + count)
            if self._ports.isdisjoint(ports) and all(map(_is_free, ports)):
                self._ports.update(ports)
                return first
        raise OSError(f"No {count} ports in a row are free.")

    def url(self, port: int) -> str:
        return f"http://[{self.address}]:{port}" if ":" in self.address else f"http://{self.address}:{port}"

    async def spawn(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        """`environment` is added to this process's own. The child and its descendants do not outlive the run."""
        remember(environment, command)  # a server prints its arguments as it starts
        variables = {**untuned_environment(), "PYTHONUNBUFFERED": "1", **environment}
        variables[HIDE_VARIABLE] = json.dumps(known_secrets())
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            child = ChildProcess(command, env=variables, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        self._children.append(child)

    def is_running(self) -> bool:
        return bool(self._children) and all(each.poll() is None for each in self._children)

    async def kill(self) -> None:
        """On return their memory and ports are free."""
        children, self._children = self._children, []
        self._ports.clear()
        await asyncio.gather(*(each.stop() for each in children))


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True
