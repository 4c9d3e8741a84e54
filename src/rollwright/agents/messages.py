"""Chat messages and tool schemas, brought into one form from the several in which agents give them."""

import base64
import copy
import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from rollwright.chat.thinking import REASONING_FIELDS
from rollwright.core.prompts import Message, Picture, Schemas, tool_schema
from rollwright.core.requests import FinishReason

TOOL_MODES = ("auto", "none", "required")
"""The values of a tool_choice that names no tool."""
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


class Refused(ValueError):
    """A call of the policy that cannot be served as it is."""


class LimitReached(Exception):
    """The rollout has had its turns or its tokens, or the messages fill the model's context.

    An agent that does not catch it ends as truncated, and is scored.
    """

    def __init__(self, message: str, *, of_context: bool = False) -> None:
        super().__init__(message)
        self.of_context = of_context


@dataclass(frozen=True)
class Ask:
    """A call of the model, with messages and tools as the agent gave them."""

    messages: object
    tools: Sequence[object] = ()
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    max_calls: int | None = None
    """The most tool calls in the reply. With 0 the tools are shown, and nothing is taken for a call."""
    must_call: bool | str = False
    """Whether the reply must call a tool, or the name of the tool that it must call."""
    schema: Mapping[str, Any] | None = None
    """The JSON schema of a reply that calls no tool."""

    @property
    def wants_json(self) -> bool:
        return self.schema is not None and self.must_call is False


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    """One turn of the model."""

    text: str
    """All that it wrote."""
    content: str
    """The text without its reasoning, its tool calls and any stop string."""
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    malformed: str | None
    """Why a call that it tried to write could not be read."""
    finish_reason: FinishReason
    stop: str | None
    """The stop string that ended it."""
    prompt_tokens: int
    tokens: int

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message, to append to the others."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": copy.deepcopy(call.arguments)},
            }
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: each for key, each in optional.items() if each}


def read_messages(given: object) -> tuple[list[Message], Message | None]:
    """Return the messages that the model is to reply to, and the beginning of its reply if they end in one."""
    messages = read_conversation(given)
    if messages[-1]["role"] != "assistant":
        return messages, None
    if len(messages) == 1:
        raise Refused("The only message is the assistant's. A begun reply needs a message before it.")
    return messages[:-1], messages[-1]


def read_conversation(given: object) -> list[Message]:
    """Bring messages into one form: content is text unless it has images, and a call's arguments are a dict."""
    if not isinstance(given, list | tuple) or not given:
        raise Refused(f"The messages must be a list that is not empty, but are {given!r:.80}.")
    messages: list[Message] = []
    names: dict[str, str] = {}
    for index, each in enumerate(given):
        try:
            messages.append(_message(each.model_dump() if hasattr(each, "model_dump") else each, names))
        except (ValueError, TypeError, RecursionError) as error:
            raise Refused(f"Message {index}: {error}.") from None
    if next((each["role"] for each in messages if each["role"] in ("assistant", "tool")), None) == "tool":
        raise Refused("A tool's result comes before any message of the assistant. Send the whole conversation.")
    return messages


def read_tools(given: Sequence[object]) -> Schemas:
    try:
        return list(map(tool_schema, given))
    except ValueError as error:
        raise Refused(str(error)) from None


def read_tool_choice(
    mode: object, name: object = None, *, parallel: bool | None = None
) -> tuple[int | None, bool | str]:
    """Return an `Ask`'s `max_calls` and `must_call`, for a tool_choice that has this mode or names this tool."""
    if isinstance(name, str):
        return 1, name
    if mode not in (None, *TOOL_MODES):
        raise Refused(f"tool_choice is {mode!r:.80}. It may be auto or none, require a call, or name one function.")
    if mode == "none":
        return 0, False
    return 1 if parallel is False else None, mode == "required"


