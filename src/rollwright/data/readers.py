"""Read the rows of a source of any kind, one at a time."""

import glob
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from rollwright.core.errors import InputError, describe_failure, suggest
from rollwright.core.text_files import open_text
from rollwright.data.columns import TOO_DEEP, Row, is_too_deep
from rollwright.data.config import GYM_PREFIX, VERIFIERS_PREFIX, Reading, is_function
from rollwright.data.text_readers import read_json_array, read_json_lines, read_table
from rollwright.data.verifiers_rows import verifiers_rows
from rollwright.runtime.plugins import Parameters, load_plugin, name_of, require_signature

log = logging.getLogger(__name__)

MAX_ROWS = 20_000_000
"""All rows are read at the start, so a function that gives more is taken for one that never ends."""
# A problem's seed is the task's plus its index, so held-out problems must start far away.
_GYM_TRAINING = {"size": 2000, "seed": 0}
_GYM_HELD_OUT = {"size": 200, "seed": 1_000_000_000}
_PARQUET = (".parquet", ".parq", ".pq")
_ARROW_BATCH = 256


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
            if is_too_deep(value):
                raise InputError(f"{where} {TOO_DEEP}.")
            if isinstance(value, (dict, Mapping)):
                yield where, value
            elif isinstance(value, str):
                yield where, {"prompt": value}
            else:
                kind = type(value).__name__
                raise InputError(f'{where} is a {kind}. Each row must be an object, like {{"prompt": "..."}}.')
    if where is None:
        raise InputError(f"{name} holds no rows.")


def is_columnar(config: Reading) -> bool:
    """Whether the rows come through Arrow, which gives each object the keys of all the others, with nulls."""
    source = config.path
    if isinstance(source, Path):
        return source.is_dir() or source.suffix.lower() in _PARQUET
    return not (isinstance(source, list | tuple) or callable(source) or is_function(source))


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
    elif isinstance(source, str) and source.startswith(VERIFIERS_PREFIX):
        rows = verifiers_rows(source.removeprefix(VERIFIERS_PREFIX), config.task_options, held_out=held_out)
    elif callable(source) or (isinstance(source, str) and is_function(source)):
        rows = _function_rows(source, config.task_options, held_out=held_out)
    elif isinstance(source, Path | str):
        rows = _dataset_rows(_open_dataset(source, config, held_out=held_out))
    else:
        rows = _dataset_rows(source) if hasattr(source, "column_names") else iter(source or ())
    return [(name, enumerate(rows, 1))]


def _read_file(path: Path, config: Reading) -> Iterator[tuple[int, Any]]:
    """The suffix tells the format. Under an unknown one, text is JSON if it begins like JSON, and else a table."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".xlsx", ".xls", ".ods", ".zip"):
        raise InputError(f"{path} is a workbook or a zip archive. Save it as CSV in UTF-8, or unpack it.")
    if suffix in _PARQUET:
        yield from enumerate(_parquet_rows(path), 1)
        return
    with open_text(path) as file:
        is_json = suffix in (".json", ".jsonl") or file.first_character in ("{", "[", '"')
        if suffix in (".csv", ".tsv") or not is_json:
            yield from read_table(file, "\t" if suffix == ".tsv" else ",", config)
        elif file.first_character == "[":
            yield from read_json_array(file)
        else:
            yield from read_json_lines(file)


def _matching(path: Path) -> dict[Path, str]:
    """Return each file of a pattern with a name that no other has, since the ids of its rows begin with that."""
    pattern = glob.escape(str(path)).replace("[*]", "*")
    if files := list(map(Path, sorted(glob.glob(pattern, recursive=True)))):  # noqa: PTH207
        home = os.path.commonpath([each.parent for each in files])
        return {each: str(each.relative_to(home)) for each in files}
    neighbours = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
    raise InputError(f"The data file {path} does not exist.{suggest(path.name, neighbours)}")


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # it takes a second, as `datasets` does

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(_ARROW_BATCH):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from error


def _open_dataset(source: Path | str, config: Reading, *, held_out: bool) -> Any:
    """Load one split from the hub, from a folder that is a copy of it, or from one that `save_to_disk` wrote."""
    import datasets

    is_saved = Path(source, "state.json").exists() or Path(source, "dataset_dict.json").exists()
    try:
        loaded = datasets.load_from_disk(str(source)) if is_saved else datasets.load_dataset(str(source), config.subset)
    except Exception as error:  # the hub client and each format have their own kinds
        what = f"{source} is a folder, and not a data set. Name a file in it"
        if isinstance(source, str):
            what = f"{source!r} is not a file here, and the hub did not give it as a data set. Check data.subset too"
        raise InputError(f"{what}. The cause: {' '.join(str(error).split())[:400]}") from error
    if not isinstance(loaded, dict):
        return loaded
    usual = ["test", "validation"] if held_out else ["train"]
    wanted = [config.split] if config.split else usual
    for split in wanted:
        if split in loaded:
            return loaded[split]
    raise InputError(f"{source} has no split {wanted[0]!r}, only {', '.join(loaded)}. Choose one with split.")


def _dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    if dataset.format["type"] != "custom":  # a user's own transform is kept
        if "Image(" in repr(dataset.features):  # Arrow gives images as files, and not decoded
            for table in dataset.with_format("arrow").iter(_ARROW_BATCH):
                yield from table.to_pylist()
            return
        dataset = dataset.with_format(None)
    yield from dataset


def _function_rows(source: str | Callable[..., Any], options: Mapping[str, Any], *, held_out: bool) -> Iterator[Any]:
    function = load_plugin(source, "data source")
    arguments = dict(options)
    if "held_out" in Parameters(function).named:
        arguments.setdefault("held_out", held_out)
    require_signature(function, "data source", "def rows(held_out=False, **data.task_options)", **arguments)
    name = f"The data source {name_of(function)}"
    try:
        rows = function(**arguments)
        if not isinstance(rows, Iterable) or isinstance(rows, str | bytes | Mapping):
            raise InputError(f"{name} must return or yield rows, but it gave {rows!r:.80}.")
        for count, row in enumerate(rows):
            if count == MAX_ROWS:
                raise InputError(f"{name} gave more than {MAX_ROWS:,} rows. It must come to an end.")
            yield dict(row) if isinstance(row, Mapping) else row
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{name} failed:\n{describe_failure(error)}") from error


def gym_rows(task: str, options: Mapping[str, Any], *, held_out: bool) -> Iterator[dict[str, Any]]:
    """Each row carries the task's settings, so that its grader can be made again."""
    settings = (_GYM_HELD_OUT if held_out else _GYM_TRAINING) | dict(options)
    for row in gym_task(task, settings):
        yield row | {"data_source": task, "task_options": settings}


def gym_task(task: str, settings: Mapping[str, Any]) -> Any:
    try:
        factory = import_module("reasoning_gym.factory")
    except ImportError as error:
        raise InputError("reasoning-gym is not installed. Install `rollwright[gym]`.") from error
    if task not in factory.DATASETS:
        raise InputError(f"reasoning-gym has no task {task!r}.{suggest(task, factory.DATASETS)}")
    try:
        return factory.create_dataset(task, **settings)
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(f"The reasoning-gym task {task!r} refuses its task_options: {error}") from error
