"""Read the rows of a source of any kind, one at a time."""

import glob
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rollwright.core.errors import InputError, suggest
from rollwright.core.text_files import open_text
from rollwright.data.cells import TOO_DEEP, is_too_deep
from rollwright.data.columns import Row
from rollwright.data.config import GYM_PREFIX, Reading, is_function
from rollwright.data.readers.arrow import dataset_rows, open_dataset, parquet_rows
from rollwright.data.readers.generated import function_rows, gym_rows
from rollwright.data.readers.json_rows import read_json_array, read_json_lines
from rollwright.data.readers.tables import read_table
from rollwright.runtime.plugins import name_of

log = logging.getLogger(__name__)


def source_name(source: object, fallback: str = "data") -> str:
    if callable(source):
        return name_of(source)
    if isinstance(source, Path) or is_function(source):
        return Path(str(source)).name
    return source if isinstance(source, str) else fallback


def read_rows(config: Reading, name: str | None = None, *, held_out: bool = False) -> Iterator[tuple[str, Row]]:
    """Yield each row after its id, such as `train.jsonl:12`: its line, or its number where there are no lines."""
    name = name or source_name(config.path)
    where = None
    for part, values in _parts(config, name, held_out=held_out):
        for number, value in values:
            where = f"{part}:{number}"
            if isinstance(value, (dict, Mapping)):
                yield where, value
            elif isinstance(value, str):
                yield where, {"prompt": value}
            else:
                kind = type(value).__name__
                raise InputError(f'{where} is a {kind}. Each row must be an object, like {{"prompt": "..."}}.')
    if where is None:
        raise InputError(f"{name} holds no rows.")


def _parts(config: Reading, name: str, *, held_out: bool) -> list[tuple[str, Iterator[tuple[int, Any]]]]:
    """Return the name and the numbered values of each file. A source that is no file is one part."""
    source = config.path
    if isinstance(source, Path) and not source.is_dir():
        if unused := [key for key in ("subset", "split", "task_options") if getattr(config, key)]:
            log.warning("%s is a file, so %s does not apply to it.", name, unused[0])
        files = {source: name} if source.exists() else _matching(source)
        return [(part, _read_file(path, config)) for path, part in files.items()]
    if isinstance(source, str) and source.startswith(GYM_PREFIX):
        rows = gym_rows(source.removeprefix(GYM_PREFIX), config.task_options, held_out=held_out)
    elif callable(source) or (isinstance(source, str) and is_function(source)):
        rows = function_rows(source, config.task_options, held_out=held_out)
    elif isinstance(source, Path | str):
        rows = dataset_rows(open_dataset(source, config, held_out=held_out))
    else:
        rows = dataset_rows(source) if hasattr(source, "column_names") else iter(source or ())
    return [(name, _numbered(rows, name))]


def _read_file(path: Path, config: Reading) -> Iterator[tuple[int, Any]]:
    """The suffix tells the format. Under an unknown one, text is JSON if it begins like JSON, and else a table."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".xlsx", ".xls", ".ods", ".zip"):
        raise InputError(f"{path} is a workbook or a zip archive. Save it as CSV in UTF-8, or unpack it.")
    if suffix in (".parquet", ".parq", ".pq"):
        yield from _numbered(parquet_rows(path), path.name)
        return
    with open_text(path) as file:
        is_json = suffix in (".json", ".jsonl") or file.first_character in ("{", "[", '"')
        if suffix in (".csv", ".tsv") or not is_json:
            yield from read_table(file, "\t" if suffix == ".tsv" else ",", config)
        elif file.first_character == "[":
            yield from read_json_array(file)
        else:
            yield from read_json_lines(file)


def _numbered(rows: Iterable[Any], name: str) -> Iterator[tuple[int, Any]]:
    """Number the rows that have no lines, and check their depth, as the readers of text do for theirs."""
    for number, row in enumerate(rows, 1):
        if is_too_deep(row):
            raise InputError(f"{name}:{number} {TOO_DEEP}.")
        yield number, row


def _matching(path: Path) -> dict[Path, str]:
    """Return each file of a pattern with a name that no other has, since the ids of its rows begin with that."""
    pattern = glob.escape(str(path)).replace("[*]", "*")
    if files := list(map(Path, sorted(glob.glob(pattern, recursive=True)))):  # noqa: PTH207
        home = os.path.commonpath([each.parent for each in files])
        return {each: str(each.relative_to(home)) for each in files}
    neighbours = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
    raise InputError(f"The data file {path} does not exist.{suggest(path.name, neighbours)}")
