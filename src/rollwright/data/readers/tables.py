"""Read CSV and TSV. Every cell stays text, so that `007` does."""

import csv
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from rollwright.core.text_files import MAX_ROW, TextFile
from rollwright.data.config import Reading
from rollwright.data.layouts import expected_names, label_names

log = logging.getLogger(__name__)

_HEADER_WITHIN = 50
_HEADER_LENGTH = 100_000
_RUNS_INTO_OTHER_ROWS = re.compile(r"[^\n\t]\t[^\n]*\n")
_DECIMAL_COMMA = re.compile(r"\s*-?[\d.]*\d,\d+\s*")


class _Header(NamedTuple):
    """A line that may be the header, if it is split at this delimiter."""

    width: int
    line: int
    delimiter: str
    has_spaces: bool
    """Whether a space follows each delimiter."""


def read_table(file: TextFile, usual_delimiter: str, config: Reading) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row after the number of its first line. Column names are in lower case, and an empty cell is None."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    lines = file.lines()
    top = list(islice(lines, _HEADER_WITHIN))
    starts = [line[:_HEADER_LENGTH] for line in top]
    header = _find_header(starts, usual_delimiter, expected_names(config))
    if header is None:
        return
    if titles := [line.strip() for line in top[: header.line - 1] if line.strip(' \n",;\t|')]:
        log.warning("%s: left out %d lines above the header, from %r.", file.path.name, len(titles), titles[0][:60])
    records = _records(file, chain(top[header.line - 1 :], lines), header)
    names = _names(next(records)[1])
    if doubled := [name for name in names if name and names.count(name) > 1]:
        raise file.error(header.line, f"names the column {doubled[0]!r} twice.")
    labels = [name for name in label_names(config) if name in names and header.delimiter == ";"]
    for line, cells in records:
        if cells[0].strip().lower() == names[0] and _names(cells) == names:
            log.warning("%s: left out line %d, which repeats the header.", file.path.name, line)
            continue
        if any(names[len(cells) :]) or any(cell.strip() for cell in cells[len(names) :]):
            raise file.error(
                line,
                f"has {len(cells)} cells, and the header on line {header.line} has {len(names)}. Fill in or remove "
                f"the row, and put quotes around a cell that holds {header.delimiter!r} or a line break.",
            )
        row = {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
        if labels and _DECIMAL_COMMA.fullmatch(row[labels[0]] or ""):
            raise file.error(
                line,
                f"has the label {row[labels[0]]!r}, which in a file with semicolons may have a decimal comma. Write "
                "it with a decimal point and no separator of thousands, or save the file with commas between cells.",
            )
        yield line, row


def _find_header(top: Sequence[str], usual: str, known: Collection[str]) -> _Header | None:
    """Find the first line that names a known column, split at the delimiter that gives it the most cells."""
    known_lines: list[_Header] = []
    first_lines: dict[str, _Header] = {}
    for delimiter in dict.fromkeys(usual + ",;\t|"):
        for number, line in enumerate(top, 1):
            names = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            header = _Header(sum(map(bool, names)), number, delimiter, f"{delimiter} " in line)
            if header.width:
                first_lines.setdefault(delimiter, header)
            if any(name in known for name in names):
                known_lines.append(header)
    if known_lines:
        return min(known_lines, key=lambda each: (each.line, -each.width))
    return max(first_lines.values(), key=lambda each: each.width, default=None)


def _records(file: TextFile, lines: Iterable[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line and the cells of each record that is not blank, from the header on."""
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.has_spaces, strict=True)
    line, has_tabs = header.line, header.delimiter == "\t"
    try:
        for cells in reader:
            # Many writers of TSV never quote, so a cell's first quote may be its text, and have swallowed other rows.
            if has_tabs and header.width > 1 and any(_RUNS_INTO_OTHER_ROWS.search(cell) for cell in cells):
                raise csv.Error("a quoted cell holds a line break and a tab, as if it ran on into other rows")
            if any(map(str.strip, cells)):
                yield line, cells
            line = header.line + reader.line_num
    except csv.Error as error:
        raise file.error(
            line, f"begins a row that cannot be read ({error}). Close its quotes, and double any quote within them."
        ) from error


def _names(cells: Iterable[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]
