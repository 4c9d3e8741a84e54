"""Read a source into a set of prompts."""

import hashlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rollwright.core.errors import InputError
from rollwright.core.types import Prompt
from rollwright.data.config import Reading, is_function
from rollwright.data.equality import KEYS
from rollwright.data.hashing import hash_rows
from rollwright.data.readers import Rows, read_rows, source_name
from rollwright.data.rows import PromptReader, ReadRow, as_row
from rollwright.data.spool import Spool

_IMAGE_SIZE = 4000
"""What an image counts for in a prompt's size."""
_BATCH = 64


@dataclass(frozen=True, eq=False)
class PromptSet(Sequence[Prompt]):
    name: str
    reading: str
    """How the rows were read, in words."""
    fingerprint: str
    """Changes when the rows do, and not when their file is moved or saved in another way."""
    image_fingerprint: str
    """Changes when an image does. It is empty if there are none."""
    with_images: int
    """How many of the source's rows have some."""
    store: Spool | list[Prompt]
    stored_keys: NDArray[np.void]
    """The `KEYS` of each prompt in the store. There are none unless the prompts were loaded to be compared."""
    places: NDArray[np.int64]
    """Of this set's prompts in the store."""
    sizes: NDArray[np.int64]
    """Of each prompt, roughly in characters."""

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


def read_prompts(
    config: Reading, name: str, *, source: str | None = None, held_out: bool = False
) -> tuple[PromptReader, Iterator[ReadRow]]:
    """Each row's prompt, as it is read."""
    rows = read_rows(config, name, held_out=held_out)
    if (first := next(rows, None)) is None:
        raise InputError(f"{name} holds no rows.")
    reader = PromptReader(as_row(first[1], first[0]), first[0], config, source)
    return reader, _read(chain([first], rows), reader)


def load_prompts(
    config: Reading,
    fallback_name: str = "data",
    *,
    source: str | None = None,
    held_out: bool = False,
    check: Callable[[Prompt], None] = lambda prompt: None,
    keys_of: Callable[[ReadRow], bytes] | None = None,
) -> PromptSet:
    """`source` names the set, and is given to each prompt. `check` sees every prompt, and may refuse it.

    With `keys_of`, the set has the keys by which its prompts can be compared.
    """
    name = source or source_name(config.path, fallback_name)
    reader, rows = read_prompts(config, name, source=source, held_out=held_out)
    # A caller's own rows are in memory already, and may hold objects that cannot be copied.
    store: Spool | list[Prompt] = [] if isinstance(config.path, list) or is_function(config.path) else Spool()
    sizes, keys, with_images = array("q"), bytearray(), 0
    digest, image_digest = hashlib.sha256(), hashlib.sha256()
    while batch := list(islice(rows, _BATCH)):
        for row in batch:
            check(row.prompt)
            store.append(row.prompt)
            sizes.append(row.size + _IMAGE_SIZE * len(row.images))
            if keys_of is not None:
                keys += keys_of(row)
            if row.images:
                with_images += 1
                image_digest.update(b"".join(row.image_hashes))
                digest.update(b"".join(each.source for each in row.prompt.images if isinstance(each.source, bytes)))
        hash_rows(digest, [row.original for row in batch])
    return PromptSet(
        name,
        reader.examples.describe(),
        f"{len(sizes)} rows with the hash {digest.hexdigest()[:12]}",
        f"images with the hash {image_digest.hexdigest()[:12]}" if with_images else "",
        with_images,
        store,
        np.frombuffer(keys, KEYS),
        np.arange(len(sizes)),
        np.array(sizes),
    )


def _read(rows: Rows, reader: PromptReader) -> Iterator[ReadRow]:
    with ThreadPoolExecutor() as pool:  # Pillow decodes outside the interpreter's lock
        while batch := [reader.read(as_row(row, where), where) for where, row in islice(rows, _BATCH)]:
            opening = [pool.submit(reader.open_images, row) if row.images else None for row in batch]
            for row, opened in zip(batch, opening, strict=True):
                yield opened.result() if opened else row
