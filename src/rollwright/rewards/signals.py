"""Notice a reward that tries to set a signal handler from a thread, as math-verify does for its timeouts.

That raises, and many rewards catch every exception and return 0, so the attempt itself has to be seen.
"""

import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_attempts: ContextVar[list[int] | None] = ContextVar("attempts", default=None)


@contextmanager
def watched() -> Iterator[list[int]]:
    """The signals that this thread asks for meanwhile."""
    _observe()
    attempts: list[int] = []
    token = _attempts.set(attempts)
    try:
        yield attempts
    finally:
        _attempts.reset(token)


@functools.cache
def _observe() -> None:
    """`signal.signal` looks this function up on each call, however it was imported. It goes on doing what it did."""
    module: Any = importlib.import_module("_signal")
    original = module.signal

    def signal(number: int, handler: object) -> object:
        if (attempts := _attempts.get()) is not None:
            attempts.append(number)
        return original(number, handler)

    module.signal = signal
