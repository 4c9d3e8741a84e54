"""Read a JSON Lines file, however it was saved."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollwright.errors import InputError, suggest

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it begins with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_jsonl(path: Path) -> Iterator[tuple[int, Any]]:
    """The number and the value of each line that is not blank."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a JSON Lines file in it.")
    if not path.exists():
        neighbours = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
        raise InputError(f"The data file {path} does not exist.{suggest(path.name, neighbours)}")
    try:
        # surrogateescape lets a bad byte through to the line that holds it, so that the error can name that line.
        with path.open(encoding=_encoding(path), errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if line := line.lstrip("\ufeff").strip():
                    yield number, _parse(line, f"{path}, line {number}")
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _encoding(path: Path) -> str:
    if not path.is_file():  # a pipe can be read only once
        return "utf-8"
    with path.open("rb") as file:
        start = file.read(4)
    return next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), "utf-8")


def _parse(line: str, where: str) -> Any:
    if "\0" in line or not is_unicode(line):
        raise InputError(f"{where} is not UTF-8 text. Save the file as JSON Lines in UTF-8.")
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at character {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
        raise InputError(
            f"{where} is not valid JSON ({cause}): {line[:80]!r}. The file must hold one JSON object on each line."
        ) from error


def is_unicode(text: str) -> bool:
    """False for text with a lone surrogate, which no tokenizer accepts."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
