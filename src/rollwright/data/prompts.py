"""Read a source into a set of prompts."""

import hashlib
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rollwright.core.errors import InputError
from rollwright.core.types import Prompt
from rollwright.data.config import Reading, is_function
from rollwright.data.equality import KEYS
from rollwright.data.hashing import hash_rows
from rollwright.data.readers import source_name
from rollwright.data.rows import PromptReader, PromptRow

_IMAGE_SIZE = 4000
"""What an image counts for in a prompt's size."""
_HASHED_TOGETHER = 64
"""Rows are hashed in batches of this size, so stored fingerprints depend on it."""


class PromptFile:
    """Prompts in a temporary file. Millions then take no memory, and an edit of their source does not reach a run."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])

    def append(self, prompt: Prompt) -> None:
        try:
            size = self._file.write(pickle.dumps(tuple(vars(prompt).values())))
        except OSError as error:
            raise InputError(
                f"Cannot keep a copy of the data in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from error
        self._ends.append(self._ends[-1] + size)

    def __getitem__(self, index: int) -> Prompt:
        self._file.flush()
        start, end = self._ends[index], self._ends[index + 1]
        return Prompt(*pickle.loads(os.pread(self._file.fileno(), end - start, start)))


@dataclass(frozen=True, eq=False)
class PromptSet(Sequence[Prompt]):
    """The prompts of one source, or a selection of them."""

    name: str
    reading: str
    """How the rows were read, in words."""
    fingerprint: str
    """It changes when the rows do, and not when their file is moved or saved in another way."""
    image_fingerprint: str
    """It changes when an image does. It is empty if there are none."""
    with_images: int
    """How many of the source's rows have images."""
    store: PromptFile | list[Prompt]
    stored_keys: NDArray[np.void]
    """The `KEYS` of each prompt in the store. There are none unless the prompts were loaded to be compared."""
    places: NDArray[np.int64]
    """The index in the store of each of this set's prompts."""
    sizes: NDArray[np.int64]
    """The size of each of this set's prompts, roughly in characters."""

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        return self.select(index) if isinstance(index, slice) else self.store[int(self.places[index])]

    @property
    def has_images(self) -> bool:
        return self.with_images > 0

    @property
    def keys(self) -> NDArray[np.void]:
        return self.stored_keys[self.places]

    def describe(self) -> str:
        images = f"; {self.with_images:,} of the source's have images" if self.has_images else ""
        return describe_rows(self.name, len(self), self.reading) + images

    def select(self, which: NDArray[Any] | slice) -> Self:
        return replace(self, places=self.places[which], sizes=self.sizes[which])


def describe_rows(name: str, rows: int, reading: str) -> str:
    return f"{rows:,} row{'s' * (rows != 1)} of {name} {reading}"


def load_prompts(
    config: Reading,
    fallback_name: str = "data",
    *,
    source: str | None = None,
    held_out: bool = False,
    check: Callable[[Prompt], None] = lambda prompt: None,
    keys_of: Callable[[PromptRow], bytes] | None = None,
) -> PromptSet:
    """`source` names the set, and is given to each prompt. `check` sees every prompt, and may refuse it.

    With `keys_of`, the set has the keys by which its prompts can be compared.
    """
    name = source or source_name(config.path, fallback_name)
    reader = PromptReader(config, name, source=source, held_out=held_out)
    # A caller's own rows are in memory already, and may hold objects that cannot be copied.
    store: PromptFile | list[Prompt] = [] if isinstance(config.path, list) or is_function(config.path) else PromptFile()
    sizes, keys, with_images = array("q"), bytearray(), 0
    digest, image_digest = hashlib.sha256(), hashlib.sha256()
    rows = iter(reader)
    while batch := list(islice(rows, _HASHED_TOGETHER)):
        for row in batch:
            check(row.prompt)
            store.append(row.prompt)
            sizes.append(row.size + _IMAGE_SIZE * len(row.image_hashes))
            if keys_of is not None:
                keys += keys_of(row)
            if row.image_hashes:
                with_images += 1
                image_digest.update(b"".join(row.image_hashes))
                digest.update(b"".join(each.source for each in row.prompt.images if isinstance(each.source, bytes)))
        hash_rows(digest, [row.original for row in batch])
    return PromptSet(
        name,
        reader.parser.describe(),
        f"{len(sizes)} rows with the hash {digest.hexdigest()[:12]}",
        f"images with the hash {image_digest.hexdigest()[:12]}" if with_images else "",
        with_images,
        store,
        np.frombuffer(keys, KEYS),
        np.arange(len(sizes)),
        np.array(sizes),
    )
