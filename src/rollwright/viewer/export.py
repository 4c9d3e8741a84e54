"""Write the page and a bounded sample of the runs into one file."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from rollwright.core.errors import InputError
from rollwright.runs.files import to_json
from rollwright.runs.jsonl import Row
from rollwright.viewer import groups, ledger
from rollwright.viewer.curves import read_curves
from rollwright.viewer.images import read_image
from rollwright.viewer.page import build_page
from rollwright.viewer.run import Run
from rollwright.viewer.timeline import read_timeline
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
    statuses, answers = zip(*(_sample(run, GROUP_BYTES // len(runs)) for run in runs), strict=True)
    html, _ = build_page({"statuses": statuses, "runs": without_files(answers)})
    try:
        if path.exists() and not _is_export_of(runs, path.read_bytes()):
            raise InputError(f"{path} exists, and is no earlier export of these runs. Remove it, or choose another.")
        content = html.encode()
        path.write_bytes(content + _checksum_line(runs, content))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --export.") from error
    return [f"{status['name']}: {status['left_out']}" for status in statuses]


def _checksum_line(runs: Sequence[Run], content: bytes) -> bytes:
    """Make the page's last line. By it a later export knows a page of the same runs that nobody has edited."""
    digest = hashlib.sha256(content + repr([(run.folder, run.record().get("began")) for run in runs]).encode())
    return f"<!-- {digest.hexdigest()} -->\n".encode()


def _is_export_of(runs: Sequence[Run], page: bytes) -> bool:
    content = page[: -len(_checksum_line(runs, b""))]
    return page == content + _checksum_line(runs, content)


def _sample(run: Run, room: int) -> tuple[Row, dict[str, Any]]:
    """Return the run's status, and the server's answers under their routes and arguments, as source.js finds them."""
    status, stored = run.status(), run.stored_steps()
    chosen = {kind: groups.evenly_spaced(steps, STEPS) for kind, steps in stored.items()}
    timed = groups.evenly_spaced(range(1, status["step"] + 1), STEPS)
    answers: dict[str, Any] = {"curves": read_curves(run), "reasons": ledger.drop_reasons(run)}
    answers["steps"] = chosen | {"timed": [0, *timed]}
    for step in [0, *timed]:
        answers[f"timeline {step}"] = read_timeline(run, step, TIMELINE_ROLLOUTS)
        answers[f"fates {step}"] = ledger.recent_fates(run, step)
    files = sorted((step, kind) for kind, steps in chosen.items() for step in steps)
    fitted = [fits for step, kind in files for fits in _add_groups(answers, run, kind, step, room // len(files))]
    left_out = (
        f"This export has all the curves and the ledger's totals. Of the rollouts it has {sum(fitted):,} groups: "
        f"up to the first {GROUPS} in {len(files):,} of the {sum(map(len, stored.values())):,} stored files"
        + ("" if all(fitted) else f", less {fitted.count(False):,} that were too large")
        + f". It has the timelines of {len(timed):,} of the {status['step']:,} steps, with up to {TIMELINE_ROLLOUTS} "
        "rollouts each, and the groups' fates in the steps that lead up to those."
    )
    return status | {"training": False, "left_out": left_out}, answers


def _add_groups(answers: dict[str, Any], run: Run, kind: str, step: int, room: int) -> list[bool]:
    """Add a file's first groups to the answers, within `room` bytes. Return for each group whether it fitted."""
    fitted = []
    summaries = answers[f"groups {kind} {step}"] = []
    for dataset, of_dataset in groupby(groups.read_groups(run, kind, step), lambda group: group[0].get("dataset", "")):
        for group in islice(of_dataset, GROUPS):
            added: dict[str, Any] = {key: url for key, url in _images(run, group) if key not in answers}
            added[f"group {kind} {step} {groups.group_key(group[0])}"] = [groups.with_tokens(run, row) for row in group]
            visit = groups.describe_visit(kind, step, group)
            size = len(to_json([added, visit]))
            fitted.append(size <= room)
            if size <= room:
                room -= size
                answers |= added
                summaries.append(groups.summarize(group))
                if kind != "eval":  # a timeline may show the group in an earlier step than it ended in
                    answers[f"place {groups.group_key(group[0])}"] = {"kind": kind, "step": step}
                followed = f"follow {group[0]['prompt_id']} {dataset}".rstrip()
                answers.setdefault(followed, {"visits": []})["visits"].append(visit)
    return fitted


def _images(run: Run, group: Sequence[Row]) -> Iterator[tuple[str, str]]:
    """Yield the key and the data URL of each of a group's images."""
    for name in sorted({name for row in group for name in row["images"]}):
        if image := read_image(run, name):
            content, media_type = image
            yield f"image {name}", f"data:{media_type};base64,{base64.b64encode(content).decode()}"
