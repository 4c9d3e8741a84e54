"""Open a text file, however it was saved."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from rollwright.core.errors import InputError

MAX_ROW = 100_000_000
"""In characters. A row of a million tokens has some four million."""

_BLOCK = 1 << 16
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it begins with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass(frozen=True)
class Text:
    path: Path
    file: TextIO
    first: str
    """The first character that is not white space."""

    def lines(self) -> Iterator[str]:
        return chain.from_iterable(self._blocks())

    def check(self, text: str, line: int) -> None:
        """`text` begins on that line."""
        if "\0" in text or not is_unicode(text):
            bad = next(index for index, each in enumerate(text) if each == "\0" or not is_unicode(each))
            raise self.error(line + text.count("\n", 0, bad), "is not UTF-8 text. Save the file as UTF-8.")

    def _blocks(self) -> Iterator[list[str]]:
        """Lists of whole lines, since checking each line by itself would take as long as parsing it."""
        line = 1
        while block := self.file.read(min(_BLOCK, MAX_ROW)):
            self.check(block, line)
            # Files that were joined have byte-order marks within.
            lines = io.StringIO(block.removeprefix("\ufeff").replace("\n\ufeff", "\n")).readlines()
            if lines and not block.endswith("\n"):
                lines[-1] = self._finish_line(lines[-1], line + len(lines) - 1)
            line += len(lines)
            yield lines

    def _finish_line(self, start: str, line: int) -> str:
        """The line may be huge, so it is copied as little as can be."""
        rest = self.file.readline(MAX_ROW + 1 - len(start))
        if len(start) + len(rest) > MAX_ROW:
            raise self.too_long(line)
        self.check(rest, line)
        return start + rest

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {line} {problem}")

    def too_long(self, line: int) -> InputError:
        return self.error(line, f"begins a row of more than {MAX_ROW:,} characters, which is the limit.")


@contextmanager
def open_text(path: Path) -> Iterator[Text]:
    """Nothing is read twice, so a pipe will do."""
    try:
        with ExitStack() as stack:
            binary: Any = stack.enter_context(path.open("rb"))
            if binary.peek(2).startswith(b"\x1f\x8b"):
                binary = stack.enter_context(gzip.open(binary))
            start = binary.peek(4096)
            if start.startswith(_WORKBOOKS):
                raise InputError(f"{path} is a workbook or a zip archive. Save it as CSV in UTF-8, or unpack it.")
            encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
            # surrogateescape lets a bad byte through to the line that holds it, so that the error can name that line.
            file = stack.enter_context(io.TextIOWrapper(binary, encoding, "surrogateescape"))
            yield Text(path, file, start.decode(encoding, "ignore").lstrip()[:1])
    except (OSError, UnicodeError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def is_unicode(text: str) -> bool:
    """False for text with a lone surrogate, which no tokenizer accepts."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
