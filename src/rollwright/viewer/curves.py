"""Reduce every metric of a run to a curve with a bounded number of points."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import Any

from rollwright.runs.jsonl import Row, last_rows, numbers_in, read_rows
from rollwright.viewer.run import Run

POINTS = 1000
_LAST_LINES = 5
"""So many lines are read to find the last step, since the very last may be damaged."""
_KEEPS_LARGEST = re.compile(r"max|peak|^mismatch/k3_kl$|^groups/(drawn|trained|filtered|failed|expired)$")
"""A mean would hide the spike that one looks for in these, or blur a running total."""


def read_curves(run: Run) -> dict[str, Any]:
    held_out = defaultdict(list)
    for row in read_rows(run.file("eval.jsonl")):
        held_out[str(row.get("dataset"))].append(row)
    metrics = run.file("metrics.jsonl")
    steps = max((row["step"] for row in last_rows(metrics, _LAST_LINES)), default=0)
    return {
        "train": _downsample(read_rows(metrics), steps),
        "held_out": {name: _downsample(rows, len(rows)) | {"latest": rows[-1]} for name, rows in held_out.items()},
    }


def _downsample(rows: Iterable[Row], count: int) -> dict[str, Any]:
    """Merge each `width` of the `count` rows into a point, which stands at the last of their steps."""
    width = 2 ** (max(0, count - 1) // POINTS).bit_length()
    steps: list[int] = []
    points: dict[str, dict[int, float]] = defaultdict(dict)
    valid = (row for row in rows if isinstance(row.get("step"), int))
    while merged := list(islice(valid, width)):
        columns = defaultdict(list)
        for row in merged:
            for name, value in numbers_in(row).items():
                columns[name].append(value)
        for name, values in columns.items():
            points[name][len(steps)] = max(values) if _KEEPS_LARGEST.search(name) else sum(values) / len(values)
        steps.append(merged[-1]["step"])
    series = {name: [values.get(point) for point in range(len(steps))] for name, values in points.items()}
    series.pop("change_since", None)  # it names a step
    return {"steps": steps, "width": width, "series": series}
