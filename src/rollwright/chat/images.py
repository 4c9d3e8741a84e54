"""Turn a rendered prompt and its image files into ids and pixels, with a vision model's processor."""

import contextlib
import functools
import hashlib
import io
import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from rollwright.core.errors import InputError, suggest
from rollwright.core.prompts import Picture, Pixels
from rollwright.core.types import Segment

_PER_TOKEN = ("mm_token_type_ids", "token_type_ids")
_NEVER_DEFERRED = ("image_grid_thw",)
"""Positions are computed from it for every sequence, also where the vision tower does not run."""


@dataclass(frozen=True)
class ImageReader:
    """Reads images with the model's processor. That is loaded on first use, so a run on text needs none."""

    model: str
    options: Mapping[str, Any]
    defers: bool = False
    """Its pixels hold `DeferredInputs` in place of the large arrays."""

    @functools.cached_property
    def processor(self) -> Any:
        from rollwright.chat.processor import load_processor  # it imports torch

        return load_processor(self.model)

    @functools.cached_property
    def placeholder(self) -> int:
        """The id of the tokens that features stand in for."""
        from rollwright.models.pretrained import read_config

        return int(read_config(self.model).image_token_id)

    @functools.cached_property
    def video_placeholder(self) -> int | None:
        from rollwright.models.pretrained import read_config

        return getattr(read_config(self.model), "video_token_id", None)

    def check_options(self) -> None:
        for key in self.options:
            if key not in (known := list(self.processor.image_processor.valid_kwargs.__annotations__)):
                raise InputError(f"The model's image processor has no option {key!r}.{suggest(key, known)}")

    def encode(self, rendered: str, files: Sequence[bytes]) -> Segment:
        images = [[upright_rgb(file) for file in files]]
        made = self.processor(
            text=[rendered], images=images, add_special_tokens=False, return_tensors="np", **self.options
        )
        inputs = {name: np.asarray(array) for name, array in made.items() if name != "attention_mask"}
        if "pixel_attention_mask" in inputs:
            inputs["pixel_attention_mask"] = inputs["pixel_attention_mask"].astype(np.bool_)
        ids = inputs.pop("input_ids")[0].astype(np.int32)
        marks = {name: inputs.pop(name)[0] for name in _PER_TOKEN if name in inputs}
        digest = hashlib.sha256(b"".join(hashlib.sha256(file).digest() for file in files)).hexdigest()
        pixels = Pixels(digest, tuple(files), inputs, marks, np.flatnonzero(ids == self.placeholder), rendered)
        return Segment.of_context(ids, self._deferred(pixels) if self.defers else pixels)

    def restore(self, stored: Pixels) -> Pixels:
        """Turn a checkpoint's pixels, which have arrays only if its run held them, into what `encode` gives now."""
        if not stored.inputs:
            return self.encode(stored.rendered, stored.files).pixels or stored
        return self._deferred(stored) if self.defers and stored.rendered else stored

    def most_tokens(self, images: Sequence[Picture]) -> int | None:
        """Return a generous bound on the images' tokens, if one can be had from their sizes alone."""
        processor, sizes = self.processor, [image.size for image in images]
        try:
            counts = processor._get_num_multimodal_tokens(image_sizes=sizes, **self.options).num_image_tokens
            return int(1.25 * sum(counts)) + 8 * len(sizes)
        except Exception:  # the method is private, and the caller can always count the slow way
            return None

    def _deferred(self, pixels: Pixels) -> Pixels:
        carried = {name: array for name, array in pixels.inputs.items() if name in _NEVER_DEFERRED}
        source = self.model, json.dumps(dict(self.options)), pixels.rendered, pixels.files
        return replace(pixels, inputs=DeferredInputs(source, tuple(pixels.inputs), carried))


def sample_image() -> Picture:
    """Return a test image. It is small and wide, so that a processor that cuts images into tiles makes few."""
    noise = np.random.default_rng(0).integers(256, size=(32, 160, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise).save(file, "PNG")
    return Picture(file.getvalue(), (32, 160))


def upright_rgb(file: bytes) -> Image.Image:
    """Lay the image on white, since plain RGB turns a diagram of black lines on a transparent ground all black."""
    image: Image.Image = Image.open(io.BytesIO(file))
    with contextlib.suppress(SyntaxError, ValueError, TypeError, struct.error):  # damaged EXIF beside sound pixels
        image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):  # more than 8 bits, which Pillow would clip and not scale
        levels = np.nan_to_num(np.asarray(image, np.float64))
        low = min(0.0, levels.min())
        high = 65535.0 if image.mode.startswith("I;16") else max(1.0, levels.max())
        image = Image.fromarray(np.rint(255 * (levels - low) / (high - low)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@dataclass(frozen=True, eq=False)
class DeferredInputs(Mapping[str, NDArray[Any]]):
    """The vision tower's arguments, which whichever process reads them makes anew from the image files."""

    source: tuple[str, str, str, tuple[bytes, ...]] = field(repr=False)
    """The arguments of `_process`."""
    names: tuple[str, ...]
    carried: Mapping[str, NDArray[Any]]

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self.names:
            raise KeyError(name)
        return self.carried[name] if name in self.carried else _process(*self.source)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


@functools.lru_cache(16)  # a micro-batch may pass through several models
def _process(model: str, options: str, rendered: str, files: tuple[bytes, ...]) -> Mapping[str, NDArray[Any]]:
    pixels = _reader(model, options).encode(rendered, files).pixels
    assert pixels is not None
    return pixels.inputs


@functools.cache
def _reader(model: str, options: str) -> ImageReader:
    return ImageReader(model, json.loads(options))
