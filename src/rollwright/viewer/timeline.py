"""One step's spans, as a row for each phase's track and for each rollout."""

import re
from collections import defaultdict
from typing import Any

from rollwright.runs import tracefile
from rollwright.runtime.trace import Span
from rollwright.viewer.run import Run

_ROLLOUT = re.compile(r"(rollout|evaluation) (\d+)\.(\d+)( of .*)?", re.DOTALL)


def timeline(run: Run, step: int, most_rollouts: int = 4096) -> dict[str, Any]:
    """Times are in seconds from the step's start. A rollout that was held over has spans from before that."""
    spans = tracefile.read_step(run.folder, step) if run.file(tracefile.FILE) else []
    start = min((each.start for each in [each for each in spans if each.track == "loop"] or spans), default=0.0)
    tracks: defaultdict[str, list[Span]] = defaultdict(list)
    for each in sorted(spans, key=lambda span: (span.start, -span.end)):  # so that a nested one is drawn on top
        tracks[each.track].append(each)

    def row(track: str) -> dict[str, Any]:
        own = [
            [each.name, round(each.start - start, 5), round(each.end - start, 5), each.args] for each in tracks[track]
        ]
        return {"track": track, "spans": own}

    rollouts = sorted(
        (match[1] == "evaluation", match[4] or "", int(match[2]), int(match[3]), track)
        for track in tracks
        if (match := _ROLLOUT.fullmatch(track))
    )
    phases = sorted(
        (track for track in tracks if not _ROLLOUT.fullmatch(track)), key=lambda name: (name != "loop", name)
    )
    return {
        "phases": list(map(row, phases)),
        "rollouts": [row(track) for *_, track in rollouts[:most_rollouts]],
        "rollouts_left_out": max(0, len(rollouts) - most_rollouts),
    }
