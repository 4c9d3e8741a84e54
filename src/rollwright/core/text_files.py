"""Decode a text file that a user brought: data, a config or a chat template."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TextIO

from rollwright.core.errors import InputError

MAX_ROW = 100_000_000
"""The most characters of a row of data. A row of a million tokens has some four million."""
TOO_LONG = f"begins a row of more than {MAX_ROW:,} characters, which is the limit"
PEEKED = 4096


@dataclass(frozen=True)
class TextFile:
    path: Path
    stream: TextIO
    first_character: str
    """The first one that is not white space, within the first `PEEKED` bytes."""

    def lines(self) -> Iterator[str]:
        for number in count(1):
            line = self.stream.readline(MAX_ROW + 1)
            if not line:
                return
            if len(line) > MAX_ROW:
                raise self.error(number, f"{TOO_LONG}.")
            yield self._checked(line, number).removeprefix("\ufeff")  # joined files have byte-order marks within

    def read(self, size: int, line: int) -> str:
        """Read up to `size` characters. `line` is the number of the line on which they begin."""
        return self._checked(self.stream.read(size), line)

    def _checked(self, text: str, line: int) -> str:
        if "\0" in text or not is_unicode(text):
            bad = next(index for index, each in enumerate(text) if each == "\0" or not is_unicode(each))
            problem = "is not UTF-8 text, or holds a NUL character. Save the file as UTF-8."
            raise self.error(line + text.count("\n", 0, bad), problem)
        return text

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {line} {problem}")


@contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    """Open UTF-8, UTF-16 or UTF-32, under gzip if the name ends in `.gz`. Nothing is read twice, so a pipe will do.

    The standard library's rule for JSON tells those three apart. A legacy code page could only be guessed, so
    the first line that is not Unicode is refused.
    """
    try:
        with gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb") as binary:
            start = binary.peek(PEEKED)[:PEEKED]
            encoding = json.detect_encoding(start)
            # surrogateescape lets a bad byte through to the line that holds it, so that the error can name that line.
            with io.TextIOWrapper(binary, encoding, "surrogateescape") as stream:
                yield TextFile(path, stream, start.decode(encoding, "ignore").lstrip()[:1])
    except (OSError, UnicodeError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return "".join(file.lines())


def is_unicode(text: str) -> bool:
    """Whether the text is free of lone surrogates, which no tokenizer accepts."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
