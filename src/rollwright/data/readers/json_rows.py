"""Read JSON Lines, or a JSON array of any size."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rollwright.core.errors import InputError
from rollwright.core.text_files import MAX_ROW, TOO_LONG, TextFile
from rollwright.data.cells import MAX_DEPTH, TOO_DEEP, is_too_deep

_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"\S")
_CHUNK = 1 << 20


def read_json_lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Yield the number and the value of each line that is not blank."""
    for number, line in enumerate(file.lines(), 1):
        if first := _NOT_SPACE.search(line):
            try:
                value, end = _decode(line, first.start())
                if line[end:].strip():
                    raise json.JSONDecodeError("More follows the value", line, end)
            except (ValueError, RecursionError) as error:
                raise _refusal(file, number, error, line[:200].strip()) from None
            yield number, value


def read_json_array(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Yield the number and the value of each item. The standard parser is given one item at a time."""
    buffer = _ArrayBuffer(file)
    buffer.take("[")
    number = 0
    while not buffer.take("]"):
        if number and not buffer.take(","):
            raise buffer.refusal("Expecting ',' or ']'")
        number += 1
        yield number, buffer.take_value()
    if buffer.peek():
        raise buffer.refusal("More text follows the array")


class _ArrayBuffer:
    """The part of a file that is being parsed, and the parser's position in it."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._text, self._position, self._first_line = "", 0, 1

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end of the file."""
        while (match := _NOT_SPACE.search(self._text, self._position)) is None:
            self._position = len(self._text)
            if not self._read_more():
                return ""
        self._position = match.start()
        return match[0]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def take_value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._position = _decode(self._text, self._position)
                return value
            except json.JSONDecodeError as error:
                # No token spans lines, so only an error on the last line may be due to where the buffer ends.
                if self._text.find("\n", error.pos) >= 0 or not self._read_more(error.msg):
                    self._position = error.pos
                    raise self.refusal(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self.refusal(error) from None

    def refusal(self, cause: object) -> InputError:
        near = self._text[self._position : self._position + 80].partition("\n")[0]
        return _refusal(self._file, self._line_at(self._position), cause, near)

    def _line_at(self, position: int) -> int:
        return self._first_line + self._text.count("\n", 0, position)

    def _read_more(self, problem: str = "") -> bool:
        """`problem` is why the parser wants more, and may as well be a fault of the file."""
        unparsed = len(self._text) - self._position
        if unparsed > MAX_ROW:
            raise self._file.error(self._line_at(self._position), f"{TOO_LONG}, or is not valid JSON ({problem}).")
        more = self._file.stream.read(min(max(_CHUNK, unparsed), MAX_ROW + 1 - unparsed))
        if more:
            self._file.check(more, self._line_at(len(self._text)))
            self._first_line = self._line_at(self._position)
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)


def _decode(text: str, start: int) -> tuple[Any, int]:
    """Return the value that begins there, and its end. Raises RecursionError for one that is nested too deeply."""
    value, end = _DECODER.raw_decode(text, start)
    brackets = text.count("[", start, end) + text.count("{", start, end)  # quicker than walking the value
    if brackets > MAX_DEPTH and is_too_deep(value):
        raise RecursionError
    return value, end


def _refusal(file: TextFile, line: int, cause: object, near: str) -> InputError:
    if isinstance(cause, RecursionError):
        return file.error(line, f"{TOO_DEEP}.")
    if isinstance(cause, json.JSONDecodeError):
        cause = f"{cause.msg} at character {cause.colno}"
    advice = "The file must hold one object on each line, or one array."
    return file.error(line, f"is not valid JSON ({cause}): {near[:80]!r}. {advice}")
