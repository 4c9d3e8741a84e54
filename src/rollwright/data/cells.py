"""Read a list or an object that a table's cell holds as text."""

import ast
import json
import re
import warnings
from typing import Any

from rollwright.data.nesting import TOO_DEEP, is_too_deep

_MAX_PRINTED = 1_000_000
"""In characters. Python's parser takes hundreds of bytes of memory for each item."""
_TOKEN = re.compile(
    r"""(?P<wrapper>array\(|,\s*dtype=[^)]*\))|'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]+|\S""", re.DOTALL
)


def parse_cell(cell: Any) -> Any:
    """The value that a cell spells as JSON, or as Python or NumPy print it. Any other cell is returned as it is.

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
