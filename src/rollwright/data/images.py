"""Find a row's images and their places in its prompt."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from rollwright.core.errors import InputError
from rollwright.core.types import Content, as_messages
from rollwright.data.columns import Row, key_in

log = logging.getLogger(__name__)

IMAGE_PARTS = ("image", "image_url", "input_image")

_COLUMNS = ("images", "image", "image_path", "image_url")
_PLACEHOLDER = re.compile("(<image>|<IMG_CONTEXT>)")
_IMAGE_NAME = re.compile(r"^data:image/|\.(png|jpe?g|webp|gif|bmp|tiff?|avif)\s*$", re.IGNORECASE)


class ImageColumn:
    """A column that is only guessed must look like images in its first value: `image` may as well name a container."""

    def __init__(self, first: Row, key: str | None) -> None:
        names = _COLUMNS if key is None else [key]
        self._names = [key_in(first, name) for name in names if name]
        self._is_sure = key is not None
        self._may_warn = key is None

    def read(self, row: Row, content: Content, where: str) -> list[Any]:
        for name in self._names:
            value = row.get(name)
            if value is None:
                continue
            listed = value if isinstance(value, list | tuple) else [value]
            values = [each for each in listed if (each if isinstance(each, str) else each is not None)]
            if not values:
                continue
            if self._is_sure or name.lower() == "images" or all(map(_looks_like_image, values)):
                self._is_sure = True
                return values
            self._names = [each for each in self._names if each != name]
        if self._names and _has_placeholder(content):
            if self._is_sure:
                raise InputError(f"{where} has a place for an image in its prompt, and no image.")
            if self._may_warn:
                log.warning("%s has <image> in its prompt, and no image. If there are any, set data.image_key.", where)
                self._may_warn = False
        return []


def place_images(content: Content, column: Sequence[Any], where: str) -> tuple[Content, list[Any]]:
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
