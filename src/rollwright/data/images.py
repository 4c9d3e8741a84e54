"""Find a row's images and their places in its prompt, and check that each can be read."""

import base64
import hashlib
import io
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from PIL import Image, UnidentifiedImageError

from rollwright.core.errors import InputError
from rollwright.core.prompts import Content, Picture, Prompt, as_messages
from rollwright.data.columns import Row, key_in, require
from rollwright.data.config import GYM_PREFIX, Reading, StreamedRows, is_function
from rollwright.data.conversations import IMAGE_PARTS

log = logging.getLogger(__name__)

_MAX_PIXELS = 64_000_000
_MAX_BYTES = 64_000_000
_COLUMNS = ("images", "image", "image_path", "image_url")
_PLACEHOLDER = re.compile("(<image>|<IMG_CONTEXT>)")
_IMAGE_NAME = re.compile(r"^data:image/|\.(png|jpe?g|webp|gif|bmp|tiff?|avif)\s*$", re.IGNORECASE)


class ImageFinder:
    """Finds and checks the images of one source's rows.

    An image is copied into the run and its exported page, so someone else's row must not name just any file.
    """

    def __init__(self, first: Row, where: str, config: Reading) -> None:
        key = config.image_key
        if key:
            require(first, key, where)
        self._columns = [key_in(first, name) for name in (_COLUMNS if key is None else [key]) if name]
        self._has_images = key is not None
        self._has_warned = False
        folders = _data_folders(config.path)
        self._root, self._refusal = _allowed_root(config, folders[0])
        # A relative path is tried from each of these in turn.
        self._starts = folders if config.media_root is None else [config.media_root, *folders]

    def read(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Content, list[tuple[Picture, bytes]]]]:
        """Yield each prompt's turns with a bare part in place of each image, and those images with their hashes."""
        with ThreadPoolExecutor() as pool:  # Pillow decodes outside the interpreter's lock
            pending = []
            for prompt in prompts:
                turns = prompt.turns or prompt.content
                turns, images = _place_images(turns, self._in_column(prompt.columns, turns, prompt.id), prompt.id)
                pending.append((turns, [pool.submit(self._load, image, prompt.id) for image in images]))
            for turns, futures in pending:
                yield turns, [future.result() for future in futures]

    def _in_column(self, row: Row, content: Content, where: str) -> list[Any]:
        """A column that the user did not name must begin with an image, since `image` may as well name a container."""
        for name in self._columns:
            value = row.get(name)
            if value is None:
                continue
            listed = value if isinstance(value, list | tuple) else [value]
            values = [each for each in listed if (each if isinstance(each, str) else each is not None)]
            if not values:
                continue
            if self._has_images or name.lower() == "images" or all(map(_looks_like_image, values)):
                self._has_images = True
                return values
            self._columns = [each for each in self._columns if each != name]
        if self._columns and _has_placeholder(content):
            if self._has_images:
                raise InputError(f"{where} has a place for an image in its prompt, and no image.")
            if not self._has_warned:
                log.warning("%s has <image> in its prompt, and no image. If there are any, set data.image_key.", where)
                self._has_warned = True
        return []

    def _load(self, source: Any, where: str) -> tuple[Picture, bytes]:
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


def _place_images(content: Content, column: Sequence[Any], where: str) -> tuple[Content, list[Any]]:
    """Return the content with a bare part in place of each image, and the images in that order."""
    if not column and (isinstance(content, str) or all(isinstance(each.get("content"), str) for each in content)):
        return content, []
    messages = as_messages(content)
    parts = [_parts(message.get("content")) for message in messages]
    if not _image_parts(parts):
        if not column:
            return content, []
        parts = [[piece for part in each for piece in _split_at_placeholders(part["text"])] for each in parts]
    if not _image_parts(parts):  # with no placeholder, they go before the user's words
        first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        parts[first] = [{"type": "image"}] * len(column) + parts[first]

    own = [_source_in(part) for part in _image_parts(parts)]
    open_places = sum(source is None for source in own)
    if open_places and open_places != len(column):
        raise InputError(f"{where} has {open_places} places for an image in its prompt, and {len(column)} images.")
    spare = iter(column)
    turns = [{**message, "content": list(map(_bare, each))} for message, each in zip(messages, parts, strict=True)]
    return turns, [next(spare) if source is None else source for source in own]


def _has_placeholder(content: Content) -> bool:
    """Whether plain text marks a place for an image. Beside a list of parts, the image may stand in those."""
    if isinstance(content, str):
        return "<" in content and _PLACEHOLDER.search(content) is not None
    texts = [message.get("content") or "" for message in content]
    return all(isinstance(text, str) for text in texts) and _has_placeholder("".join(texts))


def _looks_like_image(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return bool(_IMAGE_NAME.search(os.fspath(value)))
    return isinstance(value, bytes | Mapping | Image.Image)


def _parts(content: Any) -> list[Mapping[str, Any]]:
    return list(content) if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def _image_parts(messages: Sequence[Sequence[Mapping[str, Any]]]) -> list[Mapping[str, Any]]:
    return [part for parts in messages for part in parts if part.get("type") in IMAGE_PARTS]


def _split_at_placeholders(text: str) -> list[Mapping[str, Any]]:
    pieces = filter(None, _PLACEHOLDER.split(text))
    return [{"type": "image"} if _PLACEHOLDER.fullmatch(each) else {"type": "text", "text": each} for each in pieces]


def _source_in(part: Mapping[str, Any]) -> Any:
    return next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key) is not None), None)


def _bare(part: Mapping[str, Any]) -> Mapping[str, Any]:
    """Beside an image part, a placeholder in the text only says the same thing again."""
    if part.get("type") in IMAGE_PARTS:
        return {"type": "image"}
    return {"type": "text", "text": _PLACEHOLDER.sub("", part["text"])}


def _real(path: Path) -> Path:
    """`Path.resolve` would raise for a loop of links."""
    return Path(os.path.realpath(path))
