"""The [data] section."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from rollwright.core.section import MayChange, Section
from rollwright.runtime.plugins import name_of

GYM_PREFIX = "reasoning-gym:"
VERIFIERS_PREFIX = "verifiers:"
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|txt|parquet|gz|xlsx?)", re.IGNORECASE)


def is_named(source: str, home: Path) -> bool:
    """Whether this is a library's task, a module's function or a hub data set, and not a path from `home`."""
    if source.startswith((GYM_PREFIX, VERIFIERS_PREFIX)):
        return True
    if is_function(source) and not source.rpartition(":")[0].endswith(".py"):
        return not (home / source).exists()
    return bool(_HUB_NAME.fullmatch(source)) and not (_FILE_NAME.fullmatch(source) or (home / source).exists())


def is_function(source: object) -> bool:
    if isinstance(source, str):
        return not source.startswith(VERIFIERS_PREFIX) and bool(re.fullmatch(r"(.+\.py|\w[\w.]*):\w+", source))
    return callable(source)


class StreamedRows(list[Any]):
    """The rows of an `IterableDataset`. Unlike those of a plain list, they may not name a local file as an image."""


def _read_source(value: Any) -> Any:
    if isinstance(value, StreamedRows) or callable(value) or (is_function(value) and not Path(value).exists()):
        return value
    if isinstance(value, str | os.PathLike):
        return value if isinstance(value, str) and is_named(value, Path.cwd()) else Path(value)
    if hasattr(value, "iterrows"):  # a DataFrame iterates over its column names
        return _without_arrays(value.astype(object).where(value.notna(), None).to_dict("records"))
    if hasattr(value, "column_names") and not isinstance(value, Mapping):  # a Dataset or an IterableDataset
        if hasattr(value, "__len__"):
            return value
        return StreamedRows(value.decode(False) if value.features else value)  # decoding would open any named file
    if isinstance(value, Iterable) and not isinstance(value, Mapping | bytes):
        return list(value)
    raise ValueError("should be a file's path, or from Python a list of rows or one split of a Dataset")


def _without_arrays(value: Any) -> Any:
    """pandas reads a Parquet file's lists as NumPy's arrays."""
    if isinstance(value, dict):
        return {key: _without_arrays(each) for key, each in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(_without_arrays, value)) if isinstance(value, list) else value


def _name_source(source: Path | str | Sequence[Any] | Callable[..., Any]) -> str:
    if callable(source):
        return f"<function {name_of(source)}>"
    return str(source) if isinstance(source, Path | str) else f"<{len(source)} rows from Python>"


Source = Annotated[
    Path | str | Sequence[Any] | Callable[..., Any],
    PlainValidator(_read_source),
    PlainSerializer(_name_source, when_used="json"),
]


class Reading(Section):
    """Where rows are, and how they become prompts."""

    path: Source | None = None
    """A JSON Lines, JSON, CSV, TSV or Parquet file, a pattern with `*`, a hub data set such as `openai/gsm8k`,
    `reasoning-gym:TASK`, [`verifiers:NAME`](environments.md#verifiers), or a function that gives rows, as
    `file.py:function`. From Python, also a list of rows, a `Dataset`, a `DataFrame` or a callable."""
    subset: str | None = None
    """The subset of a hub data set that has several."""
    split: str | None = None
    """The split of a hub data set. Unset: `train`, and for evaluation `test` or else `validation`."""
    task_options: dict[str, Any] = Field(default_factory=dict)
    """For a reasoning-gym task: `size`, `seed`, and its own settings. For a function: its keyword arguments. For
    verifiers: the environment's settings."""
    prompt_key: str | None = None
    """The column with the prompt, as text or chat messages. Unset: found by its name."""
    label_key: str | None = None
    """The column with the label; dots reach into nested objects. Unset: found by its name."""
    response_key: str | None = None
    """For `sft`: the column with the response, as text or chat messages. Unset: found by its name, or else the
    assistant's last message."""
    choices_key: str | None = None
    """The column with a list of choices, which are shown with letters after the question. Unset: `choices` or
    `options`, if there is one. "" shows none."""
    assistant_turn: Literal["begun", "finished"] | None = None
    """What the assistant's turn at the end of a prompt's messages is. The model continues one that is `begun`, and does
    not see one that is `finished`. Unset: [told from each row](reference/data.md#a-last-turn-of-the-assistants)."""
    system_prompt: str | None = None
    """A system message for each prompt that has none."""
    template: str | None = None
    """The user's message, in which `{{prompt}}` stands for the prompt's text and `{{NAME}}` for a column."""
    image_key: str | None = None
    """The column with an image, or a list of them. Unset: `images` or `image`, if there is one. "" uses none."""
    media_root: Annotated[Path | None, MayChange] = None
    """The folder that image paths are relative to, and may not leave. Unset: the data file's folder. Rows from the
    hub may name no local file unless this is set."""

    def over(self, defaults: "Reading") -> Self:
        """Return a copy that has the value in `defaults` for each key that this one does not set."""
        inherited = Reading.model_fields.keys() - self.model_fields_set
        return self.model_copy(update={name: getattr(defaults, name) for name in inherited})


class NamedReading(Reading):
    """One table of `data.sources` or `eval.sets`."""

    path: Source
    name: str | None = Field(default=None, min_length=1)


class WeightedReading(NamedReading):
    weight: float | None = Field(default=None, gt=0)


class DataConfig(Reading):
    """The training prompts."""

    sources: tuple[WeightedReading, ...] = ()
    """Instead of `path`: several tables, each with a `path`, and perhaps a `name`, a `weight` and its own values of
    the keys above."""
    raw: bool = False
    """Give plain-text prompts to the model as they are, and not as a user message."""
    shuffle: bool = True
    """Draw the prompts in a new random order in each epoch."""
    max_prompt_tokens: int | None = Field(default=None, ge=1)
    """Leave out longer prompts, and say how many. Unset: a prompt that fills the model's context is an error.
    For `sft` it counts the responses too."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.path is not None and self.sources:
            raise ValueError("set data.path or data.sources, not both")
        if len({source.weight is None for source in self.sources}) > 1:
            raise ValueError("give every one of data.sources a weight, or none")
        return self
