"""Read a source into a set of prompts."""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain, islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rollwright.data.config import Reading, is_function
from rollwright.data.readers import Rows, read_rows, source_name
from rollwright.data.rows import RowLayout, as_row
from rollwright.data.spool import Spool
from rollwright.errors import InputError
from rollwright.types import Prompt

_IMAGE_SIZE = 4000
"""What an image counts for in a prompt's size."""
_BATCH = 64


@dataclass(frozen=True, eq=False)
class PromptSet(Sequence[Prompt]):
    name: str
    layout: RowLayout
    fingerprint: str
    """Changes when the rows do, and not when their file is moved or saved in another way."""
    with_images: int
    """How many of the source's rows have some."""
    store: Spool | list[Prompt]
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

    def describe(self) -> str:
        return (
            describe_layout(self.name, len(self), self.layout)
            + f"; {self.with_images:,} of the source's have images" * self.has_images
        )

    def select(self, which: NDArray[Any] | slice) -> Self:
        return replace(self, places=self.places[which], sizes=self.sizes[which])


def describe_layout(name: str, rows: int, layout: RowLayout) -> str:
    prompt = f"prompt in {layout.prompt_key!r}" if layout.prompt_key else "prompt from the template"
    label = f"label in {layout.label_key!r}" if layout.label_key else "no label"
    return f"{rows:,} row{'s' * (rows != 1)} of {name} ({prompt}, {label})"


def read_prompts(
    config: Reading, name: str, *, source: str | None = None, held_out: bool = False
) -> tuple[RowLayout, Iterator[tuple[Prompt, int]]]:
    """Each prompt with its size, as it is read."""
    rows = read_rows(config, name, held_out=held_out)
    if (first := next(rows, None)) is None:
        raise InputError(f"{name} holds no rows.")
    layout = RowLayout.of(as_row(first[1], first[0]), first[0], config, source)
    return layout, _prompts(chain([first], rows), layout)


def load_prompts(
    config: Reading,
    fallback_name: str = "data",
    *,
    source: str | None = None,
    held_out: bool = False,
    check: Callable[[Prompt], None] = lambda prompt: None,
) -> PromptSet:
    """`source` names the set, and is given to each prompt. `check` sees every prompt, and may refuse it."""
    name = source or source_name(config.path, fallback_name)
    layout, prompts = read_prompts(config, name, source=source, held_out=held_out)
    # A caller's own rows are in memory already, and may hold objects that cannot be copied.
    store: Spool | list[Prompt] = [] if isinstance(config.path, list) or is_function(config.path) else Spool()
    sizes, with_images, digest = array("q"), 0, hashlib.sha256()
    while batch := list(islice(prompts, _BATCH)):
        for prompt, size in batch:
            check(prompt)
            store.append(prompt)
            sizes.append(size)
            with_images += bool(prompt.images)
            for image in prompt.images:
                digest.update(image.source if isinstance(image.source, bytes) else b"")
        digest.update(_spelled([prompt.columns for prompt, _ in batch]).encode(errors="surrogatepass"))
    fingerprint = f"{len(sizes)} rows with the hash {digest.hexdigest()[:12]}"
    return PromptSet(name, layout, fingerprint, with_images, store, np.arange(len(sizes)), np.array(sizes))


def _prompts(rows: Rows, layout: RowLayout) -> Iterator[tuple[Prompt, int]]:
    with ThreadPoolExecutor() as pool:  # Pillow decodes outside the interpreter's lock
        while batch := [layout.read(as_row(row, where), where) for where, row in islice(rows, _BATCH)]:
            opening = [
                pool.submit(layout.with_images, prompt, images) if images else None for prompt, _, images in batch
            ]
            for (prompt, size, images), opened in zip(batch, opening, strict=True):
                yield opened.result() if opened else prompt, size + _IMAGE_SIZE * len(images)


def _spelled(rows: Sequence[Mapping[str, Any]]) -> str:
    try:  # several times as fast, where all is text
        return "\0".join(chain.from_iterable(chain.from_iterable(row.items() for row in rows)))
    except TypeError:
        return json.dumps(rows, default=_spelled_cell, skipkeys=True)


def _spelled_cell(value: object) -> str:
    """Other objects may be spelled with their address, which differs on a resume."""
    return str(value) if isinstance(value, Decimal | date | time | timedelta) else type(value).__name__
