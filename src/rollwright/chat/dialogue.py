"""Tokenize a conversation turn by turn, so that no sampled token is ever decoded and tokenized again."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from rollwright.chat.chat import Chat
from rollwright.core.prompts import Message, Picture, Schemas
from rollwright.core.types import Segment

_MARK = "9f3c0a71d5e8"


class TooLong(ValueError):
    """The text is sure not to fit into the model's context."""


@dataclass(frozen=True)
class Passage:
    """Text for the model to read, and its tokens."""

    text: str
    tokens: Segment


class Dialogue:
    """Renders and tokenizes the text that the model reads before each of its turns."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self._read = lru_cache(4)(self._read_anew)  # a group's rollouts begin alike, and can share their pixels

    def render(self, messages: Sequence[Message], tools: Schemas, begun: Message | None = None) -> str:
        """Return the text up to where the assistant is to write, which is after its `begun` reply if it has one."""
        text = self.chat.render_messages(self.chat.template.with_whole_replies(messages), tools)
        return self.chat.continued(text, begun) if begun else text

    def opening(self, messages: Sequence[Message], tools: Schemas, begun: Message | None = None) -> Passage:
        """Read the whole of a conversation."""
        return self._read(self.render(messages, tools, begun), tuple(pictures_in(messages)))

    def plain(self, text: str) -> Passage:
        return self._read(text, ())

    def after_reply(
        self, messages: Sequence[Message], known: int, tools: Schemas, last_token: int, begun: Message | None = None
    ) -> Passage | None:
        """Read what the template puts between the model's reply, the last of the `known` messages, and its next turn.

        The reply is replaced by a mark, since a template may rewrite it and all before it. None if that fails, or if
        no turn may follow the token that ended the reply. That token was sampled, so it cannot be replaced.
        """
        added, ends = messages[known:], self.chat.end_texts
        if last_token in ends and self.chat.template.markers.ends_only_the_last_turn(ends[last_token]):
            return None
        if added[0]["role"] == "assistant" and not self.chat.template.takes_two_replies:
            return None  # the template is given the two as one turn, which the model has ended
        marked = _marked(messages[known - 1], added[0])
        history = self.chat.template.with_whole_replies([*messages[: known - 1], marked])
        going_on = self.render([*history, *added], tools, begun)
        ending = self.chat.render_messages(history, tools, opens=False)
        if going_on.count(_MARK) != 1 or ending.count(_MARK) != 1:
            return None
        going_on, ending = going_on.partition(_MARK)[2], ending.partition(_MARK)[2]
        if any(each["role"] == "system" and str(each["content"]).strip() not in going_on for each in added):
            return None  # the template has moved it to the top
        alike = os.path.commonprefix([going_on, ending])  # noqa: RUF071
        # The model wrote all up to the end-of-turn token, or else up to where the two renderings part.
        written = min((alike.index(end) for end in ends.values() if end in alike), default=None)
        if written is None:
            written = _length_before_open_tag(alike) if "tool_calls" in marked else 0
        passage = self.plain(going_on[written:])
        if passage.tokens.ids[:1].tolist() != [last_token] or last_token not in ends:
            return passage
        return Passage(passage.text.removeprefix(ends[last_token]), Segment.of_context(passage.tokens.ids[1:]))

    def _read_anew(self, text: str, pictures: tuple[Picture, ...]) -> Passage:
        text = text.encode(errors="replace").decode()  # a tokenizer refuses half of a surrogate pair
        if self.chat.context is not None and self.chat.proven_over(text, self.chat.context):
            raise TooLong(f"{len(text):,} characters")
        return Passage(text, self.chat.read_text(text, pictures))


def pictures_in(messages: Sequence[Message]) -> list[Picture]:
    parts = (part for each in messages if isinstance(each["content"], list) for part in each["content"])
    return [part["image"] for part in parts if part["type"] == "image"]


def _marked(reply: Message, following: Message) -> Message:
    """Return a reply of the same kind, in which the last thing that the model wrote is the mark."""
    calls = list(reply.get("tool_calls", ()))
    if not calls and following["role"] == "tool":  # it answers a call that could not be read
        calls = [{"id": "malformed", "type": "function", "function": {"name": following.get("name", "tool")}}]
    if not calls:
        return {"role": reply["role"], "content": _MARK}
    last = {**calls[-1], "function": {**calls[-1]["function"], "arguments": {"text": _MARK}}}
    return {"role": reply["role"], "content": "", "tool_calls": [*calls[:-1], last]}


def _length_before_open_tag(text: str) -> int:
    return text.rindex("<") if text.rfind("<") > text.rfind(">") else len(text)
