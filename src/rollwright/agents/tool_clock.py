"""Time a rollout's tools, without the waits that are no fault of theirs: for the model, and for a free sandbox."""

import asyncio
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

from rollwright.runtime.pause_gate import PauseGate


class ToolClock:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._gate = PauseGate()
        self._pauses = 0

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Let the tools that are called within find this clock, through `queueing`."""
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def deadline(self, seconds: float) -> AbstractAsyncContextManager[None]:
        return self._gate.deadline(seconds)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hold the deadlines still. Any thread may do so, and pauses may overlap."""
        self._loop.call_soon_threadsafe(self._count_pause, 1)
        try:
            yield
        finally:
            self._loop.call_soon_threadsafe(self._count_pause, -1)

    def _count_pause(self, change: int) -> None:
        self._pauses += change
        if self._pauses:
            self._gate.shut()
        else:
            self._gate.open()


_CURRENT: ContextVar[ToolClock | None] = ContextVar("tool_clock", default=None)


def queueing() -> AbstractContextManager[None]:
    """Pause the clock of the tool that calls this, if a tool does."""
    clock = _CURRENT.get()
    return nullcontext() if clock is None else clock.paused()
