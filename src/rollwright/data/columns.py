"""Find a row's columns by their usual names, in any letter case and within nested objects."""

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
METADATA_NAMES = ("metadata", "extra_info")
"""The objects in which slime and verl keep a row's other columns."""
ABSENT = object()


def detect(row: Row, ranks: Sequence[Sequence[str]], where: str, setting: str) -> str | None:
    """Return the row's column of the first rank that it has. `setting` is what settles an ambiguous row."""
    for rank in ranks:
        keys = [key_in(row, name) for name in rank]
        found = [key for key in keys if lookup(row, key) is not ABSENT]
        if len(found) > 1:
            raise InputError(f"{where} has both {found[0]!r} and {found[1]!r}. Choose one with {setting}.")
        if found:
            return found[0]
    return None


def normalized(name: object) -> str:
    return str(name).strip().lower()


def key_in(row: Row, name: str) -> str:
    """Return the name as the row writes it, or as it is if the row has no such column."""
    return name if name in row else next((key for key in row if normalized(key) == name.lower()), name)


def lookup(row: Row, key: str) -> Any:
    """Return a column's value, or ABSENT. Dots reach into nested objects, also into one that a cell holds as text."""
    if key in row:
        return row[key]
    head, dot, rest = key.partition(".")
    inner = row.get(head) if dot else None
    if isinstance(inner, str) and inner.startswith("{"):
        with suppress(ValueError):
            inner = parse_cell(inner)
    return lookup(inner, rest) if isinstance(inner, (dict, Mapping)) else row.get(key_in(row, key), ABSENT)


def require(row: Row, key: str, where: str) -> Any:
    if (value := lookup(row, key)) is ABSENT:
        raise InputError(f"{where} has no column {key!r}, only {listed(row)}.{suggest(key, map(str, row))}")
    return value


def first_filled(row: Row, *names: str) -> Any:
    """Return the parsed value of the first of these names that is filled in, in the row or in its metadata."""
    holders = [row, *(parse_cell(row.get(name)) for name in METADATA_NAMES)]
    values = (holder.get(name) for name in names for holder in holders if isinstance(holder, Mapping))
    return next((parse_cell(value) for value in values if value not in (None, "", [], {})), None)


def listed(row: Row) -> str:
    """Name the row's columns, for a message."""
    return ", ".join(map(repr, row))[:400] or "an empty object"


def own_source(row: Row) -> str | None:
    """Return the source that a row names: verl's and XTuner's `data_source`, or slime's `rm_type`."""
    source, metadata = row.get("data_source"), row.get("metadata")
    if source is None and isinstance(metadata, dict):
        source = metadata.get("rm_type")
    return source if isinstance(source, str) else None
