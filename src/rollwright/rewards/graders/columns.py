"""Find the columns that a grader needs besides the label, wherever a row keeps them."""

from collections.abc import Mapping
from typing import Any

from rollwright.data.cells import parse_cell


def entry(columns: Mapping[str, Any], *names: str) -> Any:
    """The first of these names that is filled in: in the row, in slime's `metadata`, or in verl's `extra_info`."""
    holders = [columns, parse_cell(columns.get("metadata")), parse_cell(columns.get("extra_info"))]
    values = (holder.get(name) for name in names for holder in holders if isinstance(holder, Mapping))
    return next((parse_cell(value) for value in values if value not in (None, "", [], {})), None)
