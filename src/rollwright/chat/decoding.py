"""Decode the responses that end together in one batch, off the event loop's thread."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from rollwright.core.requests import Ids

if TYPE_CHECKING:
    from rollwright.chat.chat import Chat

_TOKENS_AT_ONCE = 1_000
"""Decoding this many takes under a millisecond, which is less than the wait for another thread."""


class BatchDecoder:
    """In each turn of the loop, the first few tokens are decoded at once, and the others make up a batch."""

    def __init__(self, chat: "Chat") -> None:
        self._chat = chat
        self._tokens: int | None = None
        """How many were asked for in this turn, if any were."""
        self._waiting: dict[asyncio.Future[str], Ids] = {}

    async def __call__(self, ids: Ids) -> str:
        loop = asyncio.get_running_loop()
        if self._tokens is None:
            loop.call_soon(self._end_turn)
        self._tokens = (self._tokens or 0) + len(ids)
        if self._tokens <= _TOKENS_AT_ONCE:
            return self._chat.decode(ids)
        text: asyncio.Future[str] = loop.create_future()
        self._waiting[text] = ids
        return await text

    def _end_turn(self) -> None:
        waiting, self._waiting, self._tokens = self._waiting, {}, None
        if waiting:
            batch = asyncio.get_running_loop().run_in_executor(None, self._chat.decode_batch, list(waiting.values()))
            batch.add_done_callback(partial(_hand_out, list(waiting)))


def _hand_out(texts: Sequence[asyncio.Future[str]], batch: asyncio.Future[list[str]]) -> None:
    error = batch.exception()
    for index, text in enumerate(texts):
        if text.cancelled():
            continue
        if error is None:
            text.set_result(batch.result()[index])
        else:
            text.set_exception(error)
