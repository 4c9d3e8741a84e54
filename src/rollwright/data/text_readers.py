"""Read the rows of a text file one at a time: JSON Lines, a JSON array, CSV or TSV."""

import csv
import json
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from rollwright.core.errors import InputError
from rollwright.core.text_files import MAX_ROW, PEEKED, TOO_LONG, TextFile
from rollwright.data.columns import TOO_DEEP, normalized
from rollwright.data.config import Reading
from rollwright.data.layouts import expected_names, label_names

log = logging.getLogger(__name__)

_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"\S")
_CHUNK = 1 << 20
_HEADER_WITHIN_LINES = 50
_HEADER_LENGTH = 100_000
_RUNS_INTO_OTHER_ROWS = re.compile(r"[^\n\t]\t[^\n]*\n")
_DECIMAL_COMMA = re.compile(r"\s*-?[\d.]*\d,\d+\s*")


def read_json_lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Yield the number and the value of each line that is not blank."""
    for number, line in enumerate(file.lines(), 1):
        if line := line.strip():
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _invalid_json(file, number, error) from None
            yield number, value


def read_json_array(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Yield the number and the value of each item. The file is read in chunks, so it may be larger than the memory."""
    text = file.read(PEEKED, line=1)
    position, first_line, number = text.index("[") + 1, 1, 0
    if text[position:].strip() == "]":
        return
    is_closed = False
    while not is_closed:
        start = _skip_space(text, position)
        try:
            value, position, is_closed = _parse_item(text, start)
        except json.JSONDecodeError as error:
            line, unparsed = first_line + text.count("\n", 0, start), text[start:]
            if len(unparsed) > MAX_ROW:
                raise file.error(line, f"{TOO_LONG}, or is not valid JSON ({error.msg}).") from None
            # No token spans lines, so only an error on the last line may be due to where the chunk ends.
            may_be_cut = "\n" not in text[error.pos :]
            size = min(max(_CHUNK, len(unparsed)), MAX_ROW + 1 - len(unparsed))
            more = file.read(size, line + unparsed.count("\n")) if may_be_cut else ""
            if not more:
                raise _invalid_json(file, first_line + error.lineno - 1, error) from None
            text, position, first_line = unparsed + more, 0, line
        except (ValueError, RecursionError) as error:
            raise _invalid_json(file, first_line + text.count("\n", 0, start), error) from None
        else:
            number += 1
            yield number, value
    rest = text[position:] + file.read(_CHUNK, first_line + text.count("\n"))
    if rest.strip():
        line = first_line + text.count("\n", 0, position) + rest.count("\n", 0, _skip_space(rest, 0))
        raise _invalid_json(file, line, ValueError("More text follows the array"))


def _parse_item(text: str, start: int) -> tuple[Any, int, bool]:
    """Return the item of an array that begins there, where the next one begins, and whether it is the last."""
    value, end = _DECODER.raw_decode(text, start)
    end = _skip_space(text, end)
    if not text.startswith((",", "]"), end):
        raise json.JSONDecodeError("Expecting ',' or ']'", text, end)
    return value, end + 1, text[end] == "]"


def _skip_space(text: str, start: int) -> int:
    match = _NOT_SPACE.search(text, start)
    return match.start() if match else len(text)


def _invalid_json(file: TextFile, line: int, error: Exception) -> InputError:
    if isinstance(error, RecursionError):
        return file.error(line, f"{TOO_DEEP}.")
    cause = str(error)
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg}, near {error.doc[max(0, error.pos - 30) : error.pos + 30]!r}"
    return file.error(line, f"is not valid JSON ({cause}). The file must hold one object on each line, or one array.")


def read_table(file: TextFile, usual_delimiter: str, config: Reading) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row after the number of its first line. Cells stay text, so that `007` does. An empty one is None."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    lines = file.lines()
    top = list(islice(lines, _HEADER_WITHIN_LINES))
    header_line, delimiter = _find_header(top, usual_delimiter, expected_names(config))
    if not header_line:
        return
    if titles := [line.strip() for line in top[: header_line - 1] if line.strip(' \n",;\t|')]:
        log.warning("%s: left out %d lines above the header, from %r.", file.path.name, len(titles), titles[0][:60])
    records = _records(file, chain(top[header_line - 1 :], lines), header_line, delimiter)
    names = list(map(normalized, next(records)[1]))
    if doubled := [name for name in names if name and names.count(name) > 1]:
        raise file.error(header_line, f"names the column {doubled[0]!r} twice.")
    label = next((name for name in label_names(config) if name in names), None)
    for line, cells in records:
        if normalized(cells[0]) == names[0] and list(map(normalized, cells)) == names:
            log.warning("%s: left out line %d, which repeats the header.", file.path.name, line)
            continue
        if any(names[len(cells) :]) or any(cell.strip() for cell in cells[len(names) :]):
            raise file.error(
                line,
                f"has {len(cells)} cells, and the header on line {header_line} has {len(names)}. Fill in or remove "
                f"the row, and put quotes around a cell that holds {delimiter!r} or a line break.",
            )
        row = {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
        if label and delimiter == ";" and _DECIMAL_COMMA.fullmatch(row[label] or ""):
            raise file.error(
                line,
                f"has the label {row[label]!r}, which in a file with semicolons may have a decimal comma. Write "
                "it with a decimal point and no separator of thousands, or save the file with commas between cells.",
            )
        yield line, row


def _find_header(top: Sequence[str], usual_delimiter: str, known: Collection[str]) -> tuple[int, str]:
    """Return the number of the first line that names a known column, and the delimiter that gives it the most cells.

    If no line names one, the header is the first line that is not blank. If all are blank, the number is 0.
    """
    ranks = {}
    for number, line in enumerate(top, 1):
        for delimiter in usual_delimiter + ",;\t|":
            cells = next(csv.reader([line[:_HEADER_LENGTH]], delimiter=delimiter, skipinitialspace=True), [])
            names = [normalized(cell) for cell in cells if cell.strip(" ,;\t|")]
            if names:
                ranks[number, delimiter] = (any(name in known for name in names), -number, len(names))
    return max(ranks, key=ranks.__getitem__, default=(0, usual_delimiter))


def _records(file: TextFile, lines: Iterator[str], first_line: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line and the cells of each record that is not blank. `lines` begin with the header."""
    header = next(lines)
    has_spaces, has_tabs = f"{delimiter} " in header, delimiter == "\t" and "\t" in header.strip()
    reader = csv.reader(chain([header], lines), delimiter=delimiter, skipinitialspace=has_spaces, strict=True)
    line = first_line
    try:
        for cells in reader:
            # Many writers of TSV never quote, so a cell's first quote may be its text, and have swallowed other rows.
            if has_tabs and any(_RUNS_INTO_OTHER_ROWS.search(cell) for cell in cells):
                raise csv.Error("a quoted cell holds a line break and a tab, as if it ran on into other rows")
            if any(map(str.strip, cells)):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise file.error(
            line, f"begins a row that cannot be read ({error}). Close its quotes, and double any quote within them."
        ) from error
