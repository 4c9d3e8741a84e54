"""From a source of any kind to its rows, one at a time."""

import glob
import logging
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from rollwright.core.errors import InputError, suggest
from rollwright.data.config import GYM_PREFIX, Reading, is_function
from rollwright.data.nesting import TOO_DEEP, is_too_deep
from rollwright.data.readers import arrow, function, gym
from rollwright.data.readers.json_rows import read_array, read_lines
from rollwright.data.readers.tables import read_table
from rollwright.data.readers.text import open_text
from rollwright.runtime.plugins import name_of

log = logging.getLogger(__name__)

Rows = Iterator[tuple[str, Any]]
"""Each with its place, such as `train.jsonl:12`. That is its line, or its number where there are no lines."""


def source_name(source: object, fallback: str) -> str:
    if is_function(source):
        return name_of(source) if callable(source) else Path(str(source)).name
    return source.name if isinstance(source, Path) else source if isinstance(source, str) else fallback


def read_rows(config: Reading, name: str, *, held_out: bool = False) -> Rows:
    source = config.path
    if isinstance(source, Path) and not source.is_dir():
        if unused := [key for key in ("subset", "split", "task_options") if getattr(config, key)]:
            log.warning("%s is a file, so %s does not apply to it.", name, unused[0])
        files = {source: name} if source.exists() else _matching(source)
        return chain.from_iterable(_placed(each, _file(path, config)) for path, each in files.items())
    if isinstance(source, str) and source.startswith(GYM_PREFIX):
        rows = gym.generate(source.removeprefix(GYM_PREFIX), config.task_options, held_out=held_out)
    elif callable(source) or (isinstance(source, str) and is_function(source)):
        rows = function.generate(source, config.task_options, held_out=held_out)
    elif isinstance(source, Path | str):
        rows = arrow.dataset_rows(arrow.open_dataset(source, config, held_out=held_out))
    else:
        rows = arrow.dataset_rows(source) if hasattr(source, "column_names") else iter(source or ())
    return _placed(name, _numbered(rows, name))


def _numbered(rows: Iterator[Any], name: str) -> Iterator[tuple[int, Any]]:
    """For rows that have no lines. The readers of text check the depth of theirs."""
    for number, row in enumerate(rows, 1):
        if is_too_deep(row):
            raise InputError(f"{name}:{number} {TOO_DEEP}.")
        yield number, row


def _placed(name: str, numbered: Iterator[tuple[int, Any]]) -> Rows:
    return ((f"{name}:{number}", row) for number, row in numbered)


def _matching(path: Path) -> dict[Path, str]:
    """Each file with a name that no other has, since the ids of its prompts begin with that."""
    pattern = glob.escape(str(path)).replace("[*]", "*")
    if files := list(map(Path, sorted(glob.glob(pattern, recursive=True)))):  # noqa: PTH207
        home = os.path.commonpath([each.parent for each in files])
        return {each: str(each.relative_to(home)) for each in files}
    neighbours = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
    raise InputError(f"The data file {path} does not exist.{suggest(path.name, neighbours)}")


def _file(path: Path, config: Reading) -> Iterator[tuple[int, Any]]:
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if arrow.is_parquet(path):
        yield from _numbered(arrow.parquet_rows(path), path.name)
        return
    with open_text(path) as text:
        if kind in (".csv", ".tsv") or (kind not in (".json", ".jsonl") and text.first not in ("{", "[", '"')):
            yield from read_table(text, "\t" if kind == ".tsv" else ",", config)
        else:
            yield from read_array(text) if text.first == "[" else read_lines(text)
