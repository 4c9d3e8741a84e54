"""Fill the `{{name}}` places of a text. The braces are double so that LaTeX's `\\boxed{answer}` stays as it is."""

import json
import re
from collections.abc import Callable

_PLACE = re.compile(r"\{\{\s*(\w[\w. -]*?)\s*\}\}")


def places_in(template: str) -> list[str]:
    return _PLACE.findall(template)


def fill(template: str, value_of: Callable[[str], object]) -> str:
    """A value that looks like a place is not filled in turn."""
    return _PLACE.sub(lambda place: as_text(value_of(place[1])), template)


def as_text(value: object) -> str:
    """Write a column's value as the model is shown it."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)
