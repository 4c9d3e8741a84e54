"""Read chat messages and tools' schemas as data sets write them, check them, and add to them."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from rollwright.core.prompts import Content, Schemas, as_messages, tool_schema
from rollwright.core.text_files import MAX_ROW, is_unicode
from rollwright.data.columns import ABSENT, Row, lookup, parse_cell

IMAGE_PARTS = ("image", "image_url", "input_image")

_SCHEMA_KEYS = ("function", "parameters", "input_schema", "description")
_SCHEMAS_AS_TEXT = re.compile(r"\s*[\[{].*name", re.DOTALL)
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from|value)["']\s*:""")
_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant")


def read_content(value: Any) -> Any:
    """Messages in ShareGPT's form, or in a table's cell, become chat messages. Anything else stays as it is."""
    if isinstance(value, str):
        if not _MESSAGES_AS_TEXT.match(value):
            return value
        parsed = parse_cell(value)
        are_messages = isinstance(parsed, list) and all(_is_message(each) or _is_sharegpt(each) for each in parsed)
        return read_content(parsed) if are_messages else value
    if isinstance(value, list | tuple) and value and _is_sharegpt(value[0]):
        return [_from_sharegpt(each) | _weight_of(each) if _is_sharegpt(each) else each for each in value]
    return value


def check_content(content: Any) -> None:
    """Raise ValueError if this is not a prompt."""
    if not content or (isinstance(content, str) and content.isspace()):
        raise ValueError("is empty")
    if not isinstance(content, str | list | tuple):
        raise ValueError(f"must be text or a list of chat messages, but it is {content!r:.80}")
    text = text_of(content)
    if len(text) > MAX_ROW:
        raise ValueError(f"has more than {MAX_ROW:,} characters, which is the limit")
    if not is_unicode(text):
        raise ValueError("holds half of a surrogate pair, which is not valid Unicode")


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "".join(map(message_text, content))


def message_text(message: Any) -> str:
    if isinstance(message, (dict, Mapping)) and isinstance(message.get("role"), str):
        content = message.get("content")
        if isinstance(content, str) or (content is None and message.get("tool_calls")):
            return content or ""
        if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
            texts = [part.get("text") for part in content if part.get("type") not in IMAGE_PARTS]
            if all(isinstance(text, str) for text in texts):
                return "".join(texts)
    raise ValueError(f"holds {message!r:.80}. A message needs a 'role', and a 'content' of text and images only")


def users_text(content: Content) -> str:
    """Return all that the user and the system say."""
    return "\n".join(message_text(each) for each in as_messages(content) if each["role"] != "assistant")


def with_question(content: Content, change: Callable[[str], str]) -> Content:
    """Change the last text that the user wrote."""
    if isinstance(content, str):
        return change(content)
    users = [index for index, message in enumerate(content) if message["role"] == "user"]
    if not users:
        raise ValueError("has no user's message")
    index = users[-1]
    said = content[index]["content"]
    if isinstance(said, list):
        last = max((at for at, part in enumerate(said) if part.get("type") not in IMAGE_PARTS), default=len(said))
        text = change(said[last]["text"] if last < len(said) else "")
        said = [*said[:last], {"type": "text", "text": text}, *said[last + 1 :]]
    else:
        said = change(said)
    return [*content[:index], {**content[index], "content": said}, *content[index + 1 :]]


def with_system_message(content: Content, text: str) -> Content:
    turns = as_messages(content)
    return content if turns[0]["role"] == "system" else [{"role": "system", "content": text}, *turns]


def with_context(content: Content, row: Row) -> Content:
    """Put the row's `system` text, and its `history` of questions and answers, before the content."""
    history, system = parse_cell(lookup(row, "history")), row.get("system_prompt") or lookup(row, "system")
    if history is not ABSENT and history:
        if not isinstance(history, list) or not all(_is_exchange(each) for each in history):
            raise ValueError(f"has the history {history!r:.60}, which must be a list of [question, answer] pairs")
        roles = ("user", "assistant")
        earlier = [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
        content = [*earlier, *as_messages(content)]
    return with_system_message(content, system) if isinstance(system, str) and system.strip() else content


def read_tools(cell: Any) -> Schemas:
    """Return the schemas in a row's `tools`. A column of that name which holds none is a column like any other."""
    listed = parse_cell(cell)
    tools = list(map(parse_cell, listed)) if isinstance(listed, list) else []
    try:
        if any(isinstance(each, str) and _SCHEMAS_AS_TEXT.match(each) for each in (listed, *tools)):
            raise ValueError("It is not valid JSON")
        return tuple(tool_schema(without_nulls(each)) for each in tools) if any(map(_is_schema, tools)) else ()
    except ValueError as error:
        problem = str(error).rstrip(".")
        raise ValueError(f"must hold schemas in its column 'tools', as a list or as JSON. {problem}") from None


def _is_schema(tool: Any) -> bool:
    if not isinstance(tool, Mapping):
        return False
    if isinstance(tool.get("function"), Mapping):
        return "name" in tool["function"]
    return "name" in tool and any(key in tool for key in _SCHEMA_KEYS)


def without_nulls(value: Any) -> Any:
    """Parquet gives each schema the keys of all the others."""
    if isinstance(value, Mapping):
        return {key: without_nulls(each) for key, each in value.items() if each is not None or key == "default"}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _is_exchange(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(text, str) for text in value)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and "content" in value


def _is_sharegpt(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("from"), str) and "value" in value


def _weight_of(turn: Mapping[str, Any]) -> dict[str, Any]:
    return {"weight": 0} if turn.get("weight") == 0 else {}


def _from_sharegpt(turn: Mapping[str, Any]) -> dict[str, Any]:
    speaker = turn["from"].strip().lower()
    if speaker == "function_call":
        calls = parse_cell(turn["value"])
        calls = calls if isinstance(calls, list) else [calls]
        if not all(isinstance(call, dict) and "name" in call for call in calls):
            raise ValueError(f"has the function call {json.dumps(turn['value']):.60}, which names no function")
        return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": c} for c in calls]}
    role = _ROLES.get(speaker, speaker)
    if role not in ("system", "user", "assistant", "tool"):
        raise ValueError(f"has a turn from {turn['from']!r:.40}, who is not known. Write 'human', 'gpt' or 'system'")
    return {"role": role, "content": turn["value"]}
