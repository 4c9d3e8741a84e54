"""The folder in which a run keeps the weights that other processes load."""

import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

Kind = Literal["version", "rounded"]
"""A publication of the learner's weights, or a bfloat16 copy of a model that the run starts from."""


@dataclass(frozen=True)
class PublishedFolder:
    """It removes only the folders that a run makes, and whatever else lies in it stays."""

    path: Path

    def new(self, kind: Kind) -> Path:
        """Make an empty folder under a name that no server can have seen before."""
        folder = self.path / f"{kind}-{os.getpid()}-{time.time_ns()}"
        folder.mkdir(parents=True)
        return folder

    def remove(self, kind: Kind) -> None:
        for folder in self.path.glob(f"{kind}-*"):
            if re.fullmatch(rf"{kind}-\d+-\d+", folder.name):
                shutil.rmtree(folder, ignore_errors=True)

    def clear(self) -> None:
        for kind in get_args(Kind):
            self.remove(kind)
        with suppress(OSError):  # it is missing, or holds something else
            self.path.rmdir()
