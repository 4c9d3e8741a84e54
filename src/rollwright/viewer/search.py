"""Search the texts that the page shows of a rollout. static/search.js does the same for an exported page."""

import json
from collections.abc import Iterator
from itertools import chain, compress
from typing import Any

from rollwright.runs.jsonl import Row


def matches(row: Row, search: str, *, only_written: bool) -> bool:
    """Tell whether a rollout holds the text, in any case. `only_written` keeps to what the model wrote."""
    texts = _written_texts(row) if only_written else _all_texts(row)
    return any(search.lower() in text.lower() for text in texts)


def _written_texts(row: Row) -> Iterator[str]:
    """An assistant's message with no trained tokens, such as an example in the prompt, is not the model's."""
    if not row.get("conversations"):
        yield row["response"]
        return
    messages = chain.from_iterable(row["conversations"])
    if row.get("replies"):
        written = list(compress(messages, chain.from_iterable(row["replies"])))
    else:
        written = [message for message in messages if message.get("role") == "assistant"]
    for message in written:
        yield from _message_texts(message)


def _all_texts(row: Row) -> Iterator[str]:
    prompt = row["prompt"] if isinstance(row["prompt"], list) else [row["prompt"]]
    for messages in (prompt, *(row.get("conversations") or [[row["response"]]])):
        for message in messages:
            yield from _message_texts(message)
    yield _as_text(row.get("label"))
    yield _as_text(row.get("error"))


def _message_texts(message: Any) -> Iterator[str]:
    if not (isinstance(message, dict) and message.get("role")):
        yield _as_text(message)
        return
    yield _as_text(message.get("reasoning_content"))
    content = message.get("content")
    yield "\n".join(map(_part_text, content)) if isinstance(content, list) else _as_text(content)
    for call in message.get("tool_calls") or ():
        function = call.get("function", {}) if isinstance(call, dict) else {}
        yield f"{_as_text(function.get('name'))} {_as_text(function.get('arguments'))}"


def _part_text(part: Any) -> str:
    if not isinstance(part, dict):
        return _as_text(part)
    return "⟨image⟩" if str(part.get("type")).startswith("image") else _as_text(part.get("text", part))


def _as_text(value: Any) -> str:
    """Write a value as the page does, so that an object's keys are found too."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
