"""Check that an image can be read, from a path, a data URL, bytes or Pillow."""

import base64
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from PIL import Image, UnidentifiedImageError

from rollwright.data.config import Reading
from rollwright.errors import InputError
from rollwright.types import Picture

_MAX_PIXELS = 64_000_000
_MAX_BYTES = 64_000_000


def open_image(source: Any, config: Reading, home: Path, where: str) -> Picture:
    """The image is decoded once here, so that a bad one is found before any training."""
    name = repr(source if isinstance(source, str) and len(source) < 300 else type(source).__name__)
    try:
        stored = _stored(source, config, home)
        name = str(stored) if isinstance(stored, Path) else "that it holds"
        if isinstance(stored, Path) and not stored.is_file():
            raise ValueError("there is no such file. Paths are relative to data.media_root, or else to the data file")
        if (size := stored.stat().st_size if isinstance(stored, Path) else len(stored)) > _MAX_BYTES:
            raise ValueError(f"it has {size:,} bytes, and the limit is {_MAX_BYTES:,}")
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


def _stored(source: Any, config: Reading, home: Path) -> Path | bytes:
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
        return base64.b64decode(text[match.end() :] + "==")  # more padding than is needed does no harm
    if len(text) > 255 and "." not in text:
        raise ValueError("it is too long for a path. If it is base64, put data:image/png;base64, before it")
    if re.match(r"https?://", text):
        raise ValueError("images are not fetched from the web. Download it, and give its path")
    text = unquote(text.removeprefix("file://")) if text.startswith("file://") else text.strip().replace("\\", "/")
    path = Path(os.path.normpath((config.media_root or home) / text))
    if config.media_root is not None and not path.is_relative_to(config.media_root):
        raise ValueError(f"it lies outside data.media_root, {config.media_root}")
    return path
