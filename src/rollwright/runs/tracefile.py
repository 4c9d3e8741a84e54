"""Write and read trace.json: an array in the Chrome trace format, with an event on each line, in the order of steps.

Each write replaces the closing bracket, so the file is whole between writes.
"""

import heapq
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from json.encoder import encode_basestring_ascii as _quoted
from pathlib import Path

from rollwright.runs.files import FORMAT_VERSION
from rollwright.runs.jsonl import offset_of_step, rows_of_step
from rollwright.runtime.trace import Span

FILE = "trace.json"
_FIRST = {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "rollouts"}, "format_version": FORMAT_VERSION}
_HEAD, _FOOT = f"[{json.dumps(_FIRST)}\n".encode(), b"]\n"
_ANY_HEAD = re.compile(rb'\[\{.*"format_version": \d+\}\n')
"""A run that is resumed may have been begun in an older format."""


class TraceWriter:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        self._ids: dict[str | tuple[str, str], int] = {}
        """The pid of each process, and the tid of each of its tracks."""
        self._rows: list[tuple[float, int]] = []
        """A heap of when each row of rollouts is free again, and its number."""

    def exists(self) -> bool:
        return self._path.exists()

    def roll_back(self, step: int) -> None:
        """Drop what came after `step`, and whatever a kill left half written."""
        self._path.touch()
        with self._path.open("r+b") as file:
            head = file.readline()
            if _ANY_HEAD.fullmatch(head):
                file.seek(max(len(head), offset_of_step(file, step + 1)))
            else:
                file.seek(0)
                file.write(_HEAD)
            file.truncate()
            file.write(_FOOT)

    def write(self, step: int, spans: Sequence[Span]) -> None:
        if not self.exists():
            self.roll_back(step)
        lines = "".join(f',{{"step":{step},{event}}}\n' for event in self._events(spans))
        with self._path.open("r+b") as file:
            file.seek(-len(_FOOT), os.SEEK_END)
            file.write(lines.encode() + _FOOT)

    def _events(self, spans: Sequence[Span]) -> Iterator[str]:
        """Yield the members of each event, as JSON."""
        rollouts: dict[str, list[Span]] = defaultdict(list)
        in_microseconds = [Span(each.name, round(each.start * 1e6), round(each.end * 1e6), *each[3:]) for each in spans]
        for each in sorted(in_microseconds, key=lambda span: (span.start, -span.end)):
            if each.track.startswith(("rollout ", "evaluation ")):
                rollouts[each.track].append(each)
                continue
            is_new = (each.process, each.track) not in self._ids
            pid = self._ids.setdefault(each.process, len(self._ids) + 2)
            tid = self._ids.setdefault((each.process, each.track), len(self._ids) + 2)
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
        """Take a row for this time. Rows are used again, since a viewer cannot draw one for each rollout of a run."""
        row = len(self._rows)
        if self._rows and self._rows[0][0] <= start:
            _, row = heapq.heappop(self._rows)
        heapq.heappush(self._rows, (end, row))
        return row


def read_step(folder: Path, step: int) -> list[Span]:
    """Read the spans that ended in a step, or in the evaluation and the checkpoint after it. Step 0 is the start."""
    spans = []
    for event in rows_of_step(folder / FILE, step):
        with suppress(KeyError, TypeError):  # it is damaged, or only names a row
            args, start = event["args"], event["ts"] / 1e6
            track, process = args.pop("track"), args.pop("process")
            spans.append(Span(event["name"], start, start + event["dur"] / 1e6, track, process, args))
    return spans


def _event(span: Span, pid: int, tid: int) -> str:
    """Write a span's members out by hand, since json.dumps would be half of what tracing costs."""
    name, start, end, track, process, args = span
    own = "".join([f"{_quoted(key)}:{_value(value)}," for key, value in args.items()])
    where = f'"track":{_quoted(track)},"process":{_quoted(process)}'
    place = f'"ts":{start},"dur":{end - start},"pid":{pid},"tid":{tid}'
    return f'"ph":"X","name":{_quoted(name)},{place},"args":{{{own}{where}}}'


def _value(value: object) -> str:
    return str(value) if type(value) is int else json.dumps(value)


def _in_rows(spans: Sequence[Span]) -> list[tuple[list[Span], float]]:
    """Deal a rollout's spans into rows, and return each row with its end.

    The format lets a row's spans nest and not overlap, and an agent may make calls at once.
    """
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
