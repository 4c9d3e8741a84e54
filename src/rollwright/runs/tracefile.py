"""trace.json: a JSON array in the Chrome trace format, with an event on each line, in the order of their steps.

Each write replaces the closing bracket, so the file is whole between writes, and a step is found by bisection.
"""

import bisect
import heapq
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from rollwright.runs.files import FORMAT_VERSION
from rollwright.trace import Span

FILE = "trace.json"
_FIRST = {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "rollouts"}, "format_version": FORMAT_VERSION}
_HEAD, _FOOT = f"[{json.dumps(_FIRST)}\n".encode(), b"]\n"
_EVENT = re.compile(rb',\{"step":(\d+),.*\}\n')
_AFTER_ALL = float("inf")


class TraceWriter:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        self._ids: dict[str | tuple[str, str], int] = {}
        self._rows: list[tuple[int, int]] = []
        """A heap of when each row of rollouts is free again, and its number."""

    def exists(self) -> bool:
        return self._path.exists()

    def roll_back(self, step: int) -> None:
        """Drop what came after `step`, and whatever a kill left half written."""
        self._path.touch()
        with self._path.open("r+b") as file:
            if file.read(len(_HEAD)) != _HEAD:
                file.truncate(file.seek(0))
                file.write(_HEAD)
            file.truncate(file.seek(_start_of(file, step + 1)))
            file.write(_FOOT)

    def write(self, step: int, spans: Sequence[Span]) -> None:
        lines = (f",{json.dumps({'step': step, **event}, separators=(',', ':'))}\n" for event in self._events(spans))
        text = "".join(lines).encode()
        if not self._path.exists():
            self.roll_back(step)
        with self._path.open("r+b") as file:
            file.seek(-len(_FOOT), 2)
            file.write(text + _FOOT)

    def _events(self, spans: Sequence[Span]) -> Iterator[dict[str, Any]]:
        rollouts: dict[str, list[Span]] = defaultdict(list)
        for each in sorted(spans, key=lambda span: (_micro(span.start), -span.end)):
            if each.track.startswith(("rollout ", "evaluation ")):
                rollouts[each.track].append(each)
                continue
            is_new = (each.process, each.track) not in self._ids
            pid, tid = (
                self._ids.setdefault(key, len(self._ids) + 2) for key in (each.process, (each.process, each.track))
            )
            if is_new:
                yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": each.process}}
                yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": each.track}}
            yield _event(each, pid, tid)
        for own in rollouts.values():
            for nested in _in_rows(own):
                row = self._free_row(_micro(nested[0].start), max(_micro(each.end) for each in nested))
                yield from (_event(each, 1, 1000 + row) for each in nested)

    def _free_row(self, start: int, end: int) -> int:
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
        while _step_of(line := file.readline()) == step:
            try:
                if (event := json.loads(line[1:]))["ph"] == "X":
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
            except (ValueError, KeyError, TypeError):  # a write is under way
                break
    return spans


def _event(span: Span, pid: int, tid: int) -> dict[str, Any]:
    start, args = _micro(span.start), {**span.args, "track": span.track, "process": span.process}
    return {
        "ph": "X",
        "name": span.name,
        "ts": start,
        "dur": _micro(span.end) - start,
        "pid": pid,
        "tid": tid,
        "args": args,
    }


def _in_rows(spans: Sequence[Span]) -> list[list[Span]]:
    """The format lets a row's spans nest and not overlap, and an agent may make several calls at once."""
    rows: list[tuple[list[Span], list[int]]] = []
    for each in spans:
        start, end = _micro(each.start), _micro(each.end)
        for _, ends in rows:
            while ends and ends[-1] <= start:
                ends.pop()
        if (row := next((row for row in rows if not row[1] or end <= row[1][-1]), None)) is None:
            rows.append(row := ([], []))
        row[0].append(each)
        row[1].append(end)
    return [placed for placed, _ in rows]


def _start_of(file: IO[bytes], step: int) -> int:
    """The offset of the first line that is of this step or a later one, or that is no whole event."""
    size = file.seek(0, 2)

    def line_from(offset: int) -> int:
        file.seek(offset - 1)
        return offset if file.readline()[-1:] != b"\n" else file.tell()

    def is_late(offset: int) -> bool:
        file.seek(line_from(offset))
        return _step_of(file.readline()) >= step

    first = min(size, len(_HEAD))
    return size and line_from(first + bisect.bisect_left(range(first, size), True, key=is_late))


def _step_of(line: bytes) -> float:
    return int(match[1]) if (match := _EVENT.fullmatch(line)) else _AFTER_ALL


def _micro(seconds: float) -> int:
    return round(seconds * 1e6)
