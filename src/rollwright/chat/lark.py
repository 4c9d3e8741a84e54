"""Write a grammar in llguidance's Lark syntax, for one tokenizer."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from rollwright.core.errors import InputError

SPACE = r"/[ \n]{1,4}/?"
"""Optional whitespace. It is bounded, here and within JSON, since a small model may otherwise write nothing else."""

_JSON_OPTIONS = {"whitespace_pattern": r"[ \n\t]{1,40}", "coerce_one_of": True}
_OPTIONS = '%llguidance {"no_forcing": true}'
"""Otherwise llguidance tokenizes text that must follow, and forces any special token that the text spells."""
_MARKER = re.compile(r"(<[^<>\s]+>|\[[^\[\]\s]+\])")
_ANY_TEXT = "/(?s:.*)/"
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
"""The keywords whose keys are names, and whose values are schemas."""


class Lark:
    """Each method returns an expression, and keeps the rules that it needs."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        return _checked("\n".join([_OPTIONS, f"start: {start}", *self._rules]), "The reply's grammar")

    def literal(self, text: str) -> str:
        """A string never matches a special token, so a marker that is a token goes by its id."""
        tokens, parts = self._added_tokens, filter(None, _MARKER.split(text))
        return " ".join(f"<[{tokens[part]}]>" if part in tokens else quoted(part) for part in parts)

    def text_up_to(self, end: str) -> str:
        """Match any text and then `end`. The text may not spell `end` either, since a parser would stop there."""
        number = len(self._rules)
        if end not in self._added_tokens:
            self._rules.append(f"text_{number}[lazy]: {_ANY_TEXT} {quoted(end)}")
            return f"text_{number}"
        self._rules.append(f"TEXT_{number}: {_ANY_TEXT} & ~({_ANY_TEXT} {quoted(end)} {_ANY_TEXT})")
        return f"TEXT_{number} {self.literal(end)}"

    def json(self, schema: Mapping[str, Any], subject: str, *, lenient: bool = False) -> str:
        """`subject` names the schema in an error. If `lenient`, keywords that cannot be enforced are passed over."""
        body = "%json " + json.dumps(
            {**_with_known_formats(schema), "x-guidance": _JSON_OPTIONS | {"lenient": lenient}}
        )
        _checked(f"start: {body}", subject)
        self._rules.append(f"json_{len(self._rules)}: {body}")
        return f"json_{len(self._rules) - 1}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(*choices: str) -> str:
    return f"({' | '.join(choices)})"


def _with_known_formats(schema: Any) -> Any:
    """Drop each `format` that llguidance would refuse. In JSON Schema an unknown one is only an annotation."""
    if isinstance(schema, list | tuple):
        return list(map(_with_known_formats, schema))
    if not isinstance(schema, Mapping):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, Mapping):
            kept[key] = {name: _with_known_formats(each) for name, each in value.items()}
        elif key != "format" or not isinstance(value, str) or _is_known_format(value):
            kept[key] = value if key in ("const", "enum") else _with_known_formats(value)
    return kept


@lru_cache(256)
def _is_known_format(name: str) -> bool:
    try:
        _checked("start: %json " + json.dumps({"type": "string", "format": name}), name)
    except InputError:
        return False
    return True


@lru_cache(256)  # every rollout asks for the same few
def _checked(grammar: str, subject: str) -> str:
    from llguidance import LLMatcher  # here, so that a plugin's imports stay light

    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if is_error:
        cause = re.sub(r"^at \d+\(\d+\): ", "", messages[0].partition("\n")[0])
        raise InputError(f"{subject} cannot be enforced: {cause:.300}")
    return grammar
