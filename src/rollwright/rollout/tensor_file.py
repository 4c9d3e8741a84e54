"""Write a safetensors file one array at a time. The library's own writer needs them all in memory."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollwright.runs.files import to_compact_json


@dataclass(frozen=True)
class LazyArray:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    make: Callable[[], NDArray[Any]]


def write_tensors(path: Path, arrays: Mapping[str, NDArray[Any] | LazyArray], metadata: Mapping[str, str]) -> None:
    """The arrays are made in the order of `arrays`. The metadata opens the file."""
    header, end = {}, 0
    for name, array in arrays.items():
        start, end = end, end + math.prod(array.shape) * array.dtype.itemsize
        header[name] = {"dtype": _type_name(array.dtype), "shape": array.shape, "data_offsets": (start, end)}
    text = to_compact_json({"__metadata__": metadata, **header})
    text += b" " * (-len(text) % 8)
    with path.open("wb", buffering=1 << 17) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for array in arrays.values():
            made = array.make() if isinstance(array, LazyArray) else array
            file.write(np.asarray(made, _little_endian(array.dtype)).tobytes())


@functools.cache
def _type_name(dtype: np.dtype[Any]) -> str:
    return "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"


@functools.cache
def _little_endian(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype.newbyteorder("<")
