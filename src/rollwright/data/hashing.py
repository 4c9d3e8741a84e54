"""Hash rows and prompts. Stored runs hold the hashes, so what they are computed from may never change."""

import hashlib
import json
from collections.abc import Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain
from typing import Any

from rollwright.core.types import Content, Message, Schemas
from rollwright.data.columns import Row
from rollwright.data.images import IMAGE_PARTS

_PIECE = 1 << 20
"""A longer text is encoded piece by piece, so that a huge row is not copied once more."""


def hash_rows(digest: "hashlib._Hash", rows: Sequence[Row]) -> None:
    try:  # several times as fast, where all is text
        text = "\0".join(chain.from_iterable(chain.from_iterable(row.items() for row in rows)))
    except TypeError:
        text = json.dumps(rows, default=_cell_text, skipkeys=True)
    _update(digest, text)


def prompt_key(
    content: Content, image_hashes: Sequence[bytes] = (), tools: Schemas = (), row: Row | None = None
) -> bytes:
    """Return eight bytes that equal prompts share.

    Plain text equals a user's message with that text, and white space at the ends of a message does not count.
    With `row`, its columns count too.
    """
    text = content.strip() if isinstance(content, str) else _messages_text(content)
    if len(text) <= _PIECE and not (image_hashes or tools or row):
        return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    digest = hashlib.blake2b(b"".join(image_hashes), digest_size=8)
    _update(digest, text)
    if tools:
        _update(digest, _as_json(tools))
    if row:
        _update(digest, _as_json(row))
    return digest.digest()


def _messages_text(messages: Sequence[Message]) -> str:
    texts = []
    for message in messages:
        content = message.get("content") or ""
        if not isinstance(content, str):
            content = "".join("\1" if part.get("type") in IMAGE_PARTS else part["text"].strip() for part in content)
        calls = _as_json(message["tool_calls"]) if message.get("tool_calls") else ""
        texts += [message["role"], content.strip() + calls]
    return texts[1] if len(messages) == 1 and texts[0] == "user" else "\0".join(texts)


def _as_json(value: Any) -> str:
    """Write JSON with sorted keys. The round trip first makes all keys text, so that they can be sorted."""
    return json.dumps(json.loads(json.dumps(value, default=_cell_text, skipkeys=True)), sort_keys=True)


def _update(digest: "hashlib._Hash | hashlib.blake2b", text: str) -> None:
    for start in range(0, len(text), _PIECE):
        digest.update(text[start : start + _PIECE].encode(errors="surrogatepass"))


def _cell_text(value: object) -> str:
    """Other objects are known by their type, since their text may hold an address, which differs on a resume."""
    return str(value) if isinstance(value, Decimal | date | time | timedelta) else type(value).__name__
