"""Find the response that a row of supervised data teaches: in a column of its own, or at the end of its messages."""

from collections.abc import Mapping, Sequence

from rollwright.core.types import Content, Message, as_messages
from rollwright.data import columns, conversations
from rollwright.data.columns import Row

# Beside a whole conversation, a column of a later rank is only its label.
RESPONSE_NAMES = (("response", "completion", "output"), ("solution",), ("answer",), ("target", "label"))


class ResponseFinder:
    def __init__(self, first: Row, where: str, key: str | None) -> None:
        self._is_beside_conversations = key is not None
        self.key = key or columns.detect(first, RESPONSE_NAMES, where, "data.response_key")
        self._is_beside_conversations |= columns.normalized(self.key) in RESPONSE_NAMES[0]
        self.places: dict[str, None] = {}
        """Where the rows so far had their responses."""

    def split(self, content: Content, row: Row, where: str) -> tuple[Content, Message]:
        """Return all that comes before the assistant's last message, and that message. Raises ValueError."""
        messages = as_messages(content)
        has_answer = any(message["role"] == "assistant" for message in messages)
        ends_in_answer = messages[-1]["role"] == "assistant"
        is_filled = self.key is not None and columns.lookup(row, self.key) not in (None, columns.ABSENT)
        if has_answer and (not is_filled or (ends_in_answer and not self._is_beside_conversations)):
            self.places["its last message"] = None
            return _split_at_last_answer(messages)
        if self.key is None:
            raise ValueError(
                f"has no response to learn from, only {columns.listed(row)}. Name its column with data.response_key, "
                "or end its messages with one of the assistant"
            )
        self.places[repr(self.key)] = None
        response = _as_messages(columns.require(row, self.key, where))
        if has_answer and "history" not in row:  # examples in a prompt are shown, and not taught
            messages = [{**each, "weight": 0} if each["role"] == "assistant" else each for each in messages]
        before, last = _split_at_last_answer(response, after=messages)
        return (content if before == as_messages(content) else before), last


def is_empty(response: Message) -> bool:
    return not (conversations.message_text(response).strip() or response.get("tool_calls"))


def _as_messages(value: object) -> Sequence[Message]:
    """Text, a number or a JSON object is what the assistant says."""
    value = conversations.read_content([value] if isinstance(value, Mapping) and "role" in value else value)
    if (
        isinstance(value, list | tuple)
        and value
        and all(isinstance(each, Mapping) and "role" in each for each in value)
    ):
        messages: Sequence[Message] = value
    else:
        messages = [{"role": "assistant", "content": columns.as_text(value)}]
    try:
        conversations.check_content(messages)
    except ValueError as error:
        raise ValueError(f"has a response that {error}") from None
    return messages


def _split_at_last_answer(messages: Sequence[Message], after: Sequence[Message] = ()) -> tuple[list[Message], Message]:
    """What follows the last answer could teach nothing."""
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers:
        raise ValueError("has a response with no message of the assistant")
    before = [*after, *messages[: answers[-1]]]
    if all(message["role"] in ("system", "assistant") for message in before):
        raise ValueError("has no question before the assistant's turn")
    return before, messages[answers[-1]]
