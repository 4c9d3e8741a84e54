"""Read one run folder for the viewer. Nothing outside it is read, and no file in it has to be there."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args

from rollwright.core.errors import InputError
from rollwright.runs import lock
from rollwright.runs.files import read_versioned
from rollwright.runs.folder import RunFolder
from rollwright.runs.jsonl import Row, parse_row
from rollwright.runs.logs import ROLLOUT_FILE, Kind
from rollwright.viewer.curves import Curves, add_to_curves
from rollwright.viewer.ledger import count_reason

T = TypeVar("T")
KINDS: tuple[str, ...] = get_args(Kind)


class _LogSummary(Generic[T]):
    """Keeps a summary up to date with a log, and reads each line only once."""

    def __init__(self, new: Callable[[], T], add: Callable[[T, Row], None]) -> None:
        self._new, self._add = new, add
        self._summary, self._offset, self._last_line = new(), 0, b""

    def catch_up(self, path: Path | None) -> T:
        if path is None:
            return self._new()
        with path.open("rb") as file:
            # After a resume the log may have grown past its old size again, so the size does not tell.
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:
                self._summary, self._offset, self._last_line = self._new(), 0, b""
                file.seek(0)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset, self._last_line = self._offset + len(line), line
                if (row := parse_row(line)) and isinstance(row.get("step"), int):
                    self._add(self._summary, row)
        return self._summary


class Run:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder.resolve(), name
        self._reading = threading.Lock()
        self._metrics = _LogSummary(Curves, Curves.add)
        self._held_out = _LogSummary(dict[str, Curves], add_to_curves)
        self._reasons = _LogSummary(Counter[tuple[str, str]], count_reason)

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

    def is_training(self) -> bool:
        return time.time() - self._stat(lock.HOLDER_FILE)[0] / 1e9 < 6 * lock.BEAT_SECONDS

    def stamp(self) -> str:
        """Give a text that changes whenever there is something new to show."""
        return str([self._stat(name) for name in ("run.json", "metrics.jsonl", "eval.jsonl", "trace.json")])

    def last_step(self) -> int:
        with self._reading:
            steps = self._metrics.catch_up(self.file("metrics.jsonl")).steps
            return steps[-1] if steps else 0

    def curves(self) -> dict[str, Any]:
        with self._reading:
            held_out = self._held_out.catch_up(self.file("eval.jsonl"))
            return {
                "train": self._metrics.catch_up(self.file("metrics.jsonl")).table(),
                "held_out": {dataset: curves.table() for dataset, curves in held_out.items()},
            }

    def reasons(self) -> list[dict[str, Any]]:
        with self._reading:
            counts = self._reasons.catch_up(self.file("ledger.jsonl")).most_common()
        return [{"fate": fate, "reason": reason, "groups": count} for (fate, reason), count in counts]

    def rollouts(self, kind: str, step: int) -> Path | None:
        return self.file(f"rollouts/{kind}_rollout_{step}.jsonl")

    def stored_steps(self) -> dict[str, list[int]]:
        """List, for each kind of rollout, the steps that have a file."""
        steps: dict[str, list[int]] = {kind: [] for kind in KINDS}
        folder = self.folder / "rollouts"
        if folder.is_dir() and folder.resolve().is_relative_to(self.folder):
            for path in folder.iterdir():
                if match := ROLLOUT_FILE.fullmatch(path.name):
                    steps[match[1]].append(int(match[2]))
        return {kind: sorted(each) for kind, each in steps.items()}

    def _stat(self, name: str) -> tuple[int, int]:
        with suppress(FileNotFoundError):
            if path := self.file(name):
                return path.stat().st_mtime_ns, path.stat().st_size
        return 0, 0


def open_runs(folders: Sequence[Path]) -> list[Run]:
    """Open the folders, and name each by as little of the end of its path as tells them all apart."""
    for folder in folders:
        run = Run(folder, "")
        if not (run.file("run.json") or run.file(lock.HOLDER_FILE)):
            inside = sorted(folder.glob("*/run.json")) if folder.is_dir() else []
            advice = f"Did you mean {inside[0].parent}?" if inside else "Name the folder that was a run's out."
            raise InputError(f"{folder} is not a run folder: it has no run.json. {advice}")
        run.record()  # to refuse a damaged one
        RunFolder(folder).require_known_format()
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [Run(path, str(Path(*path.parts[-depth:]))) for path in paths]
