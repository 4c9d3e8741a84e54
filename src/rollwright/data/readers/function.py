"""Rows from a user's function."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from rollwright.core.errors import InputError, describe_failure
from rollwright.runtime.plugins import Parameters, load_plugin, name_of, require_signature

MOST_ROWS = 20_000_000
"""All rows are read at the start, so a function that gives more is taken for one that never ends."""


def generate(source: str | Callable[..., Any], options: Mapping[str, Any], *, held_out: bool) -> Iterator[Any]:
    function = load_plugin(source, "data source")
    arguments = ({"held_out": held_out} if "held_out" in Parameters(function).named else {}) | dict(options)
    require_signature(function, "data source", "def rows(held_out=False, **data.task_options)", **arguments)
    name = f"The data source {name_of(function)}"
    try:
        rows = function(**arguments)
        if not isinstance(rows, Iterable) or isinstance(rows, str | bytes | Mapping):
            raise InputError(f"{name} must return or yield rows, but it gave {rows!r:.80}.")
        for count, row in enumerate(rows):
            if count == MOST_ROWS:
                raise InputError(f"{name} gave more than {MOST_ROWS:,} rows. It must come to an end.")
            yield dict(row) if isinstance(row, Mapping) else row
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{name} failed:\n{describe_failure(error)}") from error
