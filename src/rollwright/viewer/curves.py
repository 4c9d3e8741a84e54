"""Reduce every metric of a log to a bounded number of points."""

import math
import re
from typing import Any

import numpy as np

from rollwright.runs.jsonl import Row

POINTS = 1000
_KEEPS_LARGEST = re.compile(r"max|peak|^mismatch/k3_kl$|^groups/(drawn|trained|filtered|failed|expired)$")
"""A mean would hide the spike that one looks for in these, or blur a running total."""


class Curves:
    """When the points run out, neighbours are merged, and each then stands for twice as many rows."""

    def __init__(self) -> None:
        self.steps: list[int] = []
        """The last step of each point."""
        self._rows, self._width = 0, 1
        self._series: dict[str, _Series] = {}

    def add(self, row: Row) -> None:
        if self._rows == POINTS * self._width:
            self._width, self.steps = 2 * self._width, self.steps[1::2]
            for series in self._series.values():
                series.halve()
        point = self._rows // self._width
        self._rows += 1
        self.steps[point:] = [row["step"]]
        for name, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value) and name != "step":
                if name not in self._series:
                    self._series[name] = _Series(largest=bool(_KEEPS_LARGEST.search(name)))
                self._series[name].add(point, value)

    def table(self) -> dict[str, Any]:
        series = {name: each.points(len(self.steps)) for name, each in self._series.items()}
        return {"steps": list(self.steps), "width": self._width, "series": series}


def add_to_curves(by_dataset: dict[str, Curves], row: Row) -> None:
    """Add a row of eval.jsonl to the curves of its held-out set."""
    by_dataset.setdefault(str(row.get("dataset")), Curves()).add(row)


class _Series:
    def __init__(self, *, largest: bool) -> None:
        self._largest = largest
        self._values, self._counts = np.full(POINTS, -np.inf if largest else 0.0), np.zeros(POINTS, np.int32)

    def add(self, point: int, value: float) -> None:
        self._values[point] = max(self._values[point], value) if self._largest else self._values[point] + value
        self._counts[point] += 1

    def halve(self) -> None:
        pairs, half = self._values.reshape(-1, 2), POINTS // 2
        self._values[:half] = pairs.max(1) if self._largest else pairs.sum(1)
        self._counts[:half] = self._counts.reshape(-1, 2).sum(1)
        self._values[half:], self._counts[half:] = -np.inf if self._largest else 0.0, 0

    def points(self, size: int) -> list[float | None]:
        values = self._values if self._largest else self._values / np.maximum(self._counts, 1)
        return [value if count else None for value, count in zip(values[:size].tolist(), self._counts, strict=False)]