def digest(previous: str, message: Message) -> str:
    """Extend a conversation's digest by a message. It ignores what clients change as they send a reply back."""
    content = message["content"]
    if isinstance(content, list):
        content = [
            part.get("text") or hashlib.sha256(part["image"].read()).hexdigest()
            for part in content
            if any(part.get(key) for key in ("text", "image"))
        ]
    elif message["role"] == "assistant":
        content = content.strip()
    calls = [call["function"] for call in message.get("tool_calls", ())]
    text = json.dumps([previous, message["role"], content, calls], sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


def as_stored(message: Message) -> Message:
    """Return the message as JSON can hold it. An image's file is stored with the segment."""
    stored: Message = json.loads(
        json.dumps(message, default=lambda value: None if isinstance(value, Picture) else repr(value))
    )
    return stored


def _message(given: object, names: dict[str, str]) -> Message:
    """`names` gathers the tools' names by the ids of their calls, since some templates want them in the results."""
    if not isinstance(given, Mapping) or given.get("role") not in tuple(_ROLES):
        raise ValueError(f"it needs a role, one of {', '.join(_ROLES)}, but it is {given!r:.80}")
    message: dict[str, Any] = {"role": _ROLES[given["role"]], "content": read_content(given.get("content"))}
    if message["role"] == "assistant":
        if isinstance(reasoning := next(filter(None, map(given.get, REASONING_FIELDS)), None), str):
            message["reasoning_content"] = reasoning
        if calls := [_call(each) for each in given.get("tool_calls") or ()]:
            message["tool_calls"] = calls
            names |= {call["id"]: call["function"]["name"] for call in calls}
    elif message["role"] == "tool":
        message["tool_call_id"] = call = str(given.get("tool_call_id") or "")
        message["name"] = str(given.get("name") or names.get(call, "tool"))
    return message


def _call(given: object) -> dict[str, Any]:
    function = given.get("function") if isinstance(given, Mapping) else None
    if not (isinstance(given, Mapping) and isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ValueError(f"a tool call needs a function with a name, but it is {given!r:.80}")
    arguments = function.get("arguments") or {}
    if not isinstance(arguments := json.loads(arguments) if isinstance(arguments, str) else arguments, Mapping):
        raise ValueError(f"a tool call's arguments must be an object, but they are {arguments!r:.80}")
    called = {"name": function["name"], "arguments": dict(arguments)}
    return {"id": str(given.get("id") or ""), "type": "function", "function": called}


def read_content(given: object) -> str | list[Message]:
    if given is None or isinstance(given, str):
        return given or ""
    if not isinstance(given, Sequence):
        raise ValueError(f"its content must be text or a list of parts, but it is {given!r:.80}")
    parts = list(map(_part, given))
    return parts if any("image" in part for part in parts) else "\n".join(part["text"] for part in parts)


def _part(given: object) -> Message:
    if isinstance(given, Mapping):
        if isinstance(given.get("text"), str):
            return {"type": "text", "text": given["text"]}
        if (image := given.get("image", given.get("image_url"))) is not None:
            return {"type": "image", "image": _picture(image.get("url") if isinstance(image, Mapping) else image)}
    raise ValueError(f"a part must be text or an image, but it is {given!r:.80}")


def _picture(given: object) -> Picture:
    """Read an image that is given inline. No path or URL is opened, since the model may have written it."""
    if isinstance(given, Picture):
        return given
    if isinstance(given, Image.Image):
        given.save(file := io.BytesIO(), "PNG")
        given = file.getvalue()
    elif isinstance(given, str) and given.startswith("data:"):
        given = base64.b64decode(given.partition(",")[2])
    if not isinstance(given, bytes):
        raise ValueError(f"an image must be a data URL, a file's bytes or a Pillow image, but it is {given!r:.80}")
    try:
        width, height = Image.open(io.BytesIO(given)).size
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError("an image cannot be read, or is too large") from error
    return Picture(given, (height, width))
