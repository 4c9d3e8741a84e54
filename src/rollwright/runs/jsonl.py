"""Read the files that have a JSON object on each line, while they are being written and without holding them."""

import bisect
import json
import math
import os
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO

from rollwright.core.errors import InputError

Row = dict[str, Any]


def read_rows(path: Path | None, *, containing: str = "", from_step: int = 0, strict: bool = False) -> Iterator[Row]:
    """Yield a file's rows, bar a last line that is not whole yet. A missing file has none.

    Only lines with the text `containing` are parsed. `from_step` seeks, so it needs a file in the order of steps.
    A damaged line is passed over, or under `strict` refused.
    """
    if path is None:
        return
    wanted = containing.encode(errors="replace")
    with suppress(FileNotFoundError), path.open("rb") as file:
        if from_step > 0:
            file.seek(offset_of_step(file, from_step))
        for number, line in enumerate(file, 1):
            if wanted not in line or not line.endswith(b"\n"):
                continue
            if (row := _parse_row(line)) is not None:
                yield row
            elif strict and line.strip():
                raise InputError(f"{path}, line {number} is damaged. Mend or remove that line.")


def rows_of_step(path: Path | None, step: int) -> Iterator[Row]:
    return takewhile(lambda row: row.get("step") == step, read_rows(path, from_step=step))


def last_rows(path: Path | None, count: int) -> list[Row]:
    """Return the rows of a file's last `count` whole lines, and parse no others."""
    if path is None:
        return []
    with path.open("rb") as file:
        lines = deque((line for line in file if line.endswith(b"\n")), maxlen=count)
    return [row for row in map(_parse_row, lines) if row and isinstance(row.get("step"), int)]


def numbers_in(row: Mapping[str, Any]) -> dict[str, float]:
    """Return those values of a row that can be plotted over its step."""
    numbers = {name: value for name, value in row.items() if isinstance(value, int | float) and name != "step"}
    return {name: value for name, value in numbers.items() if math.isfinite(value)}


def _parse_row(line: bytes) -> Row | None:
    """Return None for a line that is damaged or not whole. Those of trace.json begin with a comma."""
    try:
        row = json.loads(line.removeprefix(b","))
    except ValueError:
        return None
    return row if isinstance(row, dict) and line.endswith(b"\n") else None


def offset_of_step(file: BinaryIO, step: int) -> int:
    """Find by bisection where the rows of all earlier steps end."""

    def seek_line(offset: int) -> int:
        file.seek(max(offset - 1, 0))
        if offset:
            file.readline()
        return file.tell()

    def next_step(offset: int) -> int:
        seek_line(offset)
        return next((row["step"] for row in map(_parse_row, file) if row and isinstance(row.get("step"), int)), step)

    return seek_line(bisect.bisect_left(range(file.seek(0, os.SEEK_END)), step, key=next_step))
