"""Run users' functions away from the run's event loop, so that one that blocks can still be timed out."""

import asyncio
import contextvars
import ctypes
import inspect
import logging
import queue
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, TypeVar

from rollwright.core.errors import describe_failure
from rollwright.runtime.plugins import is_async

log = logging.getLogger(__name__)

T = TypeVar("T")
Deadline = Callable[[], AbstractAsyncContextManager[Any]]
_Outcome = tuple[Any, BaseException | None]

BLOCKED_SECONDS = 3.0
_GRACE_SECONDS = 1.0


class Raised(Exception):
    """What a user's function raised, wrapped so that a `SystemExit` or a `TimeoutError` is not taken for the run's."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(describe_failure(error))
        self.error = error


class _Abandoned(BaseException):
    pass


class SideLoop:
    """The event loop that all async functions share, as their clients and locks must.

    If one blocks it, those that have not yet begun go to a new one.
    """

    def __init__(self) -> None:
        self._loops: list[tuple[asyncio.AbstractEventLoop, threading.Thread]] = []

    async def run(self, start: Callable[[], Awaitable[Any]], deadline: Deadline, grace: float) -> _Outcome:
        outcome: Future[_Outcome] = Future()
        begun: Future[asyncio.Task[Any]] = Future()
        once = threading.Lock()

        async def guarded() -> None:
            if once.acquire(blocking=False) and (task := asyncio.current_task()):
                begun.set_result(task)
                try:
                    outcome.set_result((await start(), None))
                except BaseException as error:
                    outcome.set_result((None, error))

        has_begun, ended = asyncio.wrap_future(begun), asyncio.wrap_future(outcome)
        try:
            while not begun.done():  # waiting for a turn does not count towards the deadline
                asyncio.run_coroutine_threadsafe(guarded(), loop := self._loop())
                await asyncio.wait([has_begun], timeout=BLOCKED_SECONDS)
                if not begun.done() and loop is self._loop():
                    self._leave_blocked()
            async with deadline():
                return await asyncio.shield(ended)
        except BaseException:
            if not once.acquire(blocking=False):
                (task := begun.result()).get_loop().call_soon_threadsafe(task.cancel)
                await to_its_end(asyncio.wait([ended], timeout=grace))
            raise

    def close(self) -> None:
        while self._loops:
            (loop := self._loops.pop()[0]).call_soon_threadsafe(loop.stop)

    def _loop(self) -> asyncio.AbstractEventLoop:
        if not self._loops:
            self._open()
        return self._loops[-1][0]

    def _open(self) -> None:
        def serve() -> None:
            with asyncio.Runner(loop_factory=lambda: loop):
                loop.run_forever()

        loop = asyncio.new_event_loop()
        self._loops.append((loop, thread := threading.Thread(target=serve, name="rollwright-agents", daemon=True)))
        thread.start()

    def _leave_blocked(self) -> None:
        if len(self._loops) == 1 and (frame := sys._current_frames().get(self._loops[0][1].ident or 0)):
            frames = [each for each, _ in traceback.walk_stack(frame) if each.f_code.co_flags & inspect.CO_COROUTINE]
            where = "".join(f" at {each.f_code.co_filename}, line {each.f_lineno}," for each in frames[:1])
            log.warning(
                "An async function blocks%s and holds up all the others. Await that call, or use a plain def.", where
            )
        self._open()


class Lane:
    """For one rollout. Its plain functions all run on one thread, as a database connection or a browser may demand."""

    def __init__(self, side: SideLoop) -> None:
        self._side = side
        self._jobs: queue.SimpleQueue[_Job | None] | None = None

    def beside(self) -> "Lane":
        return Lane(self._side)

    async def call(
        self,
        function: Callable[..., Any],
        arguments: dict[str, Any],
        deadline: Deadline = nullcontext,
        grace: float = _GRACE_SECONDS,
    ) -> Any:
        """Raises `Raised`. A function that is late or cancelled is interrupted, and has `grace` seconds to clean up."""

        def start() -> Any:
            return function(**arguments)

        result, error = await (self._side.run if is_async(function) else self._on_thread)(start, deadline, grace)
        if inspect.isawaitable(awaitable := result):  # from a lambda or a decorator
            result, error = await self._side.run(lambda: awaitable, deadline, grace)
        if error is not None:
            raise Raised(error)
        return result

    def close(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
        self._jobs = None

    async def _on_thread(self, start: Callable[[], Any], deadline: Deadline, grace: float) -> _Outcome:
        def serve(jobs: queue.SimpleQueue[_Job | None]) -> None:
            while job := jobs.get():
                job.run()

        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            threading.Thread(target=serve, args=[self._jobs], name="rollwright-tool", daemon=True).start()
        self._jobs.put(job := _Job(start))
        ended = asyncio.wrap_future(job.outcome)
        try:
            async with deadline():
                return await asyncio.shield(ended)
        except BaseException:
            job.interrupt()
            try:
                await to_its_end(asyncio.wait([ended], timeout=grace))
            finally:
                if not job.outcome.done():  # as in a long sleep; the next call gets a new thread
                    self.close()
            raise


class _Job:
    """An interruption is raised in its thread as soon as that runs Python code, and never in a later job."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self.outcome: Future[_Outcome] = Future()
        self._start, self._context = start, contextvars.copy_context()
        self._turn, self._is_wanted = threading.Lock(), True
        self._thread: int | None = None

    def run(self) -> None:
        try:
            try:
                with self._turn:
                    self._thread = threading.get_ident() if self._is_wanted else None
                ending: _Outcome = self._thread and self._context.run(self._start), None
            finally:
                with self._turn:
                    self._thread = None
                    if not self._is_wanted:  # this takes the place of one that is still on its way
                        _abandon(threading.get_ident())
        except BaseException as error:
            ending = None, error
        self.outcome.set_result(ending)

    def interrupt(self) -> None:
        with self._turn:
            self._is_wanted = False
            if self._thread is not None:
                _abandon(self._thread)


def _abandon(thread: int) -> None:
    """It must never be taken back: Python 3.11 would look for it ever after, and hang under a profiler or debugger."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Abandoned))


async def to_its_end(work: Coroutine[Any, Any, T]) -> T:
    """A cancellation is held back until the work, which must have a deadline of its own, is done."""
    task, cancelled = asyncio.ensure_future(work), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        raise cancelled
    return task.result()
