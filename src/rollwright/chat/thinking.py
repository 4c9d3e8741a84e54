"""Find out how a model marks its reasoning, whether its template has it think, and what turns that off."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from rollwright.core.errors import InputError
from rollwright.core.reasoning import THINK_TAGS, ReasoningFormat, format_in

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
"""The names that messages and response templates have for the reasoning."""

_OFF = ({"enable_thinking": False}, {"thinking": False}, {"thinking_mode": "chat"}, {"reasoning_effort": "none"})
_LOW, _HIGH = {"reasoning_effort": "low"}, {"reasoning_effort": "high"}
_QUESTION = "probequestion"
_DEEPSEEK_TURN = "<\N{FULLWIDTH VERTICAL LINE}Assistant\N{FULLWIDTH VERTICAL LINE}>"

Options = Mapping[str, Any]


def reasoning_format(response_template: Mapping[str, Any] | None, source: str) -> ReasoningFormat:
    """Take it from the response template if that has reasoning, and else from the markers in the template's source."""
    fields = (response_template or {}).get("fields", {})
    field: Mapping[str, Any] = next((fields[name] for name in REASONING_FIELDS if name in fields), {})
    opening, close = _pattern(field, "open"), _pattern(field, "close")
    if not (opening and close):
        return format_in(source)
    markers = re.sub(r"\\(?=\W)", "", opening)  # without their escapes
    if (known := format_in(markers)).opens_in(markers) or known.closes_in(markers):  # R1's looks ahead for the end
        return known  # which also reads a response that is cut off within a marker
    if answer := _pattern(fields.get("content", {}), "open"):  # then what stands between the two is no answer
        close = f"(?:{close})?(?:{answer})"
    try:
        re.compile(opening), re.compile(close)
    except re.error as error:
        raise InputError(
            f"Python's re cannot read the reasoning's pattern {error.pattern!r} in the response template: {error}. "
            "Give a simpler one in model.response_template."
        ) from None
    return ReasoningFormat(opening, close)


@dataclass(frozen=True)
class Thinking:
    """A chat template has the model think before it answers."""

    options: Options | None
    """The template's options under which it thinks less, if there are any."""
    turns_off: bool
    """Under them it does not think at all."""

    @classmethod
    def of(cls, probe: Callable[..., str], options: Options, source: str, form: ReasoningFormat) -> Self | None:
        """`probe` renders messages under the options that it is given, or gives an empty text."""

        def prompt(*changes: Options) -> str:
            changed = {name: value for each in (options, *changes) for name, value in each.items()}
            return probe({"role": "user", "content": _QUESTION}, options=changed)

        def switches(*changes: Options) -> list[Options]:
            """gpt-oss prints any effort that it is given, so a value counts only if the template names it."""
            named = [off for off in _OFF if all(_names(source, value) for value in off.values())]
            return [off for off in named if prompt(*changes, off) not in ("", prompt(*changes))]

        def thinks(*changes: Options) -> bool:
            before, _, turn = prompt(*changes).rpartition(_QUESTION)
            if form.opens_in(turn) or form.closes_in(turn):
                return form.is_open_after(turn)
            is_first_r1 = turn == _DEEPSEEK_TURN and THINK_TAGS.closes_in(source)  # which shows it in no other way
            is_told_to = form.opens_in(before)  # by a default system message
            return is_first_r1 or is_told_to or bool(switches(*changes)) or (has_efforts and not _names(source, "none"))

        has_efforts = "" != prompt(_LOW) != prompt(_HIGH)
        if not thinks():
            return None
        if off := next((each for each in switches() if not thinks(each)), None):
            return cls({**options, **off}, turns_off=True)
        return cls({**options, **_LOW} if has_efforts and prompt(_LOW) != prompt() else None, turns_off=False)

    @property
    def advice(self) -> str:
        """A sentence on how to have less of it."""
        if self.options is None:
            return "Its chat template cannot turn thinking off."
        flag = f"--model.chat-template-kwargs {shlex.quote(json.dumps(self.options, default=str))}"
        aim = "To turn thinking off" if self.turns_off else "Thinking cannot be turned off. For less of it"
        return f"{aim}, pass {flag}"


def _pattern(field: Mapping[str, Any], end: str) -> str | None:
    """A response template gives each end of a field as a pattern, a text or a list of texts."""
    texts = field.get(end, ())
    return field.get(f"{end}_pattern") or "|".join(map(re.escape, [texts] if isinstance(texts, str) else texts))


def _names(source: str, value: object) -> bool:
    return not isinstance(value, str) or f"'{value}'" in source or f'"{value}"' in source
