"""Read the schemas in a row's `tools` column."""

import json
import re
from collections.abc import Mapping
from typing import Any

from rollwright.core.errors import InputError
from rollwright.core.types import Schemas, tool_schema
from rollwright.data.cells import TOO_DEEP, is_too_deep

_SCHEMA_KEYS = ("function", "parameters", "input_schema", "description")


def tools_in(value: Any, where: str) -> Schemas:
    """A column of that name which holds no schemas is a column like any other."""
    try:
        listed = _parsed(value)
        tools = list(map(_parsed, listed)) if isinstance(listed, list) else []
        return tuple(tool_schema(_without_nulls(each)) for each in tools) if any(map(_is_schema, tools)) else ()
    except ValueError as error:
        raise InputError(f"{where}: the column 'tools' must hold schemas, as a list or as JSON. {error}") from None


def _parsed(value: Any) -> Any:
    if not isinstance(value, str) or not re.match(r"(?s)\s*[\[{].*name", value):
        return value
    try:
        parsed = json.loads(value)
    except RecursionError:
        raise ValueError(f"It {TOO_DEEP}.") from None
    if is_too_deep(parsed):
        raise ValueError(f"It {TOO_DEEP}.")
    return parsed


def _is_schema(tool: Any) -> bool:
    if not isinstance(tool, Mapping):
        return False
    if isinstance(tool.get("function"), Mapping):
        return "name" in tool["function"]
    return "name" in tool and any(key in tool for key in _SCHEMA_KEYS)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each schema the keys of all the others."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None or key == "default"}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
