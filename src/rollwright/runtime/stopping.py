"""Turn Ctrl-C, SIGTERM and SIGUSR1 into a request to save and exit."""

import asyncio
import logging
import signal
import threading
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger(__name__)


class Stopped(Exception):
    """Work was broken off because a stop was requested."""


class Stop:
    def __init__(self) -> None:
        self._requested: asyncio.Future[None] | None = None
        self._signalled = False

    @property
    def is_requested(self) -> bool:
        return self._signalled

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        """Only the main thread can take signals. In any other, the run is left to its caller."""
        main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1) if main else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def begin_again(self) -> None:
        """Until the next loop begins there is nothing to save, so a signal interrupts at once."""
        self._requested = None

    async def unless_requested(self, work: Coroutine[Any, Any, T]) -> T:
        """The result of `work`, or `Stopped` once it has been cancelled."""
        self._requested = self._requested or asyncio.get_running_loop().create_future()
        if self._requested.done():
            work.close()
            raise Stopped
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self._requested]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            await asyncio.wait([task])
        if task.cancelled():
            raise Stopped
        return task.result()

    def _handle(self, number: int, frame: object) -> None:
        requested = self._requested
        # Until the loop begins there is nothing to save. A scheduler may send two signals, so only Ctrl-C insists.
        if requested is None or requested.get_loop().is_closed() or (self._signalled and number == signal.SIGINT):
            raise KeyboardInterrupt
        if not self._signalled:
            self._signalled = True
            requested.get_loop().call_soon_threadsafe(_announce, requested)


def _announce(requested: asyncio.Future[None]) -> None:
    log.warning("Saving and stopping, once any update in hand is done. Ctrl-C quits without saving.")
    requested.set_result(None)
