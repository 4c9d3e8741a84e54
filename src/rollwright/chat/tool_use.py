"""What a chat template can do with tools, found by trying it; and what is written in where it cannot."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

from rollwright.chat.tool_formats import FORMATS, GRANITE, HERMES, ToolFormat
from rollwright.core.errors import InputError
from rollwright.core.types import Message, Schemas

Render = Callable[[Sequence[Message], Schemas, bool], str]
"""Of messages, tools, and whether to open the assistant's turn."""

_INSTRUCTIONS = """\
You can call these tools:
{tools}

To call one, write:
<tool_call>{{"name": "the tool's name", "arguments": {{"its argument": "the value"}}}}</tool_call>"""

_ARGUMENTS = {"word": "probeword", "count": 7}
_PROPERTIES = {"word": {"type": "string", "description": "w"}, "count": {"type": "integer", "description": "c"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["word"]}
_TOOLS = [{"type": "function", "function": {"name": "probetool", "description": "d", "parameters": _PARAMETERS}}]
_QUESTION = {"role": "user", "content": "probequestion"}
_CALL = {"id": "probecall", "type": "function", "function": {"name": "probetool", "arguments": _ARGUMENTS}}
_ASKS = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "proberesult", "name": "probetool", "tool_call_id": "probecall"}


@dataclass(frozen=True)
class Parsed:
    content: str
    reasoning: str
    calls: Sequence[tuple[str, dict[str, Any]]] = ()
    problem: str | None = None
    """Why what looks like a call is none. All of it is then content."""


@dataclass(frozen=True)
class ToolUse:
    format: ToolFormat | None
    """None if the template writes calls in a way that is not known."""
    shows_tools: bool
    """If not, tools, calls and results are all written into plain messages."""
    shows_calls: bool

    @classmethod
    def of(cls, render: Render, ends: Iterable[str], *templates: Mapping[str, Any] | None) -> Self:
        """`ends` are the texts of the stop tokens. The first of the response `templates` that knows calls is used."""

        def tried(*messages: Message, opens: bool = True) -> str:
            try:
                return render(messages, _TOOLS, opens)
            except Exception:  # a template can raise anything
                return ""

        listing, whole = tried(_QUESTION), tried(_QUESTION, _ASKS, _RESULT)
        if "probetool" not in listing or "proberesult" not in whole:
            return cls(HERMES, shows_tools=False, shows_calls=False)
        given = next(
            (ToolFormat("its own", each) for each in templates if each and "tool_calls" in each["fields"]), None
        )
        if "probeword" not in whole:
            given = given or (GRANITE if "<|tool_call|>" in listing else None)
            return cls(given or HERMES, shows_tools=given is not None, shows_calls=False)
        written = tried(_QUESTION, _ASKS, opens=False).rpartition("probequestion")[2]
        written = written[
            : min((at for end in ends if (at := written.find(end, written.find("probeword"))) > 0), default=None)
        ]
        # From each place on, because where the assistant's turn begins is not known.
        endings = [written[start:] for start in range(written.find("probetool")) if written[start] in "<[{t"]
        fitting = (
            each
            for each in FORMATS
            if any(
                cls(each, True, True).parse(text, "", _TOOLS).calls == [("probetool", _ARGUMENTS)] for text in endings
            )
        )
        return cls(given or next(fitting, None), shows_tools=True, shows_calls=True)

    def adapt(self, messages: Sequence[Message], tools: Schemas) -> tuple[Sequence[Message], Schemas]:
        """What to give to the template."""
        if not self.shows_calls:
            messages = [self._with_calls_in_text(each) if each.get("tool_calls") else each for each in messages]
        if self.shows_tools:
            return messages, tools
        plain: list[Message] = []
        for role, run in groupby(messages, key=lambda message: message["role"]):
            neighbours = list(run)
            plain += [_as_users(neighbours)] if role == "tool" else neighbours
        if tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            system = _parts(plain.pop(0), "\n\n") if plain[0]["role"] == "system" else []
            plain.insert(0, {"role": "system", "content": [*system, _text(_INSTRUCTIONS.format(tools=listed))]})
        return plain, ()

    def parse(self, text: str, before: str, tools: Schemas) -> Parsed:
        """`before` is the text that the model went on from. Without tools, nothing is taken for a call."""
        form = self.format or HERMES
        if form in FORMATS:
            before = "<think>" if before.rstrip().endswith("<think>") else ""
        fields = {name: field for name, field in form.template["fields"].items() if name != "tool_calls"}
        problem = None
        if tools:
            try:
                parsed = _parse(text, form.template, before, tools)
                if form.sign is None or form.sign not in parsed.content:
                    return parsed
                problem = f"what follows {form.sign} is not in the form of a call"
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                problem = str(error.__cause__ or error).partition("\n")[0]
        try:
            plain = _parse(text, {**form.template, "fields": fields}, before, ())
        except (ValueError, LookupError, TypeError):
            plain = Parsed(text.strip(), "")
        return Parsed(plain.content, plain.reasoning, (), problem)

    def _with_calls_in_text(self, message: Message) -> Message:
        calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message["tool_calls"]]
        written = (
            f"<|tool_call|>[{', '.join(calls)}]"
            if self.format is GRANITE
            else "\n".join(f"<tool_call>{call}</tool_call>" for call in calls)
        )
        return {"role": message["role"], "content": [*_parts(message, "\n"), _text(written)]}


def check_response_template(template: Mapping[str, Any]) -> None:
    try:
        _parse("", template, "", ())
        if "tool_calls" not in template["fields"]:
            raise ValueError("it has no field tool_calls")
    except (ValueError, TypeError) as error:
        raise InputError(f"model.response_template cannot be used: {error}") from None


def _parse(text: str, template: Mapping[str, Any], before: str, tools: Schemas) -> Parsed:
    from transformers.utils.chat_parsing import parse_response  # here, so that a plugin's imports stay light

    message = parse_response(text, dict(template), prefix=before, tools=[dict(tool) for tool in tools])
    regions = message.get("tool_calls") or []
    regions = regions if isinstance(regions, list) else [regions]
    calls = [
        _call(each) for region in regions for each in (region if isinstance(region, list) and region else [region])
    ]
    reasoning = message.get("reasoning_content") or message.get("thinking") or message.get("reasoning") or ""
    return Parsed(str(message.get("content") or "").strip(), str(reasoning).strip(), calls)


def _call(written: object) -> tuple[str, dict[str, Any]]:
    call = written.get("function", written) if isinstance(written, dict) else None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError('a call must be an object with a "name" and "arguments"')
    arguments = call.get("arguments", call.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments must be an object")
    json.dumps([call["name"], arguments], allow_nan=False, ensure_ascii=False).encode()  # or no client could read it
    return call["name"], arguments


def _as_users(results: Sequence[Message]) -> Message:
    """In no tags, which a small model would write in place of those of a call."""
    parts = [part for result in results for part in (_text("\n"), _text("Result: "), *_parts(result, ""))]
    return {"role": "user", "content": parts[1:]}


def _parts(message: Message, after: str) -> list[Message]:
    content = message.get("content") or []
    parts = [_text(content)] if isinstance(content, str) else list(content)
    return [*parts, _text(after)] if parts and after else parts


def _text(text: str) -> Message:
    return {"type": "text", "text": text}
