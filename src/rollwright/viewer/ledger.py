"""Read what became of the groups: why they were dropped over the whole run, and each one's fate in a few steps."""

from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

from rollwright.runs.jsonl import Row, read_rows, rows_of_step

_MOST_REASONS = 12
"""The limit is for each fate. A filter's reasons name the scores, and would crowd out the failures."""
_RECENT_STEPS = 12
_MOST_FATES_PER_STEP = 1000


def count_reason(counts: Counter[tuple[str, str]], row: Row) -> None:
    """Count a dropped group under its fate and its reason."""
    fate, reason = str(row.get("fate")), _gist(row.get("reason"))
    if fate != "trained":
        has_room = (fate, reason) in counts or sum(each == fate for each, _ in counts) < _MOST_REASONS
        counts[fate, reason if has_room else "other reasons"] += 1


def recent_fates(ledger: Path | None, last: int) -> list[dict[str, Any]]:
    """List the fates in each of the steps that lead up to `last`, the latest first."""
    return [_fates(ledger, step) for step in range(last, max(0, last - _RECENT_STEPS), -1)]


def place_of(fate: Row) -> tuple[str, int]:
    """Give the kind and the step of the file that has the group's rollouts."""
    return "train" if fate.get("fate") == "trained" else "dropped", fate["step"]


def find_place(ledger: Path | None, group: int, from_step: int) -> dict[str, Any]:
    """Find the file of a group, which may have met its end in a later step than it was sampled in."""
    fate = next(read_rows(ledger, containing=f'"group_id": {group},'.encode(), from_step=from_step), None)
    return dict(zip(("kind", "step"), place_of(fate), strict=True)) if fate else {}


def _fates(ledger: Path | None, step: int) -> dict[str, Any]:
    own = rows_of_step(ledger, step)
    groups = [row | {"reason": _gist(row.get("reason"))} for row in islice(own, _MOST_FATES_PER_STEP)]
    return {"step": step, "groups": groups, "more": sum(1 for _ in own)}


def _gist(reason: object) -> str:
    """Keep a traceback's last line, which says what went wrong."""
    return str(reason or "").rstrip().rpartition("\n")[2][:200]
