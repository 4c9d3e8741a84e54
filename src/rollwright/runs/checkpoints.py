"""Find and write checkpoints. Each is a folder that appears whole or not at all, and that learner and buffer fill."""

import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollwright.core.errors import InputError
from rollwright.core.protocols import Learner
from rollwright.runs.config import CheckpointConfig, is_due
from rollwright.runs.files import draft_folder, read_versioned, remove_folder, sync, sync_all, write_versioned
from rollwright.runs.logs import Logs
from rollwright.runtime.trace import span

_OWN_FILE = re.compile(r"state\.json|(buffer|state(-\d+-\d+)?)\.safetensors|\..*\.rollwright-draft")


@dataclass(frozen=True)
class Checkpoint:
    step: int
    folder: Path
    identity: Mapping[str, Any]
    """The settings, the data and the code under which it was saved."""


def latest_checkpoint(out: Path) -> Checkpoint | None:
    steps = _saved_steps(out)
    if not steps:
        return None
    folder = out / "checkpoints" / f"step-{steps[-1]}"
    try:
        return Checkpoint(steps[-1], folder, read_versioned(folder / "state.json")["state"]["identity"])
    except InputError as error:
        older = f" Without {folder.name}, the run would go on from step {steps[-2]}." if len(steps) > 1 else ""
        raise InputError(f"{error}{older}") from error


@dataclass
class Saver:
    config: CheckpointConfig
    out: Path
    identity: Mapping[str, Any]
    learner: Learner
    save_buffer: Callable[[Path], None]
    _last_saved: float = field(default_factory=time.monotonic)

    def is_due(self, step: int) -> bool:
        minutes = (time.monotonic() - self._last_saved) / 60
        return is_due(step, self.config.every) or 0 < self.config.every_minutes <= minutes

    @span("save")
    async def save(self, step: int, *, keep_one_more: bool = False) -> None:
        """Write a checkpoint. After a failure `keep_one_more` is set, so that the last one from before it stays."""
        Logs(self.out).flush()
        folder = self.out / "checkpoints" / f"step-{step}"
        if folder.exists():  # the weights are there already
            self._save_state(folder, step)
        else:
            with draft_folder(folder) as draft:
                self._save_state(draft, step)
                await self.learner.save(draft)
                sync_all(draft)
                draft.rename(folder)
            sync(folder.parent)
            self._remove_all_but(self.config.keep + keep_one_more)
        self._last_saved = time.monotonic()

    def _save_state(self, folder: Path, step: int) -> None:
        self.save_buffer(folder)
        write_versioned(folder / "state.json", {"step": step, "state": {"identity": self.identity}})

    def _remove_all_but(self, newest: int) -> None:
        """Remove the older checkpoints. One in which a user has put a file is theirs, and stays."""
        for step in _saved_steps(self.out)[:-newest]:
            folder = self.out / "checkpoints" / f"step-{step}"
            if not folder.is_symlink() and all(_OWN_FILE.fullmatch(path.name) for path in folder.iterdir()):
                remove_folder(folder)


def _saved_steps(out: Path) -> list[int]:
    matches = [re.fullmatch(r"step-(\d+)", path.name) for path in out.glob("checkpoints/step-*")]
    return sorted(int(match[1]) for match in matches if match)
