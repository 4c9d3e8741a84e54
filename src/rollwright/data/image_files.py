"""Check that an image can be read, from a path, a data URL, bytes or Pillow."""

import base64
import hashlib
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from PIL import Image, UnidentifiedImageError

from rollwright.core.errors import InputError
from rollwright.core.types import Picture
from rollwright.data.media import MediaFolder

_MAX_PIXELS = 64_000_000
_MAX_BYTES = 64_000_000


def open_image(source: Any, folder: MediaFolder, where: str) -> tuple[Picture, bytes]:
    """The image and the hash of its file. It is decoded once here, so that a bad one is found before any training."""
    name = repr(source if isinstance(source, str) and len(source) < 300 else type(source).__name__)
    try:
        stored = _stored(source, folder)
        name = str(stored) if isinstance(stored, Path) else "that it holds"
        if isinstance(stored, Path) and not stored.is_file():
            raise ValueError("there is no such file. Paths are relative to data.media_root, or else to the data file")
        if (size := stored.stat().st_size if isinstance(stored, Path) else len(stored)) > _MAX_BYTES:
            raise ValueError(f"it has {size:,} bytes, and the limit is {_MAX_BYTES:,}")
        content = stored.read_bytes() if isinstance(stored, Path) else stored
        with Image.open(io.BytesIO(content)) as image:
            width, height = image.size
            if width * height > _MAX_PIXELS:
                raise ValueError(f"it has {width:,} x {height:,} pixels, and the limit is {_MAX_PIXELS:,}")
            image.draft("RGB", (1, 1))  # a JPEG then decodes several times as fast
            image.load()
    except UnidentifiedImageError as error:
        raise InputError(f"{where}: the image {name} is damaged, or is not an image file.") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{where}: cannot read the image {name}: {error}.") from error
    return Picture(stored, (height, width)), hashlib.sha256(content).digest()


def _stored(source: Any, folder: MediaFolder) -> Path | bytes:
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
    return folder.locate(text)
