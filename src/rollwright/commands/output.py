"""Keep standard output for a command's data."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

from rollwright.runs.files import to_json


@contextmanager
def json_lines() -> Iterator[Callable[[Any], None]]:
    """Yield a function that prints a row. All else that is printed, by users' code too, goes to standard error."""
    with ExitStack() as stack:
        output = sys.stdout
        output.flush()
        if sys.stdout is sys.__stdout__:  # child processes and C libraries write to the descriptor
            output = stack.enter_context(os.fdopen(os.dup(1), "w", encoding="utf-8"))
            os.dup2(2, 1)
            stack.callback(os.dup2, output.fileno(), 1)
        stack.enter_context(redirect_stdout(sys.stderr))
        yield lambda row: print(to_json(row), file=output)
