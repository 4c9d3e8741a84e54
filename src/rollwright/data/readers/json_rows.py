"""Read JSON Lines, or a JSON array of any size."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from rollwright.core.errors import InputError
from rollwright.data.nesting import MAX_DEPTH, TOO_DEEP, is_too_deep
from rollwright.data.readers.text import MAX_ROW, Text

_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"\S")
_CHUNK = 1 << 20


def read_lines(text: Text) -> Iterator[tuple[int, Any]]:
    """The number and the value of each line that is not blank."""
    for number, line in enumerate(text.lines(), 1):
        if first := _NOT_SPACE.search(line):
            try:
                value, end = _DECODER.raw_decode(line, first.start())
                if end < len(line) and not line[end:].isspace():
                    raise json.JSONDecodeError("More follows the value", line, end)
            except RecursionError:
                raise text.error(number, f"{TOO_DEEP}.") from None
            except ValueError as error:
                raise _invalid(text, number, error, line[:200].strip()) from error
            if _may_be_deep(line, 0, end) and is_too_deep(value):
                raise text.error(number, f"{TOO_DEEP}.")
            yield number, value


def read_array(text: Text) -> Iterator[tuple[int, Any]]:
    """The number and the value of each item. The standard parser is given one item at a time."""
    window = _Window(text)
    window.take("[")
    if not window.take("]"):
        for number in count(1):
            yield number, window.value()
            if not window.take(","):
                if window.take("]"):
                    break
                raise window.invalid("Expecting ',' or ']'")
    if window.peek():
        raise window.invalid("More text follows the array")


class _Window:
    """The part of a file that is being parsed."""

    def __init__(self, text: Text) -> None:
        self._text, self._held, self._at, self._first_line = text, "", 0, 1

    def peek(self) -> str:
        while (match := _NOT_SPACE.search(self._held, self._at)) is None:
            self._at = len(self._held)
            if not self._read():
                return ""
        self._at = match.start()
        return match[0]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._held, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._held) - 16
                if not (may_be_cut and self._read()):
                    self._at = error.pos
                    raise self.invalid(error.msg) from error
            except RecursionError:
                raise self._too_deep() from None
            except ValueError as error:
                raise self.invalid(error) from error
            else:
                if _may_be_deep(self._held, self._at, end) and is_too_deep(value):
                    raise self._too_deep()
                self._at = end
                return value

    def invalid(self, cause: object) -> InputError:
        return _invalid(self._text, self._line(self._at), cause, self._held[self._at : self._at + 80].split("\n")[0])

    def _too_deep(self) -> InputError:
        return self._text.error(self._line(self._at), f"{TOO_DEEP}.")

    def _line(self, place: int) -> int:
        return self._first_line + self._held.count("\n", 0, place)

    def _read(self) -> bool:
        if (unfinished := len(self._held) - self._at) > MAX_ROW:
            raise self._text.too_long(self._line(self._at))
        if more := self._text.file.read(min(max(_CHUNK, unfinished), MAX_ROW + 1 - unfinished)):
            self._text.check(more, self._line(len(self._held)))
            self._first_line, self._held, self._at = self._line(self._at), self._held[self._at :] + more, 0
        return bool(more)


def _may_be_deep(text: str, start: int, end: int) -> bool:
    """Counting brackets is quicker than walking the value, and finding none is quicker still."""
    if text.find("[", start, end) < 0 and text.find("{", start + 1, end) < 0:
        return False
    return text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH


def _invalid(text: Text, line: int, cause: object, near: str) -> InputError:
    if isinstance(cause, json.JSONDecodeError):
        cause = f"{cause.msg} at character {cause.colno}"
    return text.error(
        line, f"is not valid JSON ({cause}): {near[:80]!r}. The file must hold one object on each line, or one array."
    )
