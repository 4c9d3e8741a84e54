"""Generate rows with a user's function, or with a task of reasoning-gym."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import import_module
from typing import Any

from rollwright.core.errors import InputError, describe_failure, suggest
from rollwright.runtime.plugins import Parameters, load_plugin, name_of, require_signature

MAX_ROWS = 20_000_000
"""All rows are read at the start, so a function that gives more is taken for one that never ends."""
# A problem's seed is the task's plus its index, so held-out problems must start far away.
_GYM_TRAINING = {"size": 2000, "seed": 0}
_GYM_HELD_OUT = {"size": 200, "seed": 1_000_000_000}


def function_rows(source: str | Callable[..., Any], options: Mapping[str, Any], *, held_out: bool) -> Iterator[Any]:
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
