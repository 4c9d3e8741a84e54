"""Keep what a reward prints short, and free of secrets."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TextIO

from rollwright.core.redaction import scrubbed

PER_CALL = 10_000
_MARK = f"\n[... cut: a reward may print {PER_CALL:,} characters in each call ...]\n"


class Allowance:
    """So many characters may still be printed."""

    def __init__(self, calls: int = 1) -> None:
        self.renew(calls)

    def renew(self, calls: int) -> None:
        self._left = PER_CALL * calls

    def spend(self, text: str) -> str:
        """The part of the text that may be printed, with a mark where the allowance runs out."""
        if self._left < 0:
            return ""
        kept: str = scrubbed(text)[: self._left]
        self._left -= len(text)
        return kept + _MARK if self._left < 0 else kept


_allowance: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


class _Limited:
    """Stands in for a standard stream. Only what is written within a reward's call is cut."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.calls = stream, 0

    def write(self, text: str) -> int:
        allowance = _allowance.get()
        self.stream.write(text if allowance is None else allowance.spend(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def limited() -> Iterator[None]:
    """For one call in this process. Calls overlap, so the last to end puts the real streams back."""
    stand_ins = {}
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        stand_ins[name] = stand_in = stream if isinstance(stream, _Limited) else _Limited(stream)
        stand_in.calls += 1
        setattr(sys, name, stand_in)
    token = _allowance.set(Allowance())
    try:
        yield
    finally:
        _allowance.reset(token)
        for name, stand_in in stand_ins.items():
            stand_in.calls -= 1
            if not stand_in.calls and getattr(sys, name) is stand_in:
                setattr(sys, name, stand_in.stream)
