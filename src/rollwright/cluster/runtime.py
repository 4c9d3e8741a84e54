"""Start a private Ray, or join the one that the config names."""

import logging
import os
import secrets
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rollwright.core.errors import InputError

_MANY_MACHINES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
"""Its name aside, this is what keeps Ray on loopback, on Linux too."""
_LOOPBACK = "lo0" if os.uname().sysname == "Darwin" else "lo"
_PRIVATE = {
    _MANY_MACHINES: "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # one for the process, since Ray reads it once
}


@contextmanager
def connected(address: str | None, slots: int) -> Iterator[None]:
    """A private Ray is given at least `slots` CPUs. Its processes end with this one, however that ends."""
    with _environment({"RAY_USAGE_STATS_ENABLED": "0"} | (_PRIVATE if address is None else {})):
        ray = _import_ray()
        if ray.is_initialized():
            raise InputError("This process is connected to a Ray cluster already. Call ray.shutdown() first.")
        options: dict[str, Any] = {"address": address}
        if address is None:  # "local" starts a new one, whatever RAY_ADDRESS says and whichever is running here
            options = {"address": "local", "include_dashboard": False, "num_cpus": max(slots, os.cpu_count() or 1)}
        with _keeping_sigterm():
            try:
                ray.init(**options, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, RuntimeError, ValueError) as error:
                what = "start Ray" if address is None else f"join the Ray cluster at {address} (cluster.address)"
                raise InputError(f"Cannot {what}: {error}") from error
        try:
            yield
        finally:
            ray.shutdown()


def _import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise InputError("[cluster] needs Ray. Install `rollwright[ray]`.") from error
    # Ray reads that variable once, as it is imported, and an earlier run in this process may have wanted otherwise.
    constants: Any = ray._private.ray_constants
    constants.ENABLE_RAY_CLUSTER = os.environ.get(_MANY_MACHINES, "1") != "0"
    return ray


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray would exit on it, where the run is to save first."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
