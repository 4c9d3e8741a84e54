"""Write and read trace.json: an array in the Chrome trace format, with an event on each line, in the order of steps.

Each write replaces the closing bracket, so the file is whole between writes.
"""

import heapq
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rollwright.runs.files import FORMAT_VERSION, to_compact_json
from rollwright.runs.jsonl import Row, offset_of_step, rows_of_step
from rollwright.runtime.trace import Span

FILE = "trace.json"
_FIRST = {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "rollouts"}, "format_version": FORMAT_VERSION}
_HEAD, _FOOT = f"[{json.dumps(_FIRST)}\n".encode(), b"]\n"


class TraceWriter:
    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE
        self._ids: dict[str | tuple[str, str], int] = {}
        """The pid of each process, and the tid of each of its tracks."""
        self._rows: list[tuple[float, int]] = []
        """A heap of when each row of rollouts is free again, and its number."""
        self._resumed_step: int | None = None

    def roll_back(self, step: int) -> None:
        """Drop what came after `step`, and whatever a kill left half written."""
        self._resumed_step = step
        self.path.touch()
        with self.path.open("r+b") as file:
            head = file.readline()
            if head.endswith(b"}\n"):
                file.seek(max(len(head), offset_of_step(file, step + 1)))
            else:
                file.seek(0)
                file.write(_HEAD)
            file.truncate()
            file.write(_FOOT)

    def write(self, step: int, spans: Sequence[Span]) -> None:
        if not self.path.exists():
            self.roll_back(-1)
        # The start of a resume is filed under its checkpoint's step, which may have ended days before.
        head = {"step": step, "resumed": True} if step == self._resumed_step else {"step": step}
        lines = b"".join(b",%b\n" % to_compact_json({**head, **event}) for event in self._events(spans))
        with self.path.open("r+b") as file:
            file.seek(-len(_FOOT), os.SEEK_END)
            file.write(lines + _FOOT)

    def _events(self, spans: Sequence[Span]) -> Iterator[Row]:
        rollouts: dict[str, list[Span]] = defaultdict(list)
        in_microseconds = [Span(each.name, round(each.start * 1e6), round(each.end * 1e6), *each[3:]) for each in spans]
        for span in sorted(in_microseconds, key=lambda span: (span.start, -span.end)):
            if span.track.startswith(("rollout ", "evaluation ")):
                rollouts[span.track].append(span)
                continue
            is_new = (span.process, span.track) not in self._ids
            pid = self._ids.setdefault(span.process, len(self._ids) + 2)
            tid = self._ids.setdefault((span.process, span.track), len(self._ids) + 2)
            if is_new:
                yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": span.process}}
                yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": span.track}}
            yield _event(span, pid, tid)
        for remaining in rollouts.values():
            while remaining:  # a row's spans may nest and not overlap, and an agent may make calls at once
                nested, remaining = _split_nested(remaining)
                row = self._take_row(nested[0].start, max(span.end for span in nested))
                yield from (_event(span, 1, 1000 + row) for span in nested)

    def _take_row(self, start: float, end: float) -> int:
        """Take a row for this time. Rows are used again, since a viewer cannot draw one for each rollout of a run."""
        row = len(self._rows)
        if self._rows and self._rows[0][0] <= start:
            _, row = heapq.heappop(self._rows)
        heapq.heappush(self._rows, (end, row))
        return row


def read_step(folder: Path, step: int, *, with_resumes: bool = True) -> list[Span]:
    """Read the spans that ended in a step, or in the evaluation and the checkpoint after it. Step 0 is the start.

    `with_resumes` includes those of a resume from this step's checkpoint, up to its first step.
    """
    spans = []
    for event in rows_of_step(folder / FILE, step):
        if event.get("resumed") and not with_resumes:
            continue
        with suppress(KeyError, TypeError):  # it is damaged, or only names a row
            args, start = event["args"], event["ts"] / 1e6
            track, process = args.pop("track"), args.pop("process")
            spans.append(Span(event["name"], start, start + event["dur"] / 1e6, track, process, args))
    return spans


def _event(span: Span, pid: int, tid: int) -> Row:
    duration, args = span.end - span.start, {**span.args, "track": span.track, "process": span.process}
    return {"ph": "X", "name": span.name, "ts": span.start, "dur": duration, "pid": pid, "tid": tid, "args": args}


def _split_nested(spans: Sequence[Span]) -> tuple[list[Span], list[Span]]:
    """Split spans, which are sorted by their start, into those that nest on one row and those that overlap them."""
    nested, overlapping = [], []
    open_ends: list[float] = []
    for span in spans:
        while open_ends and open_ends[-1] <= span.start:
            open_ends.pop()
        if open_ends and span.end > open_ends[-1]:
            overlapping.append(span)
        else:
            nested.append(span)
            open_ends.append(span.end)
    return nested, overlapping
