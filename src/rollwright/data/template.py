"""Text with `{{name}}` places. The braces are double so that LaTeX's `\\boxed{answer}` stays as it is."""

import json
import re
from collections.abc import Callable

_PLACE = re.compile(r"\{\{\s*(\w[\w. -]*?)\s*\}\}")


def places_in(template: str) -> list[str]:
    return _PLACE.findall(template)


def fill(template: str, value_of: Callable[[str], object]) -> str:
    """A value that looks like a place is not filled in turn."""

    def text(place: re.Match[str]) -> str:
        value = value_of(place[1])
        if isinstance(value, list | dict):
            return json.dumps(value, ensure_ascii=False, default=str)
        return "" if value is None else str(value)

    return _PLACE.sub(text, template)
