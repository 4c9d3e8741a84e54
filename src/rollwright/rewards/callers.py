"""Call a reward function in this process, under a deadline: in a thread, or on the event loop."""

import asyncio
import contextvars
import dis
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from rollwright.rewards import printing, signals
from rollwright.rewards.call import Call, Failure, Outcome
from rollwright.runtime.plugins import code_of, is_async

NEEDS_SIGNALS = Failure("The reward sets a signal handler, which it cannot do in a thread. Give it by its name.")


class Caller(Protocol):
    async def __call__(self, call: Call) -> Outcome:
        """Waiting for a turn does not count towards the deadline."""

    async def close(self) -> None: ...


class InProcess:
    """For async functions, and for callables from Python, whose closures must see the caller's own objects.

    An async function runs on the event loop. Any other runs in a thread, which is abandoned if it overruns.
    """

    def __init__(self, function: Callable[..., Any], timeout: float, at_once: int) -> None:
        self._function, self._timeout, self._turns = function, timeout, asyncio.Semaphore(at_once)

    async def __call__(self, call: Call) -> Outcome:
        try:
            async with self._turns, asyncio.timeout(self._timeout):
                with printing.limited():
                    return await self._attempt(call)
        except TimeoutError:
            return Failure.late(self._timeout)

    async def close(self) -> None:
        pass

    async def _attempt(self, call: Call) -> Outcome:
        try:
            on_loop = is_async(self._function)
            result = self._function(*call.args, **call.kwargs) if on_loop else await self._in_thread(call)
            if inspect.isawaitable(result):  # from a lambda or a decorator too
                result = await result
        except (Exception, SystemExit) as error:
            return Failure.of(error)
        return result if isinstance(result, Failure) else call.read(result)

    async def _in_thread(self, call: Call) -> object:
        future: Future[object] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            with signals.watched() as attempts:
                try:
                    result = self._function(*call.args, **call.kwargs)
                except (Exception, SystemExit) as error:
                    result = Failure.of(error)
            future.set_result(NEEDS_SIGNALS if attempts else result)

        threading.Thread(
            target=contextvars.copy_context().run, args=[run], name="rollwright-reward", daemon=True
        ).start()
        return await asyncio.wrap_future(future)


def waits(function: Callable[..., Any]) -> bool:
    """Whether it is async and awaits something."""
    code = code_of(function)
    return is_async(function) and (code is None or any(each.opname == "SEND" for each in dis.get_instructions(code)))
