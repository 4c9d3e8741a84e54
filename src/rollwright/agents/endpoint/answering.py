"""Send the answer to a request while the model samples it, and keep the connection alive meanwhile."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from rollwright.agents.endpoint.api import ApiError, ApiRequest, Json, event
from rollwright.agents.messages import Refused, Reply
from rollwright.agents.streaming import Send
from rollwright.chat.streaming import Piece

KEEP_ALIVE_SECONDS = 5.0


@dataclass(frozen=True)
class Answering:
    """The answer to one HTTP request. `sample` makes the reply, `answer` its JSON, and `report` an error's."""

    body: ApiRequest
    name: str
    """The unique part of the ids in the answer."""
    prompt_tokens: int
    sample: Callable[[Send | None], Coroutine[Any, Any, Reply]]
    answer: Callable[[Reply], Json]
    report: Callable[[Exception], ApiError]

    async def respond(self, request: web.Request) -> web.StreamResponse:
        """Send the answer. The status waits until there is something to send, so an earlier error is raised."""
        body, events = self.body, self.body.events(self.name)
        content_type = "text/event-stream" if body.stream else "application/json"
        response = web.StreamResponse(headers={"content-type": content_type, "cache-control": "no-cache"})

        async def write(lines: Iterable[str]) -> None:
            begin = events.begin(self.prompt_tokens) if body.stream and not response.prepared else ()
            text = "".join([*begin, *lines])
            await response.prepare(request)
            await response.write(text.encode())

        pieces: asyncio.Queue[Piece | None] = asyncio.Queue()
        replying = asyncio.create_task(self.sample(pieces.put if body.stream else None))
        replying.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while True:
                try:
                    async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                        piece = await pieces.get()
                except TimeoutError:
                    await write(events.keep_alive() if body.stream else " ")
                    continue
                if piece is None:
                    break
                await write(events.add(piece))
            if replying.cancelled():
                raise Refused("The rollout has ended.")
            answer = self.answer(reply := replying.result())
            await write(events.end(reply, answer) if body.stream else [json.dumps(answer)])
        except Exception as error:
            if not response.prepared:
                raise
            if request.transport is None or request.transport.is_closing():
                return response
            # The status has been sent. A client whose connection breaks asks again, and is then refused at once.
            described = body.error(self.report(error))
            if body.stream:
                await write([event({"type": "error", **described})])
            else:
                request.transport.abort()
        finally:
            replying.cancel()
        return response
