"""trace.json: a JSON array in the Chrome trace format, with an event on each line, in the order of their steps.

Each write replaces the closing bracket, so the file is whole between writes, and a step is found by bisection.
"""

import bisect
import heapq
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from json.encoder import encode_basestring_ascii as _quoted
from pathlib import Path
from typing import IO

from rollwright.runs.files import FORMAT_VERSION
from rollwright.runtime.trace import Span

FILE = "trace.json"
_FIRST = {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "rollouts"}, "format_version": FORMAT_VERSION}
_HEAD, _FOOT = f"[{json.dumps(_FIRST)}\n".encode(), b"]\n"
_ANY_HEAD = re.compile(rb'\[\{.*"format_version": \d+\}\n')
"""A run that is resumed may have been begun in an older format."""
_EVENT = re.compile(rb',\{"step":(\d+),.*\}\n')
_AFTER_ALL = float("inf")


class TraceWriter:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        self._ids: dict[str | tuple[str, str], int] = {}
        self._rows: list[tuple[float, int]] = []
        """A heap of when each row of rollouts is free again, and its number."""

    def exists(self) -> bool:
        return self._path.exists()

    def roll_back(self, step: int) -> None:
        """Drop what came after `step`, and whatever a kill left half written."""
        self._path.touch()
        with self._path.open("r+b") as file:
            if not _ANY_HEAD.fullmatch(file.readline()):
                file.truncate(file.seek(0))
                file.write(_HEAD)
            file.truncate(file.seek(_start_of(file, step + 1)))
            file.write(_FOOT)

    def write(self, step: int, spans: Sequence[Span]) -> None:
        text = "".join(f',{{"step":{step},{event}}}\n' for event in self._events(spans)).encode()
        if not self._path.exists():
            self.roll_back(step)
        with self._path.open("r+b") as file:
            file.seek(-len(_FOOT), 2)
            file.write(text + _FOOT)

    def _events(self, spans: Sequence[Span]) -> Iterator[str]:
        """The members of each, as JSON."""
        rollouts: dict[str, list[Span]] = defaultdict(list)
        in_microseconds = [Span(each.name, round(each.start * 1e6), round(each.end * 1e6), *each[3:]) for each in spans]
        for each in sorted(in_microseconds, key=lambda span: (span.start, -span.end)):
            if each.track.startswith(("rollout ", "evaluation ")):
                rollouts[each.track].append(each)
                continue
            is_new = (each.process, each.track) not in self._ids
            pid, tid = (
                self._ids.setdefault(key, len(self._ids) + 2) for key in (each.process, (each.process, each.track))
            )
            if is_new:
                yield f'"ph":"M","name":"process_name","pid":{pid},"args":{{"name":{_quoted(each.process)}}}'
                yield f'"ph":"M","name":"thread_name","pid":{pid},"tid":{tid},"args":{{"name":{_quoted(each.track)}}}'
            yield _event(each, pid, tid)
        for own in rollouts.values():
            for nested, end in _in_rows(own):
                row = 1000 + self._free_row(nested[0].start, end)
                for each in nested:
                    yield _event(each, 1, row)

    def _free_row(self, start: float, end: float) -> int:
        """Rows are used again, since a viewer cannot draw one for each rollout of a long run."""
        row = heapq.heappop(self._rows)[1] if self._rows and self._rows[0][0] <= start else len(self._rows)
        heapq.heappush(self._rows, (end, row))
        return row


def read_step(folder: Path, step: int) -> list[Span]:
    """The spans that ended in a step, or in the evaluation and the checkpoint after it. Step 0 is the start."""
    if not (folder / FILE).is_file():
        return []
    spans = []
    with (folder / FILE).open("rb") as file:
        file.seek(_start_of(file, step))
        for line in itertools.takewhile(lambda line: not step < _step_of(line) < _AFTER_ALL, file):
            try:
                if _step_of(line) == step and (event := json.loads(line[1:]))["ph"] == "X":
                    args, start = event["args"], event["ts"] / 1e6
                    spans.append(
                        Span(
                            event["name"],
                            start,
                            start + event["dur"] / 1e6,
                            args.pop("track"),
                            args.pop("process"),
                            args,
                        )
                    )
            except (ValueError, KeyError, TypeError):  # it is damaged, or a write is under way
                continue
    return spans


def _event(span: Span, pid: int, tid: int) -> str:
    """Written out, since json.dumps would be half of what tracing costs."""
    name, start, end, track, process, args = span
    own = "".join(
        [f"{_quoted(key)}:{value if type(value) is int else _spelled(value)}," for key, value in args.items()]
    )
    where = f'"track":{_quoted(track)},"process":{_quoted(process)}'
    place = f'"ts":{start},"dur":{end - start},"pid":{pid},"tid":{tid}'
    return f'"ph":"X","name":{_quoted(name)},{place},"args":{{{own}{where}}}'


def _spelled(value: object) -> str:
    return _quoted(value) if isinstance(value, str) else json.dumps(value)


def _in_rows(spans: Sequence[Span]) -> list[tuple[list[Span], float]]:
    """Each with its end. The format lets a row's spans nest and not overlap, and an agent may make calls at once."""
    rows: list[tuple[list[Span], list[float]]] = []
    for each in spans:
        for placed, ends in rows:
            while ends and ends[-1] <= each.start:
                ends.pop()
            if not ends or each.end <= ends[-1]:
                placed.append(each)
                ends.append(each.end)
                break
        else:
            rows.append(([each], [each.end]))
    return [(placed, ends[0]) for placed, ends in rows]


def _start_of(file: IO[bytes], step: int) -> int:
    """The offset of the first line that is of this step or a later one, or that is no whole event."""
    size = file.seek(0, 2)

    def line_from(offset: int) -> int:
        file.seek(offset - 1)
        return offset if file.readline()[-1:] != b"\n" else file.tell()

    def is_late(offset: int) -> bool:
        file.seek(line_from(offset))
        return _step_of(file.readline()) >= step

    file.seek(0)
    first = len(file.readline())
    return size and line_from(first + bisect.bisect_left(range(first, size), True, key=is_late))


def _step_of(line: bytes) -> float:
    return int(match[1]) if (match := _EVENT.fullmatch(line)) else _AFTER_ALL
