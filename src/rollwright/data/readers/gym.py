"""Generate the problems of a reasoning-gym task."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

from rollwright.core.errors import InputError, suggest

# A problem's seed is the task's plus its index, so held-out problems must start far away.
_TRAINING, _HELD_OUT = {"size": 2000, "seed": 0}, {"size": 200, "seed": 1_000_000_000}


def generate(task: str, options: Mapping[str, Any], *, held_out: bool) -> Iterator[dict[str, Any]]:
    """Each row carries the task's settings, so that its grader can be made again."""
    settings = (_HELD_OUT if held_out else _TRAINING) | dict(options)
    for row in make_task(task, settings):
        yield row | {"data_source": task, "task_options": settings}


def make_task(task: str, settings: Mapping[str, Any]) -> Any:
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
