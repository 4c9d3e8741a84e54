"""Pass a reply's text on while the engine samples it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from rollwright.chat.streaming import Piece, ReplyStream
from rollwright.core.protocols import Generate
from rollwright.core.requests import Generation, Request

Send = Callable[[Piece], Awaitable[None]]


async def generate_streaming(generate: Generate, request: Request, stream: ReplyStream, send: Send) -> Generation:
    """Sample, and `send` the text as it comes. A slow `send` holds up no other request.

    Afterwards, `stream.rest` has the text that is yet to be sent.
    """
    drawn: asyncio.Queue[Sequence[int]] = asyncio.Queue()
    generating = asyncio.ensure_future(generate(replace(request, on_tokens=drawn.put_nowait)))
    generating.add_done_callback(lambda _: drawn.put_nowait(()))
    try:
        while ids := await drawn.get():
            for piece in stream.add(token for token in ids if token not in request.sampling.stop_ids):
                await send(piece)
        return generating.result()
    finally:
        generating.cancel()
