"""The relay between a sandbox and the endpoint, here between two sockets of the test's own."""

import asyncio
import socket

from rollwright.agents import relay


async def test_bytes_pass_both_ways_and_a_client_that_leaves_makes_room_for_the_next(monkeypatch):
    monkeypatch.setattr(relay, "_MOST_CONNECTIONS", 1)
    events, large = [], bytes(range(256)) * 4096

    async def echo(reader, writer):
        events.append("came")
        while chunk := await reader.read(1 << 16):
            writer.write(chunk)
        events.append("left")
        writer.close()

    async with asyncio.timeout(30), await asyncio.start_server(echo, "127.0.0.1") as server:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            relaying = asyncio.create_task(relay.relay(listener, *server.sockets[0].getsockname()))
            from_first, to_first = await asyncio.open_connection(*listener.getsockname())
            from_second, to_second = await asyncio.open_connection(*listener.getsockname())
            to_first.write(large)
            to_second.write(b"next")
            assert (await from_first.readexactly(len(large)) == large, events) == (True, ["came"])
            to_first.close()
            assert (await from_second.readexactly(4), events) == (b"next", ["came", "left", "came"])
            relaying.cancel()
            assert await from_second.read() == b""
            to_second.close()
