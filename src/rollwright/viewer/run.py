"""Read one run folder for the viewer. Nothing outside it is read, and no file in it has to be there."""

import functools
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollwright.core.errors import InputError
from rollwright.runs import advice, collapse, lock
from rollwright.runs.files import read_versioned
from rollwright.runs.folder import RunFolder
from rollwright.runs.jsonl import last_rows, read_rows
from rollwright.runs.logs import KINDS, ROLLOUT_FILE


@dataclass(frozen=True)
class Run:
    folder: Path
    """An absolute path with no link in it."""
    name: str

    def file(self, name: str) -> Path | None:
        """Find a file; every read goes through here. One that a link or `..` puts outside the folder is missing."""
        try:
            path = (self.folder / name).resolve(strict=True)
        except (OSError, RuntimeError, ValueError):  # also a loop of links, and a null byte
            return None
        return path if path.is_relative_to(self.folder) and path.is_file() else None

    def record(self) -> dict[str, Any]:
        """Read run.json, which is not there while the run is still loading its model."""
        path = self.file("run.json")
        return read_versioned(path) if path else {}

    def status(self) -> dict[str, Any]:
        """Describe the run for the head of the page, which polls this and reads the rest when `stamp` changes."""
        # The stamp comes first, so that what is written meanwhile is not taken as seen.
        results = tuple(self._stat(name) for name in ("run.json", "metrics.jsonl", "eval.jsonl"))
        stamp = str([*results, self._stat("trace.json")])
        config = self.record().get("config", {})
        recent = last_rows(self.file("metrics.jsonl"), collapse.WINDOW)
        latest = recent[-1] if recent else {}
        warnings = advice.advise(recent, config)
        if notice := _find_collapse(self, results):
            warnings = {"collapse": notice, **warnings}
        last_heartbeat, _ = self._stat(lock.HOLDER_FILE)
        return {
            "name": self.name,
            "model": config.get("model", {}).get("name", "").rpartition("/")[2],
            "mode": _mode(config),
            "step": latest.get("step", 0),
            "steps": config.get("steps"),
            "training": time.time() - last_heartbeat < 6 * lock.HEARTBEAT_SECONDS,
            "rollouts_every": config.get("log", {}).get("rollouts_every"),
            "warnings": [{"topic": topic, "text": text} for topic, text in warnings.items()],
            "latest": latest,
            "stamp": stamp,
        }

    def stored_steps(self) -> dict[str, list[int]]:
        """List, for each kind of rollout, the steps that have a file."""
        steps: dict[str, list[int]] = {kind: [] for kind in KINDS}
        folder = self.folder / "rollouts"
        if folder.is_dir() and folder.resolve().is_relative_to(self.folder):
            for path in folder.iterdir():
                if match := ROLLOUT_FILE.fullmatch(path.name):
                    steps[match[1]].append(int(match[2]))
        return {kind: sorted(each) for kind, each in steps.items()}

    def _stat(self, name: str) -> tuple[float, int]:
        """Return when a file was last written, and its size."""
        with suppress(FileNotFoundError):
            if path := self.file(name):
                return path.stat().st_mtime, path.stat().st_size
        return 0, 0


@functools.lru_cache(maxsize=256)
def _find_collapse(run: Run, stamp: object) -> str | None:
    """Look for a collapse as the run itself does. That reads every step, so it is done once for each `stamp`."""
    record = run.record()
    first_step = 0 if record.get("last_change") is None else record["last_change"] + 1
    metrics = list(map(collapse.collapse_columns, read_rows(run.file("metrics.jsonl"), from_step=first_step)))
    evaluations = list(read_rows(run.file("eval.jsonl"), from_step=first_step))
    try:
        return collapse.find_collapse(metrics, evaluations, record["config"])
    except (KeyError, TypeError):  # run.json is not there yet, or a row is damaged
        return None


def _mode(config: dict[str, Any]) -> str | None:
    """Name the kind of run, unless it is a whole RL run."""
    batches = config.get("batches", {})
    if config.get("algorithm", {}).get("preset") == "sft":
        return "supervised"
    if batches.get("replay"):
        return "replay"
    return "sample-only" if batches.get("sample_only") else None


def open_runs(folders: Sequence[Path]) -> list[Run]:
    """Open the folders, and name each by as little of the end of its path as tells them all apart."""
    for folder in folders:
        run = Run(folder.resolve(), "")
        if not (run.record() or run.file(lock.HOLDER_FILE)):
            inside = sorted(folder.glob("*/run.json")) if folder.is_dir() else []
            hint = f"Did you mean {inside[0].parent}?" if inside else "Name the folder that was a run's out."
            raise InputError(f"{folder} is not a run folder: it has no run.json. {hint}")
        RunFolder(folder).require_known_format()
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [Run(path, str(Path(*path.parts[-depth:]))) for path in paths]
