"""Read what became of the groups: why they were dropped over the whole run, and each one's fate in a few steps."""

from collections import Counter, defaultdict
from itertools import islice
from operator import itemgetter

from rollwright.runs.jsonl import Row, read_rows, rows_of_step
from rollwright.viewer.run import Run

_MAX_REASONS = 12
"""The limit is for each fate. A filter's reasons name the scores, and would crowd out the failures."""
_RECENT_STEPS = 12
_MAX_FATES_PER_STEP = 1000


def drop_reasons(run: Run) -> list[Row]:
    """Count the dropped groups by their fate and their reason, the most frequent first."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for row in read_rows(run.file("ledger.jsonl")):
        if row.get("fate") != "trained":
            reasons, reason = counts[str(row.get("fate"))], _short_reason(row)
            has_room = reason in reasons or len(reasons) < _MAX_REASONS
            reasons[reason if has_room else "other reasons"] += 1
    rows = [{"fate": fate, "reason": why, "groups": counts[fate][why]} for fate in counts for why in counts[fate]]
    return sorted(rows, key=itemgetter("groups"), reverse=True)


def recent_fates(run: Run, last: int) -> list[Row]:
    """List the fates in each of the steps that lead up to `last`, the latest first."""
    steps = []
    for step in range(last, max(0, last - _RECENT_STEPS), -1):
        rows = rows_of_step(run.file("ledger.jsonl"), step)
        groups = [row | {"reason": _short_reason(row)} for row in islice(rows, _MAX_FATES_PER_STEP)]
        steps.append({"step": step, "groups": groups, "more": sum(1 for _ in rows)})
    return steps


def rollout_file_of(fate: Row) -> tuple[str, int]:
    """Return the kind and the step of the file that has the group's rollouts."""
    return "train" if fate.get("fate") == "trained" else "dropped", fate["step"]


def find_rollout_file(run: Run, group: int, from_step: int) -> Row:
    """Find the file of a group, which may have ended in a later step than it was sampled in."""
    fates = read_rows(run.file("ledger.jsonl"), containing=f'"group_id": {group},', from_step=from_step)
    return next(({"kind": kind, "step": step} for kind, step in map(rollout_file_of, fates)), {})


def _short_reason(fate: Row) -> str:
    """Keep a traceback's last line, which says what went wrong."""
    return str(fate.get("reason") or "").rstrip().rpartition("\n")[2][:200]
