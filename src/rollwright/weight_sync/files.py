"""Weights as files: the sink that writes them, and the folder from which other processes load them."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rollwright.models.weights import Bucket, write_files


@dataclass(frozen=True)
class FolderSink:
    """Rank 0 writes safetensors files and their index, as `from_pretrained` and the servers read them."""

    folder: Path
    checkpoint_layout: bool = True

    @property
    def key(self) -> str:
        return str(self.folder)

    def write(self, rank: int, buckets: Iterator[Bucket]) -> None:
        if rank == 0:
            write_files(self.folder, buckets)


@dataclass(frozen=True)
class PublishedFolder:
    """It removes only the folders that a run makes, and whatever else lies in it stays."""

    path: Path

    def new(self, kind: str) -> Path:
        """Make a folder that no server can have seen before: for a `version`, or for a `rounded` copy of a model."""
        folder = self.path / f"{kind}-{os.getpid()}-{time.time_ns()}"
        folder.mkdir(parents=True)
        return folder

    def remove(self, kind: str) -> None:
        for folder in self.path.glob(f"{kind}-*"):
            if re.fullmatch(rf"{kind}-\d+-\d+", folder.name):
                shutil.rmtree(folder, ignore_errors=True)

    def clear(self) -> None:
        self.remove("version")
        self.remove("rounded")
        with suppress(OSError):  # it is missing, or holds something else
            self.path.rmdir()
