"""Find a row's images and their places in its prompt, and check that each can be read."""

import base64
import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, UnidentifiedImageError

from rollwright.data.config import DataConfig
from rollwright.errors import InputError
from rollwright.types import Message, Picture

IMAGE_PARTS = ("image", "image_url", "input_image")

_PLACEHOLDER = re.compile("<image>|<IMG_CONTEXT>")
_IMAGE_NAME = re.compile(r"^data:image/|\.(png|jpe?g|webp|gif|bmp|tiff?)$", re.IGNORECASE)
_MAX_PIXELS = 64_000_000


def image_column(row: Mapping[str, Any], key: str | None) -> list[Any]:
    """A column that is only guessed must look like images: `image` may as well name a container."""
    value = row.get("images", row.get("image")) if key is None else row.get(key)
    listed = value if isinstance(value, list | tuple) else [value]
    values = [each for each in listed if (each if isinstance(each, str) else each is not None)]
    guessed_wrong = key is None and "images" not in row and not all(map(_looks_like_image, values))
    return [] if guessed_wrong else values


def place_images(
    content: str | Sequence[Message], column: Sequence[Any], where: str
) -> tuple[list[Message], list[Any]]:
    """The content as messages with a bare part for each image, and the images in that order."""
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    parts = [_parts(message.get("content")) for message in messages]
    if not any(_is_image(part) for each in parts for part in each):
        if not column:
            return [], []
        parts = [[piece for part in each for piece in _split(part["text"])] for each in parts]
        if not any(_is_image(part) for each in parts for part in each):  # no placeholder: before the user's words
            first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
            parts[first] = [{"type": "image"}] * len(column) + parts[first]

    own = [_source_in(part) for each in parts for part in each if _is_image(part)]
    if (open_places := sum(source is None for source in own)) != len(column) and open_places:
        raise InputError(f"{where} has {open_places} places for an image in its prompt, and {len(column)} images.")
    spare = iter(column)
    turns: list[Message] = [
        {**message, "content": [_bare(part) for part in each]} for message, each in zip(messages, parts, strict=True)
    ]
    return turns, [next(spare) if source is None else source for source in own]


def open_image(source: Any, config: DataConfig, home: Path, where: str) -> Picture:
    """The image is decoded once here, so that a bad one is found before any training."""
    name = repr(source if isinstance(source, str) and len(source) < 300 else type(source).__name__)
    try:
        stored = _stored(source, config, home)
        name = str(stored) if isinstance(stored, Path) else "that it holds"
        if isinstance(stored, Path) and not stored.is_file():
            raise ValueError("there is no such file. Paths are relative to data.media_root, or else to the data file")
        with Image.open(stored if isinstance(stored, Path) else io.BytesIO(stored)) as image:
            width, height = image.size
            if width * height > _MAX_PIXELS:
                raise ValueError(f"it has {width:,} x {height:,} pixels, and the limit is {_MAX_PIXELS:,}")
            image.draft("RGB", (1, 1))  # a JPEG then decodes several times as fast
            image.load()
    except UnidentifiedImageError as error:
        raise InputError(f"{where}: the image {name} is damaged, or is not an image file.") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{where}: cannot read the image {name}: {error}.") from error
    return Picture(stored, (height, width))


def _stored(source: Any, config: DataConfig, home: Path) -> Path | bytes:
    if isinstance(source, Mapping):  # an image_url, or the image type of the datasets library
        source = source.get("bytes") or source.get("url") or source.get("path")
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if isinstance(source, Image.Image):
        (source.convert("RGB") if source.mode in ("CMYK", "YCbCr") else source).save(
            file := io.BytesIO(), "PNG", exif=source.getexif()
        )
        return file.getvalue()
    if not isinstance(source, str | os.PathLike):
        raise ValueError("an image must be a path, a data URL, bytes or a PIL image (see data.image_key)")
    text = os.fspath(source)
    if match := re.match(r"data:[^,]*;base64,", text):
        return base64.b64decode(text[match.end() :])
    if re.match(r"https?://", text):
        raise ValueError("images are not fetched from the web. Download it, and give its path")
    path = Path(os.path.normpath((config.media_root or home) / text.removeprefix("file://")))
    if config.media_root is not None and not path.is_relative_to(config.media_root):
        raise ValueError(f"it lies outside data.media_root, {config.media_root}")
    return path


def _looks_like_image(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return bool(_IMAGE_NAME.search(os.fspath(value)))
    return isinstance(value, bytes | Mapping | Image.Image)


def _parts(content: Any) -> list[Mapping[str, Any]]:
    return list(content) if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def _is_image(part: Mapping[str, Any]) -> bool:
    return part.get("type") in IMAGE_PARTS


def _split(text: str) -> list[Mapping[str, Any]]:
    parts: list[Mapping[str, Any]] = []
    for index, piece in enumerate(_PLACEHOLDER.split(text)):
        parts += [{"type": "image"}] * (index > 0) + [{"type": "text", "text": piece}] * bool(piece)
    return parts


def _source_in(part: Mapping[str, Any]) -> Any:
    return next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key) is not None), None)


def _bare(part: Mapping[str, Any]) -> Mapping[str, Any]:
    """Beside an image part, a placeholder in the text only says the same thing again."""
    return {"type": "image"} if _is_image(part) else {"type": "text", "text": _PLACEHOLDER.sub("", part["text"])}
