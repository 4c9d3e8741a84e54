"""A message's content is text or a list of parts. These read both forms, and turn each into the other."""

from collections.abc import Sequence

from rollwright.core.types import Message


def first_question(messages: Sequence[Message]) -> str:
    return next((text_of(message) for message in messages if message["role"] == "user"), "")


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def has_image(message: Message) -> bool:
    return isinstance(parts := message.get("content"), list) and any("text" not in part for part in parts)


def with_text(message: Message) -> Message:
    """Most text-only templates would print a list of content parts as Python code."""
    return {**message, "content": text_of(message)} if isinstance(message.get("content"), list) else message


def with_parts(message: Message) -> Message:
    """Some vision templates would drop a content that is plain text."""
    if isinstance(text := message.get("content"), str):
        return {**message, "content": [{"type": "text", "text": text}]}
    return message
