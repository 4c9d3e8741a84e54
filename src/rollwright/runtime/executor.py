"""Call a user's function under a deadline, and report a failure in one form. All kinds of plugin go through here."""

import asyncio
import contextlib
import inspect
import operator
import signal
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from functools import partial
from types import FrameType
from typing import Any

from rollwright.core.errors import CallFailed, Stopped
from rollwright.runtime.dispatcher import dispatcher
from rollwright.runtime.event_loop import settle, uncancellable
from rollwright.runtime.plugins import Parameters, code_of, is_async, is_builtin, load_plugin, name_of
from rollwright.runtime.threads import Inbox, Limits, PlainThread, UserCall, current_call

__all__ = ["Executor", "Limits", "NeedsMainThread", "PlainThread"]


class NeedsMainThread(Exception):
    """The function tried to set a signal handler on another thread. Many turn the error into a wrong result."""


class Executor:
    """Runs one function in this process, on the thread that `dispatcher.py` chooses. `WorkerPool` is for processes.

    The function is a callable, `file.py:function`, `package.module:function`, or a name in `builtins`. Its `kind`, such
    as "reward", is for messages. With `offers`, it may name any of those arguments, and gets just those that it names.
    With `watches_signals`, a call may raise `NeedsMainThread`.
    """

    def __init__(
        self,
        function: str | Callable[..., Any],
        kind: str,
        limits: Limits,
        *,
        builtins: Mapping[str, Callable[..., Any]] | None = None,
        offers: Collection[str] = (),
        own_thread: PlainThread | None = None,
        watches_signals: bool = False,
    ) -> None:
        if isinstance(function, str):
            function = (builtins or {}).get(function) or load_plugin(function, kind, builtins or ())
        self.function = function
        self._title = f"{kind} {name_of(function)}"
        self._limits, self._own_thread, self._watches_signals = limits, own_thread, watches_signals
        self._is_async = is_async(function)
        self._code = code_of(function) or type(function)
        self._parameters = Parameters(function).within(offers, kind) if offers else None

    async def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Raises `CallFailed`. A cancellation is passed on to the function, which then has its grace to clean up."""
        result = await self._wait(self._submit(self._bind(args, kwargs), self._is_async))
        if inspect.isawaitable(result):  # from a lambda or a decorator
            return await self._wait(self._submit(lambda: result, is_async=True))
        return result

    def call_blocking(self, /, *args: Any, wrapper: Callable[..., Any] = operator.call, **kwargs: Any) -> Any:
        """Call a plain function from plain code, on any thread. `wrapper` makes the call on the chosen thread."""
        start = self._bind(args, kwargs)
        if is_builtin(self.function):  # it is known to end, and is spared the change of thread
            return start()
        return self._result(self._submit(partial(wrapper, start), is_async=False))

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        return partial(self.function, *args, **(self._parameters.pick(kwargs) if self._parameters else kwargs))

    def _submit(self, start: Callable[[], Any], is_async: bool) -> UserCall:
        if self._watches_signals:
            start = partial(_watching_signals, start)
        call = UserCall(self._title, start, is_async, self._limits, self._code, self._own_thread)
        dispatcher.submit(call)
        return call

    async def _wait(self, call: UserCall) -> Any:
        try:
            await _end_of(call)
        except asyncio.CancelledError:
            call.cancel()
            await uncancellable(asyncio.wait([_end_of(call)]))
            raise
        return self._result(call)

    def _result(self, call: UserCall) -> Any:
        result, error = call.ended.result()
        if call.tried_signals and self._watches_signals:
            raise NeedsMainThread
        if call.is_late:
            raise CallFailed.overran(self._title, str(self._limits))
        if isinstance(error, Stopped):
            raise error
        if error is not None:
            raise CallFailed.raised(self._title, error) from error
        return result


def _end_of(call: UserCall) -> asyncio.Future[None]:
    """Return a future that is done once the call has ended. Cancelling the future leaves the call alone."""
    loop = asyncio.get_running_loop()
    ended = loop.create_future()
    call.ended.add_done_callback(partial(_announce, Inbox.of(loop), ended))
    return ended


def _announce(inbox: Inbox, ended: asyncio.Future[None], _: object) -> None:
    with contextlib.suppress(RuntimeError):  # the loop is closed
        inbox.put(settle, ended)


def _watching_signals(start: Callable[[], Any]) -> Any:
    """Off the main thread, trace which functions are called there from now on."""
    if threading.current_thread() is not threading.main_thread():
        sys.settrace(_note_signals)
    return start()


def _note_signals(frame: FrameType, event: str, argument: object) -> None:
    if frame.f_code is signal.signal.__code__ and (call := current_call.get()) is not None:
        call.tried_signals = True
