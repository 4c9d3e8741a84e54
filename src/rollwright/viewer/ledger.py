"""What became of the groups: why they were dropped over the whole run, and each one's fate in a few steps."""

from collections import Counter
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from rollwright.viewer.lines import Row, rows

_MOST_REASONS = 12
"""Of one fate. A filter's reasons name the scores, and would crowd out the failures."""
_RECENT_STEPS = 12
_MOST_FATES = 1000
"""Of one step."""


class Reasons:
    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()

    def add(self, row: Row) -> None:
        if (fate := str(row.get("fate"))) != "trained":
            key = fate, _gist(row.get("reason"))
            has_room = key in self._counts or sum(each == fate for each, _ in self._counts) < _MOST_REASONS
            self._counts[key if has_room else (fate, "other reasons")] += 1

    def table(self) -> list[dict[str, Any]]:
        return [{"fate": fate, "reason": why, "groups": count} for (fate, why), count in self._counts.most_common()]


def recent_fates(ledger: Path | None, last: int) -> list[dict[str, Any]]:
    """For each of the steps that lead up to `last`, the latest first."""
    return [_fates(ledger, step) for step in range(last, max(0, last - _RECENT_STEPS), -1)]


def place_of(fate: Row) -> tuple[str, int]:
    """The kind and the step of the file that has the group's rollouts."""
    return "train" if fate.get("fate") == "trained" else "dropped", fate["step"]


def find_place(ledger: Path | None, group: int, from_step: int) -> dict[str, Any]:
    """A group that was sampled in one step may meet its end in a later one."""
    fate = next(rows(ledger, holding=f'"group_id": {group},'.encode(), from_step=from_step), None)
    return dict(zip(("kind", "step"), place_of(fate), strict=True)) if fate else {}


def _fates(ledger: Path | None, step: int) -> dict[str, Any]:
    own = takewhile(lambda row: row.get("step") == step, rows(ledger, from_step=step))
    groups = [row | {"reason": _gist(row.get("reason"))} for row in islice(own, _MOST_FATES)]
    return {"step": step, "groups": groups, "more": sum(1 for _ in own)}


def _gist(reason: object) -> str:
    """A traceback's last line says what went wrong."""
    return str(reason or "").rstrip().rpartition("\n")[2][:200]
