"""Run users' functions away from the run's event loop, so that one that blocks can still be timed out."""

import asyncio
import contextlib
import contextvars
import ctypes
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from rollwright.errors import describe_failure
from rollwright.plugins import is_async

T = TypeVar("T")
_Outcome = tuple[Any, BaseException | None]
_STUCK_SECONDS = 1.0


class Raised(Exception):
    """What a user's function raised, wrapped so that a `SystemExit` or a `TimeoutError` is not taken for the run's."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(describe_failure(error))
        self.error = error


class _Abandoned(BaseException):
    pass


class SideLoop:
    """The event loop that all async functions share. If one blocks it, later calls get a new one."""

    def __init__(self) -> None:
        self._loops: list[asyncio.AbstractEventLoop] = []
        self._is_stuck = False

    async def run(self, start: Callable[[], Awaitable[Any]], grace: float) -> _Outcome:
        loop, outcome, tasks = self._loop(), Future[_Outcome](), list[asyncio.Task[_Outcome]]()

        async def guarded() -> _Outcome:
            try:
                return await start(), None
            except BaseException as error:
                return None, error

        def begin() -> None:
            tasks.append(loop.create_task(guarded()))
            tasks[0].add_done_callback(
                lambda task: outcome.set_result((None, None) if task.cancelled() else task.result())
            )

        loop.call_soon_threadsafe(begin)
        try:
            return await asyncio.shield(ended := asyncio.wrap_future(outcome))
        except asyncio.CancelledError:
            heard = threading.Event()
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            loop.call_soon_threadsafe(heard.set)
            await asyncio.wait([ended], timeout=_STUCK_SECONDS)
            self._is_stuck |= not heard.is_set() and loop is self._loops[-1]
            await asyncio.wait([ended], timeout=grace)
            raise

    def close(self) -> None:
        while self._loops:
            (loop := self._loops.pop()).call_soon_threadsafe(loop.stop)

    def _loop(self) -> asyncio.AbstractEventLoop:
        def serve(loop: asyncio.AbstractEventLoop) -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.get_loop().run_forever()

        if self._is_stuck or not self._loops:
            self._loops.append(asyncio.new_event_loop())
            self._is_stuck = False
            threading.Thread(target=serve, args=self._loops[-1:], name="rollwright-agents", daemon=True).start()
        return self._loops[-1]


class Lane:
    """For one rollout. Its plain functions all run on one thread, as a database connection or a browser may demand."""

    def __init__(self, side: SideLoop) -> None:
        self._side = side
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def beside(self) -> "Lane":
        return Lane(self._side)

    async def call(self, function: Callable[..., Any], arguments: dict[str, Any], grace: float = 0.0) -> Any:
        """Raises `Raised`. When this is cancelled, so is the function, which then has `grace` seconds to clean up."""

        def start() -> Any:
            return function(**arguments)

        result, error = await (self._side.run if is_async(function) else self._on_thread)(start, grace)
        if inspect.isawaitable(awaitable := result):  # from a lambda or a decorator
            result, error = await self._side.run(lambda: awaitable, grace)
        if error is not None:
            raise Raised(error)
        return result

    def close(self) -> None:
        self._jobs.put(None)
        self._jobs, self._thread = queue.SimpleQueue(), None

    async def _on_thread(self, start: Callable[[], Any], grace: float) -> _Outcome:
        def serve(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
            with contextlib.suppress(_Abandoned):
                while job := jobs.get():
                    job()

        def job() -> None:
            try:
                outcome.set_result((start(), None))
            except BaseException as error:
                if not outcome.done():
                    outcome.set_result((None, error))

        if (thread := self._thread) is None:
            thread = self._thread = threading.Thread(
                target=serve, args=[self._jobs], name="rollwright-tool", daemon=True
            )
            thread.start()
        outcome: Future[_Outcome] = Future()
        self._jobs.put(partial(contextvars.copy_context().run, job))
        try:
            return await asyncio.shield(ended := asyncio.wrap_future(outcome))
        except asyncio.CancelledError:
            if not outcome.done():
                # It is raised as soon as the thread runs Python code, so a loop ends, and a long sleep is left behind.
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Abandoned)
                )
                self.close()
                await asyncio.wait([ended], timeout=grace)
            raise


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
