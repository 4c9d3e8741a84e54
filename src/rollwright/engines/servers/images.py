"""A prompt's images as a server takes them: files, and one placeholder each, which the server expands itself."""

import base64
import io
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from rollwright.chat.chat import Chat
from rollwright.chat.images import ImageReader, upright_rgb
from rollwright.core.errors import RunError
from rollwright.core.types import Ids, Pixels

_KEPT = 64


@dataclass(frozen=True)
class _Image:
    url: str
    tokens: Ids
    """What the processor makes of its placeholder."""
    first_place: int


class Images:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._recent: OrderedDict[str, list[_Image]] = OrderedDict()

    def fold(self, ids: Ids, pixels: Pixels | None) -> tuple[list[int], list[str]]:
        """The ids to send, and the images as data URLs."""
        if pixels is None or (reader := self._chat.images) is None:
            return ids.tolist(), []
        images = self._recent.pop(pixels.digest, None) or [self._read(reader, file) for file in pixels.files]
        self._recent[pixels.digest] = images
        if len(self._recent) > _KEPT:
            self._recent.popitem(last=False)
        folded, done = [], 0
        for image in images:
            start = int(pixels.places[pixels.places >= done][0]) - image.first_place
            if not np.array_equal(ids[start : start + len(image.tokens)], image.tokens):
                raise RunError("This model's image tokens depend on the text around them. Use the built-in engine.")
            folded += [*ids[done:start].tolist(), reader.placeholder]
            done = start + len(image.tokens)
        return folded + ids[done:].tolist(), [image.url for image in images]

    def has_stray_placeholder(self, ids: Ids, pixels: Pixels | None) -> bool:
        reader = self._chat.images
        return bool(pixels and reader and np.count_nonzero(ids == reader.placeholder) > len(pixels.places))

    def _read(self, reader: ImageReader, file: bytes) -> _Image:
        tokens = reader.encode(self._chat.decode([reader.placeholder]), [file]).ids
        # Not the file itself: a server would treat its rotation, transparency and depth in a way of its own.
        image = upright_rgb(file)
        image.info.clear()
        image.save(png := io.BytesIO(), "PNG", compress_level=1)
        url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
        return _Image(url, tokens, int(np.argmax(tokens == reader.placeholder)))
