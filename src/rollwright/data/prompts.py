"""Load a source as a set of prompts. Each row goes through a reader, the `RowParser` and the `ImageFinder`."""

import hashlib
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rollwright.core.errors import InputError
from rollwright.core.prompts import Content, Picture, Prompt
from rollwright.data.config import Reading, is_function
from rollwright.data.conversations import text_of, with_system_message
from rollwright.data.equality import KEYS, TaskColumns, question_in_template, row_keys, rows_as_bytes
from rollwright.data.images import ImageFinder
from rollwright.data.readers import read_rows, source_name
from rollwright.data.responses import IS_TEMPLATED, is_trajectory, task_of
from rollwright.data.row_parser import RowParser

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
    config: Reading
    reading: str
    """How the rows were read, in words."""
    fingerprint: str
    """It changes when the rows do, and not when their file is moved or saved in another way."""
    image_fingerprint: str
    """It changes when an image does. It is empty if there are none."""
    store: PromptFile | list[Prompt]
    stored_keys: NDArray[np.void]
    """The `KEYS` of each prompt in the store. There are none unless the prompts were loaded `with_keys`."""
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
        return bool(self.image_fingerprint)

    @property
    def keys(self) -> NDArray[np.void]:
        return self.stored_keys[self.places]

    def describe(self) -> str:
        return f"{len(self):,} row{'s' * (len(self) != 1)} of {self.name} {self.reading}"

    def mapped(self, change: Callable[[Prompt], Prompt]) -> Self:
        return replace(self, store=list(map(change, self)), stored_keys=self.keys, places=np.arange(len(self)))

    def select(self, which: NDArray[Any] | slice) -> Self:
        return replace(self, places=self.places[which], sizes=self.sizes[which])


def load_prompts(
    config: Reading,
    fallback_name: str = "data",
    *,
    source: str | None = None,
    held_out: bool = False,
    check: Callable[[Prompt], None] = lambda prompt: None,
    supervised: bool = False,
    with_keys: bool = False,
    task_columns: TaskColumns | None = None,
) -> PromptSet:
    """`source` names the set, and is given to each prompt. `check` sees every prompt, and may refuse it."""
    name = source or source_name(config.path, fallback_name)
    rows = read_rows(config, name, held_out=held_out)
    where, first = next(rows)
    rows = chain([(where, first)], rows)
    if supervised and IS_TEMPLATED in first:  # `select` wrote these rows, under names of its own
        config = config.model_copy(update=dict.fromkeys(("prompt_key", "label_key", "choices_key", "image_key")))
    parser, image_finder = RowParser(first, where, config, supervised=supervised), ImageFinder(first, where, config)
    question_key = question_in_template(config)

    # A caller's own rows are in memory already, and may hold objects that cannot be copied.
    store: PromptFile | list[Prompt] = [] if isinstance(config.path, list) or is_function(config.path) else PromptFile()
    sizes, keys, with_images = array("q"), bytearray(), 0
    digest, image_digest = hashlib.sha256(), hashlib.sha256()
    while batch := list(islice(rows, _HASHED_TOGETHER)):
        parsed = [parser.parse(row, where) for where, row in batch]
        for bare, (turns, images) in zip(parsed, image_finder.read(parsed), strict=True):
            prompt = _completed(bare, turns, [picture for picture, _ in images], config.system_prompt, source)
            image_hashes = b"".join([image_hash for _, image_hash in images])
            check(prompt)
            store.append(prompt)
            sizes.append(_size_of(bare) + _IMAGE_SIZE * len(images))
            if with_keys:
                posed = task_of(prompt) if supervised and (task_columns or is_trajectory(prompt)) else prompt
                keys += row_keys(posed, image_hashes, question_key, task_columns)
            if images:
                with_images += 1
                image_digest.update(image_hashes)
                digest.update(b"".join(each.source for each in prompt.images if isinstance(each.source, bytes)))
        digest.update(rows_as_bytes([row for _, row in batch]))

    return PromptSet(
        name,
        config,
        parser.describe() + (f"; {with_images:,} of the source's have images" if with_images else ""),
        f"{len(sizes)} rows with the hash {digest.hexdigest()[:12]}",
        f"images with the hash {image_digest.hexdigest()[:12]}" if with_images else "",
        store,
        np.frombuffer(keys, KEYS),
        np.arange(len(sizes)),
        np.array(sizes),
    )


def rows_fingerprint(sources: Sequence[PromptSet]) -> str:
    return ", ".join(source.fingerprint for source in sources)


def _completed(prompt: Prompt, turns: Content, images: list[Picture], system: str | None, source: str | None) -> Prompt:
    """Give a parsed prompt its images, the system message and its source's name."""
    if system:
        turns = with_system_message(turns, system)
    if turns is not prompt.content:
        prompt = replace(prompt, content=prompt.content or turns, turns=turns, images=tuple(images))
    return replace(prompt, source=source) if source else prompt


def _size_of(prompt: Prompt) -> int:
    others = sum(len(str(each)) for each in (prompt.tools, prompt.response) if each)
    return len(text_of(prompt.turns or prompt.content)) + others
