"""How processes find each other to form a group."""

import socket
from datetime import timedelta

from torch._C._distributed_c10d import TCPStore


def open_store(address: str, timeout: float) -> TCPStore:
    """On a free port of this address alone. By itself PyTorch would listen on every interface."""
    listener = socket.create_server((address, 0))
    port, waiting = listener.getsockname()[1], timedelta(seconds=timeout)
    return TCPStore(address, port, None, True, waiting, False, master_listen_fd=listener.detach(), use_libuv=False)


def join_store(address: str, port: int, timeout: float) -> TCPStore:
    return TCPStore(address, port, None, False, timedelta(seconds=timeout), use_libuv=False)
