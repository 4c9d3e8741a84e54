"""Make a prompt of each row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollwright.core.errors import InputError
from rollwright.core.types import Content, Prompt
from rollwright.data import columns
from rollwright.data.columns import Row
from rollwright.data.config import Reading
from rollwright.data.conversations import check_content, size_of, with_question, with_system_message
from rollwright.data.examples import ExampleReader
from rollwright.data.image_files import open_image
from rollwright.data.images import ImageColumn, place_images
from rollwright.data.media import MediaFolder
from rollwright.data.template import as_text, fill, places_in
from rollwright.data.tools import tools_in


@dataclass(slots=True)
class ReadRow:
    prompt: Prompt
    original: Row
    """The row as it came. A layout may add a column to the prompt's own."""
    size: int
    """The prompt's length in characters."""
    images: Sequence[Any]
    """As the row gives them. `PromptReader.open_images` puts them into the prompt."""
    image_hashes: Sequence[bytes] = ()
    question: str | None = None
    """The row's question, where the template places its column by name and the prompt thus has no bare form."""


class PromptReader:
    def __init__(self, first: Row, where: str, config: Reading, source: str | None) -> None:
        self.examples = ExampleReader(first, where, config)
        if config.image_key:
            columns.require(first, config.image_key, where)
        self._template, self._system_prompt, self._source = config.template, config.system_prompt, source
        self._question_key = _placed_question(config)
        self._images, self._media = ImageColumn(first, config.image_key), MediaFolder.of(config)

    def read(self, original: Row, where: str) -> ReadRow:
        example = self.examples.read(original, where)
        content, label, row = example.content, example.label, example.columns
        turns = content if self._template is None else _templated(content, self._template, row, where)
        size = size_of(turns)
        images: list[Any] = []
        column = self._images.read(row, turns, where)
        if column or not (isinstance(turns, str) or all(isinstance(each.get("content"), str) for each in turns)):
            placed, images = place_images(turns, column, where)
            turns = placed or turns
        if self._system_prompt:
            turns = with_system_message(turns, self._system_prompt)
        source = self._source or columns.own_source(row)
        own_turns = None if turns is content else turns
        tools = tools_in(row["tools"], where) if "tools" in row else ()
        size += len(str(tools)) if tools else 0
        prompt = Prompt(where, content or turns, label, row, (), own_turns, source, tools)
        question = as_text(columns.lookup(row, self._question_key)) if self._question_key else None
        return ReadRow(prompt, original, size, images, question=question)

    def open_images(self, row: ReadRow) -> ReadRow:
        pictures, hashes = zip(*(open_image(each, self._media, row.prompt.id) for each in row.images), strict=True)
        return replace(row, prompt=replace(row.prompt, images=pictures), image_hashes=hashes)


def as_row(value: Any, where: str) -> Row:
    if type(value) is dict or isinstance(value, Mapping):
        return value
    if not isinstance(value, str):
        raise InputError(f'{where} is a {type(value).__name__}. Each row must be an object, like {{"prompt": "..."}}.')
    return {"prompt": value}


def _placed_question(config: Reading) -> str | None:
    """The column of the question, if the template places it by its own name and not as `{{prompt}}`."""
    places = places_in(config.template or "")
    if "prompt" in places:
        return None
    names = [config.prompt_key.lower()] if config.prompt_key else [*columns.QUESTION_NAMES, "text"]
    return next((place for name in names for place in places if place.lower() == name), None)


def _templated(content: Content, template: str, row: Row, where: str) -> Content:
    def around(text: str) -> str:
        return fill(template, lambda name: text if name == "prompt" else columns.require(row, name, where))

    try:
        turns = with_question(content, around)
        check_content(turns)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{where}: the prompt from 'data.template' {error}.") from None
    return turns
