"""Parse the lists and objects that rows and cells hold as text, within the limit on a row's depth."""

import ast
import json
import re
import warnings
from typing import Any

MAX_DEPTH = 100
"""How deep lists and objects may nest. Copying and storing a row recurse through them."""
TOO_DEEP = f"has lists or objects nested more than {MAX_DEPTH} deep, which is the limit"

_CONTAINERS = (dict, list, tuple)
_MAX_PRINTED = 1_000_000
"""The most characters that go to Python's parser, which takes hundreds of bytes of memory for each item."""
_TOKEN = re.compile(
    r"""(?P<wrapper>array\(|,\s*dtype=[^)]*\))|'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]+|\S""", re.DOTALL
)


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
    """Whether lists and objects nest beyond the limit. It goes level by level, so it does not recurse itself."""
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(limit):
        inner = {
            id(item): item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if isinstance(item, _CONTAINERS)
        }
        if not inner:
            return False
        level = list(inner.values())
    return True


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
