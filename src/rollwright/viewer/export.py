"""Write the page and a bounded sample of the runs into one file."""

import base64
import hashlib
from collections.abc import Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from rollwright.core.errors import InputError
from rollwright.runs.files import to_json
from rollwright.runs.jsonl import Row
from rollwright.viewer import groups
from rollwright.viewer.answers import status
from rollwright.viewer.images import read_image
from rollwright.viewer.ledger import recent_fates
from rollwright.viewer.page import build_page
from rollwright.viewer.run import Run
from rollwright.viewer.timeline import timeline
from rollwright.viewer.tracebacks import without_files

STEPS, GROUPS = 5, 8
"""Each kind of rollout, and the timeline, keeps STEPS steps. Each of those keeps GROUPS groups of each data set."""
TIMELINE_ROLLOUTS = 256
GROUP_BYTES = 24_000_000
"""The room for the groups of all runs together, with their tokens and images."""


def export(runs: Sequence[Run], path: Path) -> list[str]:
    """Write the page, and return for each run what was left out."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--export is {path}. Name a file that ends in .html.")
    samples = [_Sample(run, GROUP_BYTES // len(runs)) for run in runs]
    statuses = [each.status for each in samples]
    html, _ = build_page({"statuses": statuses, "runs": [without_files(each.answers) for each in samples]})
    try:
        if path.exists() and not _is_export_of(runs, path.read_bytes()):
            raise InputError(f"{path} exists, and is no earlier export of these runs. Remove it, or choose another.")
        content = html.encode()
        path.write_bytes(content + _seal(runs, content))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --export.") from error
    return [f"{each['name']}: {each['left_out']}" for each in statuses]


def _seal(runs: Sequence[Run], content: bytes) -> bytes:
    """Make the page's last line. By it a later export knows a page of the same runs that nobody has edited."""
    digest = hashlib.sha256(content + repr([(run.folder, run.record().get("began")) for run in runs]).encode())
    return f"<!-- {digest.hexdigest()} -->\n".encode()


def _is_export_of(runs: Sequence[Run], page: bytes) -> bool:
    content = page[: -len(_seal(runs, b""))]
    return page == content + _seal(runs, content)


class _Sample:
    """A run's exported answers stand under the question's name and its arguments, as source.js looks them up."""

    def __init__(self, run: Run, room: int) -> None:
        self._run, self._kept, self._too_large = run, 0, 0
        self.status = status(run) | {"training": False}
        stored, last = run.stored_steps(), self.status["step"]
        chosen = {kind: groups.spread(steps, STEPS) for kind, steps in stored.items()}
        files = [(kind, step) for kind, steps in chosen.items() for step in steps]
        timed = groups.spread(range(1, last + 1), STEPS)
        self.answers: dict[str, Any] = {"curves": run.curves(), "reasons": run.reasons()}
        self.answers["steps"] = chosen | {"timed": [0, *timed]}
        for step in [0, *timed]:
            self.answers[f"timeline {step}"] = timeline(run, step, TIMELINE_ROLLOUTS)
            self.answers[f"fates {step}"] = recent_fates(run.file("ledger.jsonl"), step)
        for kind, step in sorted(files, key=lambda file: file[1]):
            self._add_file(kind, step, room // len(files))
        self.status["left_out"] = (
            f"This export has all the curves and the ledger's totals. Of the rollouts it has {self._kept:,} groups: "
            f"up to the first {GROUPS} in {len(files):,} of the {sum(map(len, stored.values())):,} stored files"
            + (f", less {self._too_large:,} that were too large" if self._too_large else "")
            + f". It has the timelines of {len(timed):,} of the {last:,} steps, with up to {TIMELINE_ROLLOUTS} "
            "rollouts each, and the groups' fates in the steps that lead up to those."
        )

    def _add_file(self, kind: str, step: int, room: int) -> None:
        briefs = self.answers[f"groups {kind} {step}"] = []
        sets = groupby(groups.groups(self._run, kind, step), lambda group: group[0].get("dataset"))
        for group in (group for _, own in sets for group in islice(own, GROUPS)):
            first, visit = group[0], groups.visit(kind, step, group)
            full = groups.in_full(self._run, group, tokens=True)
            added = {f"group {kind} {step} {groups.key_of(first)}": full, **self._new_images(group)}
            size = len(to_json([added, visit]))
            if size > room:
                self._too_large += 1
                continue
            room, self._kept = room - size, self._kept + 1
            self.answers |= added
            briefs.append(groups.brief(group))
            followed = f"follow {first.get('prompt_id')} {first.get('dataset') or ''}".rstrip()
            self.answers.setdefault(followed, {"visits": []})["visits"].append(visit)

    def _new_images(self, group: Sequence[Row]) -> dict[str, str]:
        names = {name for row in group for name in row.get("images") or () if f"image {name}" not in self.answers}
        found = {name: image for name in sorted(names) if (image := read_image(self._run, name))}
        return {
            f"image {name}": f"data:{media};base64,{base64.b64encode(content).decode()}"
            for name, (content, media) in found.items()
        }
