"""Which of a row's columns holds what."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollwright.data.config import Reading
from rollwright.data.template import places_in
from rollwright.errors import InputError, suggest

Row = Mapping[str, Any]

# Names of one rank are equally likely, so a row with two of them is ambiguous.
PROMPT_NAMES = (("prompt",), ("messages",), ("question", "problem", "instruction", "input", "query"), ("text",))
LABEL_NAMES = (("label",), ("answer",), ("ground_truth",), ("reward_model.ground_truth",), ("target", "solution"))
ABSENT = object()


def label_names(config: Reading) -> list[str]:
    return [config.label_key.lower()] if config.label_key else [name for rank in LABEL_NAMES for name in rank]


def expected_names(config: Reading) -> set[str]:
    """In lower case. A table's header has at least one of them."""
    prompts = [config.prompt_key] if config.prompt_key else [name for rank in PROMPT_NAMES for name in rank]
    return {name.lower() for name in (*prompts, *label_names(config), *places_in(config.template or ""))}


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
    if key in row:
        return row[key]
    head, _, rest = key.partition(".")
    return (
        lookup(inner, rest)
        if isinstance(inner := row.get(head), dict | Mapping)
        else row.get(spelled(row, key), ABSENT)
    )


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
