"""Which of a row's columns holds what."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rollwright.core.errors import InputError, suggest
from rollwright.data.cells import parse_cell

Row = Mapping[str, Any]

QUESTION_NAMES = ("question", "problem", "instruction", "input", "query")
CONVERSATION_NAMES = ("messages", "conversations", "conversation")
# Names of one rank are equally likely, so a row with two of them is ambiguous.
PROMPT_NAMES = (("prompt",), ("messages",), QUESTION_NAMES, ("conversations",), ("text",), ("conversation",))
LABEL_NAMES = (("label",), ("answer",), ("ground_truth",), ("reward_model.ground_truth",), ("target", "solution"))
ABSENT = object()


def detect(row: Row, ranks: Sequence[Sequence[str]], where: str, setting: str) -> str | None:
    for rank in ranks:
        found = [key for name in rank if lookup(row, key := spelled(row, name)) is not ABSENT]
        if len(found) > 1:
            raise InputError(f"{where} has both {found[0]!r} and {found[1]!r}. Choose one with {setting}.")
        if found:
            return found[0]
    return None


def spelled(row: Row, name: str) -> str:
    """The name in the row's own letter case."""
    return name if name in row else next((key for key in row if str(key).strip().lower() == name.lower()), name)


def lookup(row: Row, key: str) -> Any:
    """Dots reach into nested objects, also into one that a table's cell holds as text."""
    if key in row:
        return row[key]
    head, dot, rest = key.partition(".")
    inner = row.get(head) if dot else None
    if isinstance(inner, str) and inner.startswith("{"):
        with suppress(ValueError):
            inner = parse_cell(inner)
    return lookup(inner, rest) if isinstance(inner, (dict, Mapping)) else row.get(spelled(row, key), ABSENT)


def require(row: Row, key: str, where: str) -> Any:
    if (value := lookup(row, key)) is ABSENT:
        raise InputError(f"{where} has no column {key!r}, only {listed(row)}.{suggest(key, map(str, row))}")
    return value


def listed(row: Row) -> str:
    return ", ".join(map(repr, row))[:400] or "an empty object"


def own_source(row: Row) -> str | None:
    """verl's and XTuner's `data_source`, or slime's `rm_type`."""
    source = row.get("data_source")
    if source is None and isinstance(metadata := row.get("metadata"), dict):
        source = metadata.get("rm_type")
    return source if isinstance(source, str) else None
