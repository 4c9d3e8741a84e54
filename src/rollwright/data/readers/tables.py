"""Read CSV and TSV. Every cell stays text, so that `007` does."""

import csv
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from rollwright.data.config import Reading
from rollwright.data.layouts import expected_names, label_names
from rollwright.data.readers.text import MAX_ROW, Text

log = logging.getLogger(__name__)

_HEADER_WITHIN = 50
_HEADER_LENGTH = 100_000
_SWALLOWED = re.compile(r"[^\n\t]\t[^\n]*\n")
_DECIMAL_COMMA = re.compile(r"\s*-?[\d.]*\d,\d+\s*")


class _Header(NamedTuple):
    is_known: bool
    width: int
    line: int
    delimiter: str
    is_spaced: bool
    """A space follows each delimiter."""


def read_table(text: Text, usual_delimiter: str, config: Reading) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its first line. Column names are in lower case, and an empty cell is None."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    lines = text.lines()
    top = list(islice(lines, _HEADER_WITHIN))
    starts = [line[:_HEADER_LENGTH] for line in top]
    if (header := _find_header(starts, usual_delimiter, expected_names(config))) is None:
        return
    if titles := [line.strip() for line in top[: header.line - 1] if line.strip(' \n",;\t|')]:
        log.warning("%s: left out %d lines above the header, from %r.", text.path.name, len(titles), titles[0][:60])
    records = _records(text, chain(top[header.line - 1 :], lines), header)
    names = _names(next(records)[1])
    if doubled := [name for name in names if name and names.count(name) > 1]:
        raise text.error(header.line, f"names the column {doubled[0]!r} twice.")
    labels = [name for name in label_names(config) if name in names and header.delimiter == ";"]
    is_plain = all(names) and not labels
    for line, cells in records:
        if is_plain and len(cells) == len(names) and all(cells) and len(cells[0]) > 2 * len(names[0]):
            yield line, dict(zip(names, cells, strict=False))  # the usual row, in which there is nothing to mend
            continue
        if cells[0].strip().lower() == names[0] and _names(cells) == names:
            log.warning("%s: left out line %d, which repeats the header.", text.path.name, line)
            continue
        if any(names[len(cells) :]) or any(cell.strip() for cell in cells[len(names) :]):
            raise text.error(
                line,
                f"has {len(cells)} cells, and the header on line {header.line} has {len(names)}. Fill in or remove "
                f"the row, and put quotes around a cell that holds {header.delimiter!r} or a line break.",
            )
        row = {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
        if labels and _DECIMAL_COMMA.fullmatch(label := row[labels[0]] or ""):
            raise text.error(
                line,
                f"has the label {label!r}, which in a file with semicolons may have a decimal comma. Write it with a "
                "decimal point and no separator of thousands, or save the file with commas between the cells.",
            )
        yield line, row


def _find_header(top: Sequence[str], usual: str, known: Collection[str]) -> _Header | None:
    """The first line that names a known column, split by the delimiter that gives it the most cells."""
    found = []
    for delimiter in dict.fromkeys(usual + ",;\t|"):
        split = (_names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])) for line in top)
        lines = [
            _Header(
                any(name in known for name in names),
                sum(map(bool, names)),
                number,
                delimiter,
                f"{delimiter} " in top[number - 1],
            )
            for number, names in enumerate(split, 1)
            if any(names)
        ]
        found += [each for each in lines if each.is_known][:1] or lines[:1]
    return max(found, key=lambda each: (each.is_known, -each.line * each.is_known, each.width), default=None)


def _records(text: Text, lines: Iterable[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
    line, has_tabs = header.line, header.delimiter == "\t"
    try:
        for cells in reader:
            # Many writers of TSV never quote, so a cell's first quote may be its text, and have swallowed other rows.
            if has_tabs and header.width > 1 and any(_SWALLOWED.search(cell) for cell in cells):
                raise csv.Error("a quoted cell holds a line break and a tab, as if it ran on into other rows")
            if cells and (cells[0].strip() or any(map(str.strip, cells))):
                yield line, cells
            line = header.line + reader.line_num
    except csv.Error as error:
        raise text.error(
            line, f"begins a row that cannot be read ({error}). Close its quotes, and double any quote within them."
        ) from error


def _names(cells: Iterable[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]
