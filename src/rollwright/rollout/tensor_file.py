"""Write a safetensors file one array at a time. The library's own writer needs them all in memory."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    make: Callable[[], NDArray[Any]]

    @classmethod
    def of(cls, array: NDArray[Any]) -> Self:
        return cls(array.shape, array.dtype, lambda: array)


def write_tensors(path: Path, entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> None:
    """The arrays are made in the order of `entries`. The metadata opens the file."""
    header, end = {}, 0
    for name, entry in entries.items():
        start, end = end, end + math.prod(entry.shape) * entry.dtype.itemsize
        kind = "BOOL" if entry.dtype.kind == "b" else f"{entry.dtype.kind.upper()}{8 * entry.dtype.itemsize}"
        header[name] = {"dtype": kind, "shape": entry.shape, "data_offsets": (start, end)}
    text = json.dumps({"__metadata__": metadata, **header}).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in entries.values():
            file.write(np.ascontiguousarray(entry.make(), entry.dtype.newbyteorder("<")).tobytes())
