"""The handle for pixels: a process that reads it makes the arrays again from the image files."""

import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import NDArray
from transformers import AutoConfig

from rollwright.chat.images import ImageReader
from rollwright.core.types import Pixels

_CARRIED = ("image_grid_thw",)
"""Positions are computed from it for every sequence, also where the vision tower does not run."""
_RECENT = 16
"""Sets of images whose arrays a process keeps, since a micro-batch may pass through several models."""


@dataclass(frozen=True, eq=False)
class DeferredInputs(Mapping[str, NDArray[Any]]):
    model: str
    options: str
    """The image processor's, as JSON."""
    rendered: str = field(repr=False)
    files: tuple[bytes, ...] = field(repr=False)
    names: tuple[str, ...]
    carried: Mapping[str, NDArray[Any]]

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self.names:
            raise KeyError(name)
        made = self.carried if name in self.carried else _process(self.model, self.options, self.rendered, self.files)
        return made[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def deferred(model: str, options: Mapping[str, Any], pixels: Pixels) -> Pixels:
    carried = {name: array for name, array in pixels.inputs.items() if name in _CARRIED}
    source = model, json.dumps(dict(options)), pixels.rendered, pixels.files
    return replace(pixels, inputs=DeferredInputs(*source, tuple(pixels.inputs), carried))


@functools.lru_cache(_RECENT)
def _process(model: str, options: str, rendered: str, files: tuple[bytes, ...]) -> Mapping[str, NDArray[Any]]:
    pixels = _reader(model, options).encode(rendered, files).pixels
    assert pixels is not None
    return pixels.inputs


@functools.cache
def _reader(model: str, options: str) -> ImageReader:
    return ImageReader.load(model, AutoConfig.from_pretrained(model, trust_remote_code=False), json.loads(options))
