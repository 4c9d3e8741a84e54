"""The `regex` and `json` rewards, for answers that must have a form."""

import json
import re
from functools import cached_property
from typing import Any, NoReturn

from pydantic import Field, field_validator

from rollwright.data.columns import ABSENT, lookup
from rollwright.rewards.graders.text import accepted_texts
from rollwright.section import Section
from rollwright.types import Prompt

_FENCE = re.compile(r"```(\w*)[ \t]*\n(.*?)```", re.DOTALL | re.IGNORECASE)
_OPENING = re.compile(r"[{\[]")


class Regex(Section):
    """1 if the pattern is found. If it has a group named `answer`, that group of its last match must be the label."""

    pattern: re.Pattern[str]
    whole_response: bool = False

    def __call__(self, response: str, answer: str, label: object = None) -> dict[str, Any]:
        matches = list(self.pattern.finditer(response if self.whole_response else answer))
        if "answer" not in self.pattern.groupindex:
            return {"score": float(bool(matches)), "extracted": matches[-1][0] if matches else None}
        found = (matches[-1]["answer"] or "").strip() if matches else None
        right = float(any(found == each.strip() for each in accepted_texts(label)))
        return {"score": right, "accuracy": right, "extracted": found}

    def check(self, prompt: Prompt) -> None:
        if "answer" in self.pattern.groupindex:
            accepted_texts(prompt.label)


class Json(Section):
    """With a `field`, 1 if that equals the label. With only a `schema`, 1 if that holds. With neither, the share of
    fields that equal the label's. An answer that breaks the schema scores 0."""

    shape: dict[str, Any] | None = Field(default=None, alias="schema")
    field: str | None = None

    @field_validator("shape")
    @classmethod
    def _is_a_schema(cls, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        import jsonschema

        try:
            if schema is not None:
                jsonschema.validators.validator_for(schema).check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ValueError(f"is not a JSON Schema: {error.message}") from None
        return schema

    def __call__(self, answer: str, label: object = None) -> dict[str, Any]:
        found = find_json(answer)
        valid = found is not ABSENT and (self.shape is None or self._validator.is_valid(found))
        graded = {"score": float(valid), "valid": float(valid), "extracted": None if found is ABSENT else found}
        if self.shape is not None and self.field is None:
            return graded
        score = self._agreement(found, self._wanted(label)) if valid else 0.0
        return graded | {"score": score, "accuracy": float(score == 1)}

    def check(self, prompt: Prompt) -> None:
        if self.shape is None or self.field is not None:
            self._wanted(prompt.label)

    def _wanted(self, label: object) -> Any:
        parsed = _parse(label) if isinstance(label, str) else label
        if self.field is None and not isinstance(parsed, dict | list):
            raise ValueError(f"the label must be a JSON object or array, but it is {label!r:.80}")
        if label is None:
            raise ValueError("the label is empty")
        if self.field is not None and isinstance(parsed, dict) and lookup(parsed, self.field) is not ABSENT:
            return lookup(parsed, self.field)
        return parsed if isinstance(parsed, dict | list) else label

    def _agreement(self, found: Any, wanted: Any) -> float:
        if self.field is not None:
            given = lookup(found, self.field) if isinstance(found, dict) else ABSENT
            # A table's cell is text, whatever it stands for.
            spelled = _parse(wanted) if isinstance(wanted, str) else ABSENT
            return float(given is not ABSENT and (_same(given, wanted) or _same(given, spelled)))
        if isinstance(found, dict) and isinstance(wanted, dict) and (names := _filled(found) | _filled(wanted)):
            return sum(_same(found.get(name), wanted.get(name)) for name in names) / len(names)
        return float(_same(found, wanted))

    @cached_property
    def _validator(self) -> Any:
        import jsonschema
        import referencing

        assert self.shape is not None
        # With a registry of its own, it fetches nothing that a $ref names.
        return jsonschema.validators.validator_for(self.shape)(self.shape, registry=referencing.Registry())


def find_json(text: str) -> Any:
    """The last fenced block, or else all from the first bracket to the last. A part of broken JSON is not an answer."""
    if blocks := [body for language, body in _FENCE.findall(text) if language.lower() in ("", "json")]:
        return _parse(blocks[-1])
    if (whole := _parse(text)) is not ABSENT or not (opening := _OPENING.search(text)):
        return whole
    found = _parse(text[opening.start() : max(text.rfind("}"), text.rfind("]")) + 1])
    is_cited = (
        found is ABSENT and "{" in text and text[: text.find("{")].count("[") == text[: text.find("{")].count("]")
    )
    return _parse(text[text.find("{") : text.rfind("}") + 1]) if is_cited else found  # past a [1] in the prose


def _filled(fields: dict[str, Any]) -> set[str]:
    return {name for name, value in fields.items() if value is not None}


def _parse(text: str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return ABSENT


def _same(given: Any, wanted: Any) -> bool:
    """true is not 1. A null is an absent field, since Parquet cannot tell the two apart."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        return all(_same(given.get(name), wanted.get(name)) for name in given.keys() | wanted.keys())
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_same, given, wanted))
    return bool(given == wanted) and isinstance(given, bool) == isinstance(wanted, bool)
