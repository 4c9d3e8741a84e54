"""Turn Ctrl-C, SIGTERM and SIGUSR1 into a request to save and exit."""

import asyncio
import logging
import os
import signal
import socket
import threading
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rollwright.core.errors import Stopped
from rollwright.runtime.dispatcher import dispatcher

T = TypeVar("T")

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Stop:
    def __init__(self) -> None:
        self._requested: asyncio.Future[None] | None = None
        self._signalled = False
        self._wakeups: socket.socket | None = None

    @property
    def is_requested(self) -> bool:
        return self._signalled or (self._requested is not None and self._requested.done())

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        """Listen within the block. Only the main thread can, so in any other the run is left to its caller."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        # Handlers wait while a user's function keeps the main thread in C. The wake-up socket is written to at once.
        self._wakeups, writer = socket.socketpair()
        writer.setblocking(False)
        with self._wakeups, writer:
            outer_socket = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
            outer_handlers = {number: signal.signal(number, self._handle) for number in _SIGNALS}
            try:
                yield
            finally:
                dispatcher.is_stopping = False
                signal.set_wakeup_fd(outer_socket)
                for number, handler in outer_handlers.items():
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def begin_again(self) -> None:
        """Until the next loop begins there is nothing to save, so a signal interrupts at once."""
        self._requested = None

    async def unless_requested(self, work: Coroutine[Any, Any, T]) -> T:
        """Return the result of `work`, or cancel it and raise `Stopped`."""
        if self._requested is None:
            self._requested = asyncio.get_running_loop().create_future()
            if self._wakeups is not None:
                asyncio.get_running_loop().add_reader(self._wakeups, self._read_wakeups, self._wakeups)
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
        self._signalled = dispatcher.is_stopping = True
        requested.get_loop().call_soon_threadsafe(self._request)

    def _read_wakeups(self, wakeups: socket.socket) -> None:
        if set(wakeups.recv(4096)).intersection(_SIGNALS):
            self._request()

    def _request(self) -> None:
        if self._requested is not None and not self._requested.done():
            log.warning("Saving and stopping, once any update in hand is done. Ctrl-C quits without saving.")
            self._requested.set_result(None)
            dispatcher.is_stopping = True


def _after_fork_in_child() -> None:
    """A child that a user's function forks, as `multiprocessing` does, must end on a signal and not stop the run."""
    signal.set_wakeup_fd(-1)
    for number in _SIGNALS:
        if isinstance(getattr(signal.getsignal(number), "__self__", None), Stop):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


os.register_at_fork(
    before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS),
    after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS),
    after_in_child=_after_fork_in_child,
)
