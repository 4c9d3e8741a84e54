"""Find the response that a row of supervised data teaches: in a column of its own, or at the end of its messages."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rollwright.core.prompts import Content, Message, Prompt, as_messages
from rollwright.data import columns, conversations
from rollwright.data.columns import ABSENT, Row
from rollwright.data.config import Reading
from rollwright.data.readers import is_columnar

IS_TEMPLATED = "is_templated"
"""The rows of `select` have this column. Where it is true, the row has been through `data.template` already."""
_RESPONSES = (("response", "completion", "output"),)
_LABELS = (("solution",), ("answer",), ("target", "label"), ("answerkey", "correct answer"))
"""These are the response only of a row that has no conversation with one."""
_ROLES = ("system", "developer", "user", "assistant", "tool")


class ResponseFinder:
    """Splits each row into a prompt and the response to learn. The first row decides which column has that."""

    def __init__(self, first: Row, where: str, config: Reading) -> None:
        def find(ranks: Sequence[Sequence[str]]) -> str | None:
            return columns.detect(first, ranks, where, "data.response_key")

        self._is_chosen, self._fills_nulls = config.response_key is not None, is_columnar(config)
        self.key = config.response_key or find(_RESPONSES) or _whole_conversation(first) or find(_LABELS)
        self._is_label = not self._is_chosen and any(columns.normalized(self.key) in rank for rank in _LABELS)
        self.places: dict[str, None] = {}
        """Where the rows so far had their responses."""

    def split(self, content: Content, row: Row, where: str) -> tuple[Content, Message]:
        """Return all that comes before the assistant's last message, and that message. Raises ValueError."""
        prompt = as_messages(content)
        if unknown := next((each["role"] for each in prompt if each["role"] not in _ROLES), None):
            raise ValueError(f"has a message with the role {unknown!r:.40}. Write {', '.join(_ROLES)}")
        has_answer = any(each["role"] == "assistant" for each in prompt)
        is_filled = self.key is not None and columns.lookup(row, self.key) not in (None, ABSENT)
        if has_answer and (not is_filled or (self._is_label and prompt[-1]["role"] == "assistant")):
            self.places["its last message"] = None
            return _split_at_last_answer([], self._tidied(prompt))
        if self.key is None:
            raise ValueError(
                f"has no response to learn from, only {columns.listed(row)}. Name its column with data.response_key, "
                "or end its messages with one of the assistant"
            )
        if self.key == "completion" and str(row.get("label")).lower() == "false" and not self._is_chosen:
            raise ValueError("has a false label, as KTO's bad examples do. Take those out, or set data.response_key")
        self.places[repr(self.key)] = None
        response = self._tidied(self._as_messages(columns.require(row, self.key, where)))
        is_whole = columns.normalized(self.key) in columns.CONVERSATION_NAMES
        if is_whole or response[0]["role"] not in ("assistant", "tool"):  # it has the prompt in it too
            return _split_at_last_answer([], response)
        # Examples in a prompt are shown, and not taught.
        shown = [{**each, "weight": 0} if each["role"] == "assistant" else each for each in prompt]
        before, last = _split_at_last_answer(shown, response)
        return (content if before == prompt else before), last

    def _as_messages(self, value: Any) -> Sequence[Message]:
        """Text, a number or a JSON object is what the assistant says."""
        listed = conversations.read_content([value] if isinstance(value, Mapping) else value)
        if isinstance(listed, list | tuple) and listed and all(map(_is_message, listed)):
            messages: Sequence[Message] = listed
        elif self._fills_nulls and conversations.without_nulls(value) != value:
            raise ValueError("has a null in its response, which may stand for a missing key. Store it as JSON text")
        else:
            messages = [{"role": "assistant", "content": columns.as_text(value)}]
        try:
            conversations.check_content(messages)
        except ValueError as error:
            raise ValueError(f"has a response that {error}") from None
        return messages

    def _tidied(self, messages: Sequence[Message]) -> list[Message]:
        """ShareGPT has a message for the text and one for each call, where the model writes them in one turn."""
        tidy: list[Message] = []
        for each in messages:
            if self._fills_nulls and each.get("tool_calls"):
                each = {**each, "tool_calls": conversations.without_nulls(each["tool_calls"])}
            last = tidy[-1] if tidy else {}
            if each["role"] == last.get("role") == "assistant" and each.get("weight") == last.get("weight"):
                texts = filter(None, map(conversations.message_text, (last, each)))
                calls = [*(last.get("tool_calls") or ()), *(each.get("tool_calls") or ())]
                tidy[-1] = {**each, **last, "content": "\n\n".join(texts), "tool_calls": calls}
            else:
                tidy.append(each)
        return tidy


def is_empty(response: Message) -> bool:
    return not (conversations.message_text(response).strip() or response.get("tool_calls"))


def is_trajectory(prompt: Prompt) -> bool:
    """Whether all after the first turn follows from the model's own doing, and poses no question of its own."""
    has_calls = any(each.get("tool_calls") for each in as_messages(prompt.content))
    return has_calls or prompt.columns.get(IS_TEMPLATED) is True


def task_of(prompt: Prompt) -> Prompt:
    """Cut a row's conversation off before the first turn that it teaches."""

    def opening(content: Content) -> Content:
        taught = (at for at, each in enumerate(as_messages(content)) if at and _is_taught(each))
        return content if isinstance(content, str) else content[: next(taught, None)]

    if prompt.response is None or prompt.turns is None:
        return prompt if prompt.response is None else replace(prompt, content=opening(prompt.content))
    turns = opening(prompt.turns)
    parts = (part for each in as_messages(turns) if isinstance(each["content"], list) for part in each["content"])
    images = prompt.images[: sum(part["type"] == "image" for part in parts)]
    return replace(prompt, content=opening(prompt.content), turns=turns, images=images)


def _is_taught(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and value.get("role") in _ROLES and bool(value.keys() & {"content", "tool_calls"})


def _whole_conversation(row: Row) -> str | None:
    """Name the column of messages that end in an answer, which may stand beside the bare prompt."""
    for key in (columns.key_in(row, name) for name in columns.CONVERSATION_NAMES):
        try:
            messages = conversations.read_content(row.get(key))
        except ValueError:  # it is reported where the row is read
            continue
        if isinstance(messages, list) and messages and _is_message(messages[-1]) and _is_taught(messages[-1]):
            return key
    return None


def _split_at_last_answer(prompt: Sequence[Message], messages: Sequence[Message]) -> tuple[list[Message], Message]:
    """What follows the last answer could teach nothing."""
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers:
        raise ValueError("has a response with no message of the assistant")
    before = [*prompt, *messages[: answers[-1]]]
    if all(message["role"] in ("system", "assistant") for message in before):
        raise ValueError("has no question before the assistant's turn")
    return before, messages[answers[-1]]
