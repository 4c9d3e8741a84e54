"""Start a private Ray, or join the one that the config names."""

import logging
import os
import secrets
import signal
from contextlib import AsyncExitStack
from typing import Any

from rollwright.core.errors import InputError
from rollwright.runtime.dispatcher import dispatcher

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


def connect(address: str | None, slots: int, cleanup: AsyncExitStack) -> None:
    """A private Ray is given at least `slots` CPUs. Its processes end with this one, however that ends."""
    variables = {"RAY_USAGE_STATS_ENABLED": "0"} | (_PRIVATE if address is None else {})
    for name in variables.keys() - os.environ.keys():
        os.environ[name] = variables[name]
        cleanup.callback(os.environ.pop, name, None)
    ray = _import_ray()
    if ray.is_initialized():
        raise InputError("This process is connected to a Ray cluster already. Call ray.shutdown() first.")
    options: dict[str, Any] = {"address": address}
    if address is None:  # "local" starts a new one, whatever RAY_ADDRESS says and whichever is running here
        options = {"address": "local", "include_dashboard": False, "num_cpus": max(slots, os.cpu_count() or 1)}
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(**options, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        what = "start Ray" if address is None else f"join the Ray cluster at {address} (cluster.address)"
        raise InputError(f"Cannot {what}: {error}") from error
    finally:  # Ray's own handler would exit, where the run is to save first
        if on_sigterm is not None and dispatcher.main is not None:  # only the main thread can set a handler
            dispatcher.main.loop.call_soon_threadsafe(signal.signal, signal.SIGTERM, on_sigterm)
    cleanup.callback(ray.shutdown)


def _import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise InputError("[cluster] needs Ray. Install `rollwright[ray]`.") from error
    # Ray reads that variable once, as it is imported, and an earlier run in this process may have wanted otherwise.
    constants: Any = ray._private.ray_constants
    constants.ENABLE_RAY_CLUSTER = os.environ.get(_MANY_MACHINES, "1") != "0"
    return ray
