"""Prompts in a temporary file, so that millions take no memory and an edit of their source does not reach a run."""

import os
import pickle
import tempfile
import weakref
from array import array

from rollwright.core.errors import InputError
from rollwright.core.types import Prompt


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])

    def append(self, prompt: Prompt) -> None:
        try:
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(tuple(vars(prompt).values()))))
        except OSError as error:
            raise InputError(
                f"Cannot keep a copy of the data in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from error

    def __getitem__(self, index: int) -> Prompt:
        self._file.flush()
        start, end = self._ends[index], self._ends[index + 1]
        return Prompt(*pickle.loads(os.pread(self._file.fileno(), end - start, start)))
