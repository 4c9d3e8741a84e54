"""Find the columns that a grader needs besides the label, wherever a row keeps them."""

import ast
import contextlib
import json
from collections.abc import Mapping
from typing import Any


def entry(columns: Mapping[str, Any], *names: str) -> Any:
    """The first of these names that is filled in: in the row, in slime's `metadata`, or in verl's `extra_info`."""
    holders = [columns, parsed(columns.get("metadata")), parsed(columns.get("extra_info"))]
    values = (holder.get(name) for name in names for holder in holders if isinstance(holder, Mapping))
    return next((parsed(value) for value in values if value not in (None, "", [], {})), None)


def parsed(cell: Any) -> Any:
    """A table's cell holds a list or an object as text: as JSON, or as Python prints it."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell
