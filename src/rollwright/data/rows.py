"""Make a prompt of each row of a source, with its template, system message, tools and images."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from rollwright.core.errors import InputError
from rollwright.core.types import Content, Prompt
from rollwright.data import columns
from rollwright.data.columns import Row
from rollwright.data.config import Reading
from rollwright.data.conversations import check_content, size_of, with_question, with_system_message
from rollwright.data.image_files import ImageLoader
from rollwright.data.images import ImageColumn, place_images
from rollwright.data.readers import read_rows
from rollwright.data.row_parser import RowParser
from rollwright.data.template import as_text, fill, places_in
from rollwright.data.tools import tools_in

_BATCH = 64


@dataclass(slots=True)
class PromptRow:
    """A prompt, with what it takes to hash it and to compare it with others."""

    prompt: Prompt
    original: Row
    """The row as it came. A layout may add a column to the prompt's own."""
    size: int
    """The prompt's length in characters."""
    question: str | None
    """The row's question, where the template places its column by name and the prompt thus has no bare form."""
    image_hashes: Sequence[bytes] = ()


class PromptReader:
    """Iterates once over the prompts of a source, which `name` stands for in their ids."""

    def __init__(
        self, config: Reading, name: str | None = None, *, source: str | None = None, held_out: bool = False
    ) -> None:
        rows = read_rows(config, name, held_out=held_out)
        where, first = next(rows)
        self.parser = RowParser(first, where, config)
        if config.image_key:
            columns.require(first, config.image_key, where)
        self._rows = chain([(where, first)], rows)
        self._config, self._source = config, source
        self._question_key = _question_in_template(config)
        self._image_column, self._image_loader = ImageColumn(first, config.image_key), ImageLoader(config)

    def __iter__(self) -> Iterator[PromptRow]:
        with ThreadPoolExecutor() as pool:  # Pillow decodes outside the interpreter's lock
            while batch := [self._read(row, where) for where, row in islice(self._rows, _BATCH)]:
                loading = [pool.submit(self._with_images, row, images) if images else None for row, images in batch]
                for (row, _), loaded in zip(batch, loading, strict=True):
                    yield loaded.result() if loaded else row

    def _read(self, original: Row, where: str) -> tuple[PromptRow, list[Any]]:
        """Return the prompt without its images, and those as the row gives them."""
        content, label, row = self.parser.parse(original, where)
        template, system_prompt = self._config.template, self._config.system_prompt
        turns = content if template is None else _templated(content, template, row, where)
        tools = tools_in(row["tools"], where) if "tools" in row else ()
        size = size_of(turns) + (len(str(tools)) if tools else 0)
        turns, images = place_images(turns, self._image_column.read(row, turns, where), where)
        if system_prompt:
            turns = with_system_message(turns, system_prompt)
        source = self._source or columns.own_source(row)
        prompt = Prompt(where, content or turns, label, row, (), None if turns is content else turns, source, tools)
        question = as_text(columns.lookup(row, self._question_key)) if self._question_key else None
        return PromptRow(prompt, original, size, question), images

    def _with_images(self, row: PromptRow, images: Sequence[Any]) -> PromptRow:
        pictures, hashes = zip(*(self._image_loader.load(each, row.prompt.id) for each in images), strict=True)
        return replace(row, prompt=replace(row.prompt, images=pictures), image_hashes=hashes)


def _question_in_template(config: Reading) -> str | None:
    """Return the column of the question, if the template places it by its own name and not as `{{prompt}}`."""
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
