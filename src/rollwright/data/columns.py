"""Read a row's columns: find them by name, parse the lists that cells hold as text, and fill templates with them."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rollwright.core.errors import InputError, suggest

Row = Mapping[str, Any]

QUESTION_NAMES = ("question", "problem", "instruction", "input", "query")
CONVERSATION_NAMES = ("messages", "conversations", "conversation")
# Names of one rank are equally likely, so a row with two of them is ambiguous.
PROMPT_NAMES = (("prompt",), ("messages",), QUESTION_NAMES, ("conversations",), ("text",), ("conversation",))
LABEL_NAMES = (("label",), ("answer",), ("ground_truth",), ("reward_model.ground_truth",), ("target", "solution"))
METADATA_NAMES = ("metadata", "extra_info")
"""The objects in which slime and verl keep a row's other columns."""
ABSENT = object()
MAX_DEPTH = 100
"""How deep lists and objects may nest. Copying and storing a row recurse through them."""
TOO_DEEP = f"has lists or objects nested more than {MAX_DEPTH} deep, which is the limit"

_CONTAINERS = (dict, list, tuple)
_MAX_PRINTED = 1_000_000
"""The most characters that go to Python's parser, which takes hundreds of bytes of memory for each item."""
_TOKEN = re.compile(
    r"""(?P<wrapper>array\(|,\s*dtype=[^)]*\))|'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]+|\S""", re.DOTALL
)
_PLACE = re.compile(r"\{\{\s*(\w[\w. -]*?)\s*\}\}")
"""A place in a template. The braces are double so that LaTeX's `\\boxed{answer}` stays as it is."""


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
    if isinstance(inner, Mapping):
        return lookup(inner, rest)
    return row.get(key_in(row, key), ABSENT)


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


def parse_cell(cell: Any) -> Any:
    """Return the value that a cell spells as JSON, or as Python or NumPy print it, or else the cell as it is.

    Raises ValueError if the value is nested too deeply.
    """
    if not isinstance(cell, str) or not re.match(r"\s*[\[{]", cell):
        return cell
    try:
        value = json.loads(cell)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError:
        value = _parse_printed(cell) if len(cell) <= _MAX_PRINTED else cell
    if is_too_deep(value):
        raise ValueError(TOO_DEEP)
    return value


def is_too_deep(value: Any, limit: int = MAX_DEPTH) -> bool:
    """Whether lists and objects nest more than `limit` deep, as those that hold themselves do."""
    if not isinstance(value, _CONTAINERS):
        return False
    items = value.values() if isinstance(value, dict) else value
    return limit == 0 or any(is_too_deep(item, limit - 1) for item in items if isinstance(item, _CONTAINERS))


def _parse_printed(cell: str) -> Any:
    """pandas and datasets write `['a' 'b']` to CSV, which Python would read as `['ab']`, so the commas are put in."""
    tokens: list[str] = []
    for match in _TOKEN.finditer(cell):
        if match["wrapper"] or match[0] == ")":
            continue
        if tokens and tokens[-1] not in "[{,:" and match[0] not in "]},:":
            tokens.append(",")
        tokens.append(match[0])
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes, as in LaTeX
            return ast.literal_eval("".join(tokens))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return cell


def places_in(template: str) -> list[str]:
    return _PLACE.findall(template)


def fill(template: str, value_of: Callable[[str], object]) -> str:
    """Fill each `{{name}}` of the template. A value that looks like a place is not filled in turn."""
    return _PLACE.sub(lambda place: as_text(value_of(place[1])), template)


def as_text(value: object) -> str:
    """Write a column's value as the model is shown it."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)
