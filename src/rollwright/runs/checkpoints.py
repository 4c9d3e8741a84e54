"""Find and write checkpoints. Each is a folder that appears whole or not at all, and that the parts fill."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollwright.core.errors import InputError
from rollwright.runs.files import read_versioned, remove_folder, whole_folder, write_versioned

_OWN_FILE = re.compile(r"state\.json|(buffer|state(-\d+-\d+)?)\.safetensors|\..*\.rollwright-draft")


@dataclass(frozen=True)
class Checkpoint:
    step: int
    folder: Path
    state: Mapping[str, Any]


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def latest(self) -> Checkpoint | None:
        if not (steps := self._steps()):
            return None
        folder = self.folder / f"step-{steps[-1]}"
        try:
            return Checkpoint(steps[-1], folder, read_versioned(folder / "state.json")["state"])
        except InputError as error:
            older = f" Without {folder.name}, the run would go on from step {steps[-2]}." if len(steps) > 1 else ""
            raise InputError(f"{error}{older}") from error

    @contextmanager
    def writing(self, step: int, state: Mapping[str, Any], keep: int) -> Iterator[Path]:
        """Give a folder for the bulky state. Older checkpoints go only after the new one is whole.

        One in which a user has put a file is theirs, and stays.
        """
        with whole_folder(self.folder / f"step-{step}") as draft:
            yield draft
            write_versioned(draft / "state.json", {"step": step, "state": state})
        for old in self._steps()[:-keep]:
            folder = self.folder / f"step-{old}"
            if not folder.is_symlink() and all(_OWN_FILE.fullmatch(path.name) for path in folder.iterdir()):
                remove_folder(folder)

    def restate(self, checkpoint: Checkpoint, state: Mapping[str, Any]) -> None:
        write_versioned(checkpoint.folder / "state.json", {"step": checkpoint.step, "state": state})

    def _steps(self) -> list[int]:
        matches = [re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*")]
        return sorted(int(match[1]) for match in matches if match)
