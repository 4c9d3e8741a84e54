"""Keep what a reward prints short, and free of secrets."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TextIO

from rollwright.core.redaction import scrubbed

PER_CALL = 10_000
_MARK = f"\n[... cut: a reward may print {PER_CALL:,} characters in each call ...]\n"


class PrintLimit:
    """Counts the characters that some calls may still print."""

    def __init__(self, calls: int = 1) -> None:
        self._left = PER_CALL * calls

    def spend(self, text: str) -> str:
        """Return the part of the text that may be printed, with a mark where the limit is reached."""
        if self._left < 0:
            return ""
        kept: str = scrubbed(text)[: self._left]
        self._left -= len(text)
        return kept + _MARK if self._left < 0 else kept


_limit: ContextVar[PrintLimit | None] = ContextVar("print_limit", default=None)


class _Limited:
    """Stands in for a standard stream. Only what is written within a reward's call is cut."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.calls = stream, 0

    def write(self, text: str) -> int:
        limit = _limit.get()
        self.stream.write(text if limit is None else limit.spend(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def limited_printing() -> Iterator[None]:
    """Limit what one call in this process prints. Calls overlap, so the last to end puts the real streams back."""
    stand_ins = {}
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        stand_ins[name] = stand_in = stream if isinstance(stream, _Limited) else _Limited(stream)
        stand_in.calls += 1
        setattr(sys, name, stand_in)
    token = _limit.set(PrintLimit())
    try:
        yield
    finally:
        _limit.reset(token)
        for name, stand_in in stand_ins.items():
            stand_in.calls -= 1
            if not stand_in.calls and getattr(sys, name) is stand_in:
                setattr(sys, name, stand_in.stream)
