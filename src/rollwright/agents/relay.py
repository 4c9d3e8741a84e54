"""Forward the connections of a listening socket to one address."""

import asyncio
import contextlib
import socket

_MOST_CONNECTIONS = 32
"""Any more wait their turn, so that a program cannot use up the run's file descriptors."""


async def relay(listener: socket.socket, host: str, port: int) -> None:
    """Run until cancelled, which closes every connection."""
    listener.setblocking(False)
    slots = asyncio.Semaphore(_MOST_CONNECTIONS)
    async with asyncio.TaskGroup() as connections:
        while True:
            await slots.acquire()
            client, _ = await asyncio.get_running_loop().sock_accept(listener)
            connections.create_task(_forward(client, host, port)).add_done_callback(lambda _: slots.release())


async def _forward(client: socket.socket, host: str, port: int) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        from_client, to_client = await asyncio.open_connection(sock=client)
        cleanup.callback(to_client.transport.abort)
        from_server, to_server = await asyncio.open_connection(host, port)
        cleanup.callback(to_server.transport.abort)
        await asyncio.gather(_copy(from_client, to_server), _copy(from_server, to_client))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """When one side ends, close the other. That is how the endpoint learns that its client has gone."""
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while chunk := await reader.read(1 << 16):
            writer.write(chunk)
            await writer.drain()
    with contextlib.suppress(OSError):
        await writer.wait_closed()
