"""One run folder as the viewer may read it: nothing outside it, and nothing that has to be there."""

import os
import re
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from rollwright.core.errors import InputError
from rollwright.runs import lock
from rollwright.runs.files import read_versioned
from rollwright.runs.folder import RunFolder
from rollwright.runs.logs import Kind
from rollwright.viewer.curves import Curves, HeldOutCurves
from rollwright.viewer.ledger import Reasons
from rollwright.viewer.lines import Follower

KINDS: tuple[str, ...] = get_args(Kind)
_ROLLOUTS = re.compile(rf"({'|'.join(KINDS)})_rollout_(\d+)\.jsonl")


class Run:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder.resolve(), name
        self._reading = threading.Lock()
        self._metrics, self._held_out, self._reasons = Follower(Curves), Follower(HeldOutCurves), Follower(Reasons)

    def file(self, name: str) -> Path | None:
        """Every read goes through here. A file that a link or `..` puts outside the folder counts as missing."""
        try:
            path = (self.folder / name).resolve(strict=True)
        except (OSError, RuntimeError, ValueError):  # also a loop of links, and a null byte
            return None
        return path if path.is_relative_to(self.folder) and path.is_file() else None

    def config(self) -> dict[str, Any]:
        """Empty while the run is still loading its model."""
        return (read_versioned(path).get("config") or {}) if (path := self.file("run.json")) else {}

    def began(self) -> str | None:
        return read_versioned(path).get("began") if (path := self.file("run.json")) else None

    def is_training(self) -> bool:
        return time.time() - self._stat(lock.FILES[1])[0] / 1e9 < 6 * lock.BEAT_SECONDS

    def stamp(self) -> str:
        """Changes whenever there is something new to show."""
        return str([self._stat(name) for name in ("run.json", "metrics.jsonl", "eval.jsonl", "trace.json")])

    def last_step(self) -> int:
        with self._reading:
            steps = self._metrics.catch_up(self.file("metrics.jsonl")).steps
            return steps[-1] if steps else 0

    def curves(self) -> dict[str, Any]:
        with self._reading:
            held_out = self._held_out.catch_up(self.file("eval.jsonl")).by_dataset
            return {
                "train": self._metrics.catch_up(self.file("metrics.jsonl")).table(),
                "held_out": {dataset: curves.table() for dataset, curves in held_out.items()},
            }

    def reasons(self) -> list[dict[str, Any]]:
        with self._reading:
            return self._reasons.catch_up(self.file("ledger.jsonl")).table()

    def rollouts(self, kind: str, step: int) -> Path | None:
        return self.file(f"rollouts/{kind}_rollout_{step}.jsonl")

    def stored_steps(self) -> dict[str, list[int]]:
        """For each kind of rollout, the steps that have a file."""
        steps: dict[str, list[int]] = {kind: [] for kind in KINDS}
        if (folder := self.folder / "rollouts").is_dir() and folder.resolve().is_relative_to(self.folder):
            with os.scandir(folder) as entries:
                for match in filter(None, (_ROLLOUTS.fullmatch(entry.name) for entry in entries)):
                    steps[match[1]].append(int(match[2]))
        return {kind: sorted(each) for kind, each in steps.items()}

    def _stat(self, name: str) -> tuple[int, int]:
        try:
            stat = path.stat() if (path := self.file(name)) else None
        except FileNotFoundError:
            stat = None
        return (stat.st_mtime_ns, stat.st_size) if stat else (0, 0)


def open_runs(folders: Sequence[Path]) -> list[Run]:
    """Each is named by as little of the end of its path as tells them all apart."""
    for folder in folders:
        run = Run(folder, "")
        if not (run.file("run.json") or run.file(lock.FILES[1])):
            inside = sorted(folder.glob("*/run.json")) if folder.is_dir() else []
            advice = f"Did you mean {inside[0].parent}?" if inside else "Name the folder that was a run's out."
            raise InputError(f"{folder} is not a run folder: it has no run.json. {advice}")
        run.config()
        RunFolder(folder).require_known_format()
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [Run(path, str(Path(*path.parts[-depth:]))) for path in paths]
