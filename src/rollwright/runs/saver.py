"""Decide when a checkpoint is due, and have the learner and the buffer write it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollwright.core.protocols import Learner
from rollwright.runs.config import CheckpointConfig
from rollwright.runs.folder import RunFolder
from rollwright.runs.recorder import is_due
from rollwright.runtime.trace import span


@dataclass
class Saver:
    config: CheckpointConfig
    folder: RunFolder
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
        self.folder.logs.flush()
        latest = self.folder.checkpoints.latest()
        if latest is not None and latest.step == step:
            self.save_buffer(latest.folder)  # the weights are there already
            self.folder.checkpoints.restate(latest, {"identity": self.identity})
        else:
            keep = self.config.keep + keep_one_more
            with self.folder.checkpoints.writing(step, {"identity": self.identity}, keep) as folder:
                self.save_buffer(folder)
                await self.learner.save(folder)
        self._last_saved = time.monotonic()
