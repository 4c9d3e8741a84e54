"""Load a row's image from a path, a data URL, bytes or Pillow, and check that it can be read."""

import base64
import hashlib
import io
import os
import re
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from PIL import Image, UnidentifiedImageError

from rollwright.core.errors import InputError
from rollwright.core.types import Picture
from rollwright.data.config import GYM_PREFIX, Reading, StreamedRows, is_function

_MAX_PIXELS = 64_000_000
_MAX_BYTES = 64_000_000


class ImageLoader:
    """An image is copied into the run and its exported page, so someone else's row must not name just any file."""

    def __init__(self, config: Reading) -> None:
        folders = _data_folders(config.path)
        self._root, self._refusal = _allowed_root(config, folders[0])
        # A relative path is tried from each of these in turn.
        self._starts = folders if config.media_root is None else [config.media_root, *folders]

    def load(self, source: Any, where: str) -> tuple[Picture, bytes]:
        """Return the image and the hash of its file. It is decoded once, to find a bad one before any training."""
        name = repr(source if isinstance(source, str) and len(source) < 300 else type(source).__name__)
        try:
            stored = self._path_or_bytes(source)
            name = str(stored) if isinstance(stored, Path) else "that it holds"
            content = _bytes_of(stored)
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

    def _path_or_bytes(self, source: Any) -> Path | bytes:
        if isinstance(source, Mapping):  # an image_url, or the image type of the datasets library
            source = source.get("bytes") or source.get("url") or source.get("path")
        if isinstance(source, bytes | bytearray):
            return bytes(source)
        if isinstance(source, Image.Image):
            file = io.BytesIO()
            image = source.convert("RGB") if source.mode in ("CMYK", "YCbCr") else source
            image.save(file, "PNG", exif=source.getexif())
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
        if text.startswith("file://"):
            return self._locate(unquote(text.removeprefix("file://")))
        return self._locate(text.strip().replace("\\", "/"))

    def _locate(self, name: str) -> Path:
        """Return the file's path without links. Raises ValueError if the rows may not name it."""
        paths = [_real(start / name) for start in self._starts]
        allowed = [path for path in paths if self._root is not None and path.is_relative_to(self._root)]
        if found := next((path for path in allowed if path.exists()), None):
            return found
        if paths[0] not in allowed:
            raise ValueError(self._refusal)
        return paths[0]


def _bytes_of(stored: Path | bytes) -> bytes:
    if isinstance(stored, Path) and not stored.is_file():
        raise ValueError("there is no such file. Paths are relative to data.media_root, or else to the data file")
    size = stored.stat().st_size if isinstance(stored, Path) else len(stored)
    if size > _MAX_BYTES:
        raise ValueError(f"it has {size:,} bytes, and the limit is {_MAX_BYTES:,}")
    return stored.read_bytes() if isinstance(stored, Path) else stored


def _data_folders(source: object) -> list[Path]:
    """The first is the data's own folder. That of a pattern is the part before any `*`."""
    if not isinstance(source, Path):
        return [Path.cwd()]
    if source.is_dir():
        return [source, source.parent]
    return [Path(*takewhile(lambda part: "*" not in part, source.parent.parts))]


def _allowed_root(config: Reading, own_folder: Path) -> tuple[Path | None, str]:
    """Return the folder that no path may leave, or None if no file may be named, and what to say of one that does."""
    source = config.path
    if config.media_root is not None:
        return _real(config.media_root), f"it leads outside data.media_root, {config.media_root}"
    advice = "If you trust these rows, set data.media_root to the folder that holds their images"
    if isinstance(source, Path):
        return _real(own_folder), f"it leads outside the data's own folder, {own_folder}. {advice}"
    if isinstance(source, str) and not is_function(source) and not source.startswith(GYM_PREFIX):
        from huggingface_hub.constants import HF_HUB_CACHE

        downloads = Path(HF_HUB_CACHE, "--".join(["datasets", *source.split("/")]))
        return _real(downloads), f"a row from the hub may not name a local file. {advice}"
    # A Dataset in memory does not tell whether it was built there or loaded.
    if isinstance(source, StreamedRows) or hasattr(source, "column_names"):
        return None, f"a row of a Dataset may not name a local file. {advice}"
    return Path(own_folder.anchor), ""  # the user's own code made the rows


def _real(path: Path) -> Path:
    """`Path.resolve` would raise for a loop of links."""
    return Path(os.path.realpath(path))
