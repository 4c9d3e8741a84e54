"""Read a JSON Lines file that is still being written, without holding it."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Generic, Protocol, TypeVar

Row = dict[str, Any]


def rows(path: Path | None, *, holding: bytes = b"", from_step: int | None = None) -> Iterator[Row]:
    """Only lines with the bytes `holding` are parsed. `from_step` seeks, so it needs a file in the order of steps."""
    if path is None:
        return
    try:
        file = path.open("rb")
    except FileNotFoundError:  # a resume has just removed it
        return
    with file:
        if from_step is not None:
            _seek(file, from_step)
        for line in file:
            if holding in line and (row := _parse(line)) is not None:
                yield row


def last_rows(path: Path | None, last_step: int, count: int) -> list[Row]:
    return list(deque(rows(path, from_step=last_step - count + 1), maxlen=count))


class Tally(Protocol):
    def add(self, row: Row) -> None: ...


T = TypeVar("T", bound=Tally)


class Follower(Generic[T]):
    """Keeps a tally up to date with a log, reading each line once."""

    _tally: T
    _offset: int
    _last_line: bytes

    def __init__(self, start: Callable[[], T]) -> None:
        self._start = start
        self._restart()

    def catch_up(self, path: Path | None) -> T:
        if path is None:
            self._restart()
            return self._tally
        with path.open("rb") as file:
            # After a resume the log may have grown past its old size again, so the size does not tell.
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:
                self._restart()
                file.seek(0)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset, self._last_line = self._offset + len(line), line
                if (row := _parse(line)) is not None and isinstance(row.get("step"), int):
                    self._tally.add(row)
        return self._tally

    def _restart(self) -> None:
        self._tally, self._offset, self._last_line = self._start(), 0, b""


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line) if line.endswith(b"\n") else None
    except ValueError:
        return None
    return row if isinstance(row, dict) else None


def _seek(file: BinaryIO, step: int) -> None:
    """To the first line of that step or a later one."""

    def to_line_from(offset: int) -> None:
        file.seek(max(offset - 1, 0))
        if offset:
            file.readline()

    low, high = 0, file.seek(0, os.SEEK_END)
    while low < high:
        to_line_from(middle := (low + high) // 2)
        found = next((row["step"] for row in map(_parse, file) if row and isinstance(row.get("step"), int)), step)
        low, high = (middle + 1, high) if found < step else (low, middle)
    to_line_from(low)
