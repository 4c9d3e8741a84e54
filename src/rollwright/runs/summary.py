"""Say at the end of a run what has changed on the held-out data."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rollwright.runs.terminal import counted

_SAME_DATA = ("dataset", "prompts", "response/count")
_SCORES = {"accuracy": ("accuracy", ".1%"), "reward/mean": ("reward", ".3f"), "loss": ("loss", ".4f")}
"""The name and the format that each score is shown with. The first that is known is the headline."""

Row = Mapping[str, Any]


def summary_lines(evaluations: Sequence[Row]) -> Iterator[str]:
    """Compare each held-out set's last evaluation with its first."""
    last = [row for row in evaluations if row["step"] == evaluations[-1]["step"]]
    for after in last:
        before = next(row for row in evaluations if all(row.get(key) == after.get(key) for key in _SAME_DATA))
        line = f"Held-out {_before_and_after(before, after)} (step {before['step']} -> {after['step']})"
        if len(last) > 1:
            line += f" on {after['dataset']}"
        if any(failures := (before.get("reward/failures", 0), after.get("reward/failures", 0))):
            line += f"; {failures[0]:,} -> {failures[1]:,} of {counted(after['response/count'], 'rollout')} not scored"
        yield line
        if after.get("change_since") == before["step"]:
            yield _paired(after)
    if not last:
        yield "No held-out score: set eval.data or eval.holdout to get one."


def headline(rows: Sequence[Row]) -> str:
    """Put one evaluation into a few words."""
    key = next(key for key in _SCORES if all(row.get(key) is not None for row in rows))
    name, form = _SCORES[key]
    return f"{name} {sum(row[key] for row in rows) / len(rows):{form}}"


def _before_and_after(before: Row, after: Row) -> str:
    known = {key: each for key, each in _SCORES.items() if None not in (before.get(key), after.get(key))}
    return ", ".join(f"{name} {before[key]:{form}} -> {after[key]:{form}}" for key, (name, form) in known.items())


def _paired(row: Row) -> str:
    name = "accuracy" if "accuracy_change" in row else "reward"
    change, error = row[f"{name}_change"], row[f"{name}_change_stderr"]
    size = f"{100 * change:+.1f} ±{100 * error:.1f} points" if name == "accuracy" else f"{change:+.3f} ±{error:.3f}"
    verdict = "more than twice its standard error" if abs(change) > 2 * error else "which may be chance"
    return f"Prompt by prompt, {name} changed by {size}, {verdict}."
