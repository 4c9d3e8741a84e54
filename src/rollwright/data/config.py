"""The [data] section."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, PlainValidator

from rollwright.section import MayChange, Section


def _read_source(value: object) -> Path | list[Any]:
    if isinstance(value, str | os.PathLike):
        return Path(value)
    if isinstance(value, Iterable) and not isinstance(value, Mapping | bytes):
        return list(value)
    raise ValueError("should be a file's path, or from Python a list of rows or one split of a Dataset")


def _name_source(source: Path | list[Any]) -> str:
    return str(source) if isinstance(source, Path) else f"<{len(source)} rows from Python>"


Source = Annotated[Path | list[Any], PlainValidator(_read_source), PlainSerializer(_name_source, when_used="json")]


class DataConfig(Section):
    """The training prompts."""

    path: Source
    """A JSON Lines file. From Python, also a list of rows or a `Dataset`."""
    prompt_key: str | None = None
    """The column with the prompt, as text or chat messages. Unset: found by its name."""
    label_key: str | None = None
    """The column with the label; dots reach into nested objects. Unset: found by its name."""
    system_prompt: str | None = None
    """A system message for each prompt that has none."""
    image_key: str | None = None
    """The column with an image, or a list of them. Unset: `images` or `image`, if there is one. "" uses none."""
    media_root: Annotated[Path | None, MayChange] = None
    """The folder that image paths are relative to, and may not leave. Unset: they are relative to the data file."""
    raw: bool = False
    """Give plain-text prompts to the model as they are, and not as a user message."""
    shuffle: bool = True
    """Draw the prompts in a new random order in each epoch."""
    max_prompt_tokens: int | None = Field(default=None, ge=1)
    """Leave out longer prompts, and say how many. Unset: a prompt that fills the model's context is an error."""
