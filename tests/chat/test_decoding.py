"""Responses that end together are decoded in a batch on another thread, to the text that each would have alone."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rollwright.chat.chat import Chat
from rollwright.chat.decoding import BatchDecoder
from tests import tiny

TOKENIZER = tiny.make_tokenizer()
RESPONSES = [np.random.default_rng(size).integers(len(TOKENIZER) + 3, size=size, dtype=np.int32) for size in range(99)]
TEXTS = [TOKENIZER.decode([token for token in ids.tolist() if token < len(TOKENIZER)]) for ids in RESPONSES]


def chat_of(tokenizer=TOKENIZER):
    return Chat(tokenizer, {}, False, frozenset({tiny.EOS}), None)


async def test_each_response_gets_its_own_text_and_most_come_from_one_batch_on_another_thread(monkeypatch):
    batches, decode_batch = [], Chat.decode_batch

    def spy(chat, batch):
        batches.append((threading.get_ident(), len(batch)))
        return decode_batch(chat, batch)

    monkeypatch.setattr(Chat, "decode_batch", spy)
    assert await asyncio.gather(*map(BatchDecoder(chat_of()), RESPONSES)) == TEXTS
    ((thread, size),) = batches
    assert thread != threading.get_ident() and size > 50


async def test_a_cancelled_response_leaves_the_others_their_texts():
    decode = BatchDecoder(chat_of())
    tasks = [asyncio.create_task(decode(ids)) for ids in RESPONSES]
    await asyncio.sleep(0)
    assert tasks.pop(80).cancel()
    assert await asyncio.gather(*tasks) == TEXTS[:80] + TEXTS[81:]


async def test_a_failed_batch_fails_its_responses(monkeypatch):
    monkeypatch.setattr(Chat, "decode_batch", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await asyncio.wait_for(asyncio.gather(*map(BatchDecoder(chat_of()), RESPONSES)), 20)


def test_a_tokenizer_that_decodes_in_its_own_way_does_so_in_a_batch_too():
    class Loud(type(TOKENIZER)):
        def _decode(self, *args, **kwargs):
            return super()._decode(*args, **kwargs).upper()

    loud = Loud(tokenizer_object=TOKENIZER.backend_tokenizer)
    assert chat_of(loud).decode_batch(RESPONSES) == [text.upper() for text in TEXTS]


def test_threads_may_decode_and_encode_at_once():
    chat = chat_of()
    ids = chat.encode("abc").tolist()
    work = [
        lambda: chat.decode_batch(RESPONSES) == TEXTS,
        lambda: list(map(chat.decode, RESPONSES)) == TEXTS,
        lambda: all(chat.encode("abc").tolist() == ids for _ in range(50)),
    ]
    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(lambda each: each(), work * 10))
