"""Make a prompt of each row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from rollwright.data import columns
from rollwright.data.columns import Row
from rollwright.data.config import Reading
from rollwright.data.image_files import open_image
from rollwright.data.images import IMAGE_PARTS, ImageColumn, place_images
from rollwright.data.readers.text import MAX_ROW, is_unicode
from rollwright.data.template import fill, places_in
from rollwright.data.tools import tools_in
from rollwright.errors import InputError
from rollwright.types import Content, Prompt, as_messages

_LABELS = frozenset(name for rank in columns.LABEL_NAMES for name in rank)


@dataclass(frozen=True)
class RowLayout:
    config: Reading
    prompt_key: str | None
    """None if the template makes the whole prompt of other columns."""
    label_key: str | None
    source: str | None
    images: ImageColumn

    @classmethod
    def of(cls, first: Row, where: str, config: Reading, source: str | None) -> Self:
        """The first row decides."""
        places = ["prompt"] if config.template is None else places_in(config.template)
        if not places:
            raise InputError("data.template has no place such as {{prompt}}, so every row would give the same text.")
        prompt_key = None
        if "prompt" in places:
            prompt_key = config.prompt_key or columns.detect(first, columns.PROMPT_NAMES, where, "data.prompt_key")
            if prompt_key is None:
                raise InputError(
                    f"{where} has no column that is known to hold a prompt, only {columns.listed(first)}. "
                    "Name the right one with data.prompt_key."
                )
        if config.image_key:
            columns.require(first, config.image_key, where)
        label_key = config.label_key or columns.detect(first, columns.LABEL_NAMES, where, "data.label_key")
        return cls(config, prompt_key, label_key, source, ImageColumn(first, config.image_key))

    def read(self, row: Row, where: str) -> tuple[Prompt, int, list[Any]]:
        """The prompt, its length in characters, and its images, which `with_images` opens."""
        config = self.config
        content = "" if self.prompt_key is None else columns.require(row, self.prompt_key, where)
        size = 0 if self.prompt_key is None else _check_content(content, where, self.prompt_key)
        turns = content
        if config.template is not None:
            turns = _templated(content, config.template, row, where)
            size = _check_content(turns, where, "data.template")
        images: list[Any] = []
        column = self.images.read(row, turns, where)
        if column or not (isinstance(turns, str) or all(isinstance(each.get("content"), str) for each in turns)):
            placed, images = place_images(turns, column, where)
            turns = placed or turns
        if config.system_prompt:
            turns = _with_system_message(turns, config.system_prompt)
        source = self.source or columns.own_source(row)
        own_turns = None if turns is content else turns
        tools = tools_in(row["tools"], where) if "tools" in row else ()
        size += len(str(tools)) if tools else 0
        return Prompt(where, content or turns, self._label(row, where), row, (), own_turns, source, tools), size, images

    def with_images(self, prompt: Prompt, images: Sequence[Any]) -> Prompt:
        home = self.config.path.parent if isinstance(self.config.path, Path) else Path.cwd()
        return replace(prompt, images=tuple(open_image(each, self.config, home, prompt.id) for each in images))

    def _label(self, row: Row, where: str) -> Any:
        if self.config.label_key:
            return columns.require(row, self.config.label_key, where)
        if self.label_key is None and not _LABELS.isdisjoint(row):
            raise InputError(f"{where} has a label, and the first row has none. Give that one too, if only a null.")
        label = None if self.label_key is None else columns.lookup(row, self.label_key)
        return None if label is columns.ABSENT else label


def as_row(value: Any, where: str) -> Row:
    if type(value) is dict or isinstance(value, Mapping):
        return value
    if not isinstance(value, str):
        raise InputError(f'{where} is a {type(value).__name__}. Each row must be an object, like {{"prompt": "..."}}.')
    return {"prompt": value}


def _templated(content: Content, template: str, row: Row, where: str) -> Content:
    """Of messages, the template takes the last text that the user wrote."""

    def around(text: str) -> str:
        return fill(template, lambda name: text if name == "prompt" else columns.require(row, name, where))

    if isinstance(content, str):
        return around(content)
    if not (users := [index for index, message in enumerate(content) if message["role"] == "user"]):
        raise InputError(f"{where} has no user's message for data.template to apply to.")
    said = content[users[-1]]["content"]
    if isinstance(said, list):
        last = max((at for at, part in enumerate(said) if part.get("type") not in IMAGE_PARTS), default=len(said))
        text = around(said[last]["text"] if last < len(said) else "")
        said = [*said[:last], {"type": "text", "text": text}, *said[last + 1 :]]
    changed = {**content[users[-1]], "content": said if isinstance(said, list) else around(said)}
    return [*content[: users[-1]], changed, *content[users[-1] + 1 :]]


def _with_system_message(content: Content, text: str) -> Content:
    turns = as_messages(content)
    return content if turns[0]["role"] == "system" else [{"role": "system", "content": text}, *turns]


def _check_content(content: Any, where: str, key: str) -> int:
    """Returns its length in characters."""
    if type(content) is str and 0 < len(content) <= MAX_ROW and content.isascii() and not content.isspace():
        return len(content)
    try:
        if not content or (isinstance(content, str) and content.isspace()):
            raise ValueError("is empty")
        if not isinstance(content, str | list | tuple):
            raise ValueError(f"must be text or a list of chat messages, but it is {content!r:.80}")
        text = content if isinstance(content, str) else "".join(map(_message_text, content))
        if len(text) > MAX_ROW:
            raise ValueError(f"has more than {MAX_ROW:,} characters, which is the limit")
        if not is_unicode(text):
            raise ValueError("holds half of a surrogate pair, which is not valid Unicode")
        if not isinstance(content, str) and content[-1]["role"] == "assistant":
            raise ValueError("ends with the assistant's turn, which the model is to write. Remove that message")
    except ValueError as error:
        raise InputError(f"{where}: the prompt from {key!r} {error}.") from None
    return len(text)


def _message_text(message: Any) -> str:
    if isinstance(message, dict | Mapping) and isinstance(message.get("role"), str):
        content = message.get("content")
        if isinstance(content, str) or (content is None and message.get("tool_calls")):
            return content or ""
        if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
            texts = [part.get("text") for part in content if part.get("type") not in IMAGE_PARTS]
            if all(isinstance(text, str) for text in texts):
                return "".join(texts)
    raise ValueError(f"holds {message!r:.80}. A message needs a 'role', and a 'content' of text and images only")
