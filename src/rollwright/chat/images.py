"""A vision model's processor: from a rendered prompt and its image files to ids and pixels."""

import contextlib
import functools
import hashlib
import io
import json
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from transformers import PROCESSOR_MAPPING, AutoConfig, PreTrainedConfig

from rollwright.core.errors import InputError, suggest
from rollwright.core.types import Pixels, Segment

_PER_TOKEN = ("mm_token_type_ids", "token_type_ids")


@dataclass(frozen=True)
class ImageReader:
    processor: Any
    options: Mapping[str, Any]
    placeholder: int
    """The id of the tokens that features stand in for."""
    defer: Callable[[Pixels], Pixels] | None = None
    """Puts a handle in the place of the large arrays."""

    @classmethod
    def load(cls, name: str, config: PreTrainedConfig, options: Mapping[str, Any]) -> "ImageReader":
        base: Any = PROCESSOR_MAPPING[type(config)]
        # Without its video part, which needs torchvision even to be constructed.
        parts = [part for part in base.get_attributes() if part != "video_processor"]
        still: Any = type(base.__name__, (base,), {"get_attributes": classmethod(lambda _: parts)})
        processor = still.from_pretrained(name, trust_remote_code=False)
        known = list(processor.image_processor.valid_kwargs.__annotations__)
        if unknown := [key for key in options if key not in known]:
            raise InputError(f"The model's image processor has no option {unknown[0]!r}.{suggest(unknown[0], known)}")
        return cls(processor, options, config.image_token_id)

    def encode(self, rendered: str, files: Sequence[bytes]) -> Segment:
        images = [[upright_rgb(file) for file in files]]
        made = self.processor(
            text=[rendered], images=images, add_special_tokens=False, return_tensors="np", **self.options
        )
        inputs = {name: np.asarray(array) for name, array in made.items() if name != "attention_mask"}
        inputs |= {name: array.astype(np.bool_) for name, array in inputs.items() if name == "pixel_attention_mask"}
        ids = inputs.pop("input_ids")[0].astype(np.int32)
        marks = {name: inputs.pop(name)[0] for name in _PER_TOKEN if name in inputs}
        digest = hashlib.sha256(b"".join(hashlib.sha256(file).digest() for file in files)).hexdigest()
        pixels = Pixels(digest, tuple(files), inputs, marks, np.flatnonzero(ids == self.placeholder), rendered)
        return Segment.of_context(ids, self.defer(pixels) if self.defer else pixels)

    def restore(self, stored: Pixels) -> Pixels:
        """From a checkpoint, which has arrays only if its run held them, to what `encode` gives in this run."""
        if not stored.inputs:
            return self.encode(stored.rendered, stored.files).pixels or stored
        return self.defer(stored) if self.defer and stored.rendered else stored

    def most_tokens(self, sizes: Sequence[tuple[int, int]]) -> int | None:
        """A generous bound on the tokens of images of these (height, width), if one can be had without their pixels."""
        try:
            counts = self.processor._get_num_multimodal_tokens(image_sizes=sizes, **self.options).num_image_tokens
            return int(1.25 * sum(counts)) + 8 * len(sizes)
        except Exception:  # the method is private, and the caller can always count the slow way
            return None


def sample_image() -> bytes:
    """Small and wide, so that a processor that cuts images into tiles makes few."""
    noise = np.random.default_rng(0).integers(256, size=(32, 160, 3), dtype=np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def upright_rgb(file: bytes) -> Image.Image:
    """On white, because a diagram is often black lines on a transparent ground, which plain RGB turns all black."""
    image: Image.Image = Image.open(io.BytesIO(file))
    with contextlib.suppress(SyntaxError, ValueError, TypeError, struct.error):  # damaged EXIF beside sound pixels
        image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):  # more than 8 bits, which Pillow would clip and not scale
        levels = np.nan_to_num(np.asarray(image, np.float64))
        low, high = min(0.0, levels.min()), 65535.0 if image.mode.startswith("I;16") else max(1.0, levels.max())
        image = Image.fromarray(np.rint(255 * (levels - low) / (high - low)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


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
