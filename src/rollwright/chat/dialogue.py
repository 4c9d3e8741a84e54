"""The tokens of a conversation, turn by turn, such that no sampled token is ever decoded and tokenized again."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from rollwright.core.errors import InputError
from rollwright.core.types import Message, Picture, Schemas, Segment

if TYPE_CHECKING:
    from rollwright.chat.chat import Chat

_MARK = "9f3c0a71d5e8"


class TooLong(ValueError):
    pass


@dataclass(frozen=True)
class Passage:
    """Text for the model to read, and its tokens."""

    text: str
    tokens: Segment


class Dialogue:
    def __init__(self, chat: "Chat") -> None:
        self.chat = chat
        self._ends = {token: text for token in chat.stop_ids if (text := chat.decode([token]))}
        self._read = lru_cache(4)(self._read_anew)  # a group's rollouts begin alike, and can share their pixels

    def opening(self, messages: Sequence[Message], tools: Schemas) -> Passage:
        """The whole of a conversation, up to where the assistant is to write."""
        text, pictures = self.chat.render_messages(messages, tools), pictures_in(messages)
        if pictures and self.chat.images is None:
            raise InputError("The messages hold an image, but the model takes none.")
        return self._read(text, tuple(pictures))

    def plain(self, text: str) -> Passage:
        return self._read(text, ())

    def sequel(self, messages: Sequence[Message], known: int, tools: Schemas, last_token: int) -> Passage | None:
        """What the template puts between the model's reply, which is the last of the `known` messages, and its next.

        The reply is replaced by a mark, since a template may rewrite it and all before it. None if that fails.
        """
        reply, calls = messages[known - 1], list(messages[known - 1].get("tool_calls", ()))
        if not calls and messages[known]["role"] == "tool":  # the answer to a call that could not be read
            calls = [{"id": "malformed", "type": "function", "function": {"name": messages[known].get("name", "tool")}}]
        marked: Message = {"role": reply["role"], "content": _MARK}
        if calls:
            last = {**calls[-1], "function": {**calls[-1]["function"], "arguments": {"text": _MARK}}}
            marked = {"role": reply["role"], "content": "", "tool_calls": [*calls[:-1], last]}
        history = [*messages[: known - 1], marked]
        going_on = self.chat.render_messages([*history, *messages[known:]], tools)
        ending = self.chat.render_messages(history, tools, opens=False)
        if going_on.count(_MARK) != 1 or ending.count(_MARK) != 1:
            return None
        going_on, ending = going_on.partition(_MARK)[2], ending.partition(_MARK)[2]
        if any(each["role"] == "system" and str(each["content"]).strip() not in going_on for each in messages[known:]):
            return None  # the template has moved it to the top
        alike = os.path.commonprefix([going_on, ending])  # noqa: RUF071
        # The model wrote all up to the end-of-turn token, or else up to where the two renderings part.
        written = min((alike.index(end) for end in self._ends.values() if end in alike), default=None)
        if written is None:
            written = _before_a_tag(alike) if calls else 0
        passage = self.plain(going_on[written:])
        if passage.tokens.ids[:1].tolist() != [last_token] or last_token not in self._ends:
            return passage
        return Passage(passage.text.removeprefix(self._ends[last_token]), Segment.of_context(passage.tokens.ids[1:]))

    def _read_anew(self, text: str, pictures: tuple[Picture, ...]) -> Passage:
        text, context = text.encode(errors="replace").decode(), self.chat.context
        if context is not None and self.chat.proven_over(text, context):
            raise TooLong(f"{len(text):,} characters")
        if not pictures or self.chat.images is None:
            return Passage(text, Segment.of_context(self.chat.encode(text)))
        try:
            return Passage(text, self.chat.images.encode(text, [each.read() for each in pictures]))
        except Exception as error:  # from the file system, Pillow or the processor
            raise InputError(f"The model cannot take these images: {error!r}") from error


def pictures_in(messages: Sequence[Message]) -> list[Picture]:
    parts = (part for each in messages if isinstance(each["content"], list) for part in each["content"])
    return [part["image"] for part in parts if part["type"] == "image"]


def _before_a_tag(text: str) -> int:
    """Its length, less a tag that it ends in the middle of."""
    return text.rindex("<") if text.rfind("<") > text.rfind(">") else len(text)
