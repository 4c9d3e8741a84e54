"""Lay out one step's spans, with a row for each phase's track and for each rollout."""

import re
from collections import defaultdict
from typing import Any

from rollwright.runs import tracefile
from rollwright.runs.jsonl import rows_of_step
from rollwright.runtime.trace import Span
from rollwright.viewer.run import Run

_ROLLOUT = re.compile(r"(rollout|evaluation) (\d+)\.(\d+)( of .*)?", re.DOTALL)


def read_timeline(run: Run, step: int, max_rollouts: int = 4096) -> dict[str, Any]:
    """Times are in seconds from the step's start. A rollout that was held over has spans from before that."""
    spans = tracefile.read_step(run.folder, step, with_resumes=False) if run.file(tracefile.FILE) else []
    tracks: defaultdict[str, list[Span]] = defaultdict(list)
    for each in sorted(spans, key=lambda span: (span.start, -span.end)):  # so that a nested one is drawn on top
        tracks[each.track].append(each)
    start = min((each.start for each in tracks.get("loop", spans)), default=0.0)

    def row(track: str) -> dict[str, Any]:
        bars = [[bar.name, round(bar.start - start, 5), round(bar.end - start, 5), bar.args] for bar in tracks[track]]
        return {"track": track, "spans": bars}

    rollouts = sorted(filter(None, map(_ROLLOUT.fullmatch, tracks)), key=_order)
    phases = [track for track in tracks if not _ROLLOUT.fullmatch(track)]
    return {
        "step_seconds": next(rows_of_step(run.file("metrics.jsonl"), step), {}).get("time/step"),
        "phases": [row(track) for track in sorted(phases, key=lambda track: (track != "loop", track))],
        "rollouts": [row(match[0]) for match in rollouts[:max_rollouts]],
        "rollouts_left_out": max(0, len(rollouts) - max_rollouts),
    }


def _order(track: re.Match[str]) -> tuple[bool, str, int, int]:
    kind, group, sample, dataset = track.groups("")
    return kind == "evaluation", dataset, int(group), int(sample)
