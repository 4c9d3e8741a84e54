"""Find a row's images and their places in its prompt."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from rollwright.core.errors import InputError
from rollwright.core.types import Content, Message, as_messages
from rollwright.data.columns import spelled

log = logging.getLogger(__name__)

IMAGE_PARTS = ("image", "image_url", "input_image")

_COLUMNS = ("images", "image", "image_path", "image_url")
_PLACEHOLDER = re.compile("<image>|<IMG_CONTEXT>")
_IMAGE_NAME = re.compile(r"^data:image/|\.(png|jpe?g|webp|gif|bmp|tiff?|avif)\s*$", re.IGNORECASE)


class ImageColumn:
    """A column that is only guessed must look like images in its first value: `image` may as well name a container."""

    def __init__(self, first: Mapping[str, Any], key: str | None) -> None:
        self._is_sure = key is not None
        self._names = [spelled(first, name) for name in (_COLUMNS if key is None else [key] * bool(key))]
        self._may_warn = key is None

    def read(self, row: Mapping[str, Any], content: Content, where: str) -> list[Any]:
        for name in self._names:
            if (value := row.get(name)) is None:
                continue
            listed = value if isinstance(value, list | tuple) else [value]
            if values := [each for each in listed if (each if isinstance(each, str) else each is not None)]:
                if not (self._is_sure or name.lower() == "images" or all(map(_looks_like_image, values))):
                    self._names = [each for each in self._names if each != name]
                    continue
                self._is_sure = True
                return values
        if self._names and _has_only_marks(content):
            if self._is_sure:
                raise InputError(f"{where} has a place for an image in its prompt, and no image.")
            if self._may_warn:
                log.warning("%s has <image> in its prompt, and no image. If there are any, set data.image_key.", where)
                self._may_warn = False
        return []


def place_images(content: Content, column: Sequence[Any], where: str) -> tuple[list[Message], list[Any]]:
    """The content as messages with a bare part for each image, and the images in that order."""
    messages = as_messages(content)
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


def _has_only_marks(content: Content) -> bool:
    """Whether plain text marks a place for an image. Beside a list of parts, the image may stand in those."""
    if isinstance(content, str):
        return "<" in content and _PLACEHOLDER.search(content) is not None
    texts = [message.get("content") or "" for message in content]
    return all(isinstance(text, str) for text in texts) and _has_only_marks("".join(texts))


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
