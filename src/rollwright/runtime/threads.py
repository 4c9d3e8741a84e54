"""One call of a user's function, and the two kinds of thread that can run it: a plain one, and an event loop's."""

import asyncio
import contextlib
import inspect
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

current_job: ContextVar["Job | None"] = ContextVar("current_job", default=None)

_PATIENCE_SECONDS = 0.5
"""A job that is cancelled, but not late, has so long to end by itself."""


@dataclass(frozen=True)
class Limits:
    timeout: float | None
    """Seconds for one call, not counting its wait for a turn. None leaves it to the caller to cancel."""
    setting: str = ""
    """The key in the config that holds the timeout."""
    grace: float = 1.0
    """Seconds for a call that is late or cancelled to clean up. After that it is left behind."""
    is_paused: Callable[[], bool] = lambda: False
    """While this holds, the time does not count."""
    holds_up_stop: bool = False
    """The loop does not cancel it on a stop, so the dispatcher does if it takes long."""
    needs_main: Callable[[], bool] = lambda: False
    """While this holds, a plain function stays on the main thread even if it waits."""

    def __str__(self) -> str:
        return f"{self.timeout:g} s ({self.setting})"


@dataclass(eq=False)
class Job:
    title: str
    start: Callable[[], Any]
    is_async: bool
    limits: Limits
    code: object
    """Jobs with the same `code` are expected to behave alike."""
    affinity: "ThreadAffinity | None"

    def __post_init__(self) -> None:
        self.ended: Future[tuple[Any, BaseException | None]] = Future()
        self.context = copy_context()
        self.context.run(current_job.set, self)
        self.begun = threading.Lock()  # a job that was moved is in two queues, and runs where this is acquired
        self.thread: ThreadAffinity | LoopThread | None = None
        self.task: asyncio.Task[None] | None = None
        self.seconds = self.cancelled_at = 0.0
        self.pauses = 0
        self.is_late = self.is_interrupted = self.was_brief = False

    @property
    def is_timed(self) -> bool:
        return self.limits.timeout is not None and not self.pauses and not self.limits.is_paused()

    @property
    def needs_interrupt(self) -> bool:
        """A cancelled job is interrupted once, and then again and again once its grace is over."""
        is_due = self.is_late or (self.cancelled_at > 0 and time.monotonic() - self.cancelled_at > _PATIENCE_SECONDS)
        return is_due and (not self.is_interrupted or self.ended.done())

    def end(self, result: Any = None, error: BaseException | None = None) -> None:
        with contextlib.suppress(InvalidStateError):  # it had been left behind
            self.ended.set_result((result, error))

    def cancel(self) -> None:
        self.cancelled_at = self.cancelled_at or time.monotonic()
        if self.begun.acquire(blocking=False):
            self.end()
        elif self.task is not None and not self.ended.done():
            self.task.get_loop().call_soon_threadsafe(self._cancel_task, self.task)

    def _cancel_task(self, task: asyncio.Task[None]) -> None:
        if not self.is_interrupted:
            self.is_interrupted = True
            task.cancel()


def start_thread(target: Callable[..., object], *args: object) -> None:
    """It is a daemon, unlike a ThreadPoolExecutor's, so that a function that hangs cannot keep the process alive."""
    threading.Thread(target=target, args=args, name="rollwright", daemon=True).start()


class ThreadAffinity:
    """The plain jobs that share one run on one thread, as a database connection or a browser may demand.

    That is the main thread if the first of them ran there, and else one of its own, where nothing can interrupt them.
    """

    def __init__(self, owner: object = None, *, may_restart: bool = False) -> None:
        self.owner = owner
        self.may_restart = may_restart
        self.is_on_main = False
        self.jobs: queue.SimpleQueue[Job | None] | None = None

    def submit(self, job: Job) -> None:
        if self.jobs is None:
            self.jobs = queue.SimpleQueue()
            start_thread(self._serve, self.jobs)
        self.jobs.put(job)
        if job.affinity is None:
            self.close()

    def close(self) -> None:
        """End the thread after its present job. A later job gets a new one."""
        jobs, self.jobs = self.jobs, None
        if jobs is not None:
            jobs.put(None)

    def _serve(self, jobs: queue.SimpleQueue[Job | None]) -> None:
        for job in iter(jobs.get, None):
            if job.begun.acquire(blocking=False):
                try:
                    began = time.monotonic()
                    result = job.context.run(job.start)
                    job.was_brief = time.monotonic() - began < 0.001
                    job.end(result)
                except BaseException as error:
                    job.end(error=error)


class LoopThread:
    """Runs async jobs on an event loop, and plain ones between their steps."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_task_factory(self._create_task)
        self.holder: Job | None = None
        """The job that was running at the dispatcher's last tick, and has been for `held_seconds`."""
        self.held_seconds = 0.0
        self._owners: WeakKeyDictionary[asyncio.Task[Any], Job | None] = WeakKeyDictionary()
        self._plain: Job | None = None

    @property
    def running(self) -> Job | None:
        """The job whose code has the thread at this moment, be it in a task that the job has started."""
        task = asyncio.current_task(self.loop)
        return self._plain if task is None else self._owners.get(task)

    def submit(self, job: Job) -> None:
        self.loop.call_soon_threadsafe(self._begin, job)

    def serve(self, until: Future[None]) -> None:
        ended = asyncio.wrap_future(until, loop=self.loop)
        while not until.done():  # a signal that arrives at another thread does not wake this one to handle it
            self.loop.run_until_complete(asyncio.wait([ended], timeout=0.1))

    def close(self) -> None:
        """Cancel what the functions have left running, and give it a moment to end."""
        tasks = asyncio.all_tasks(self.loop)
        for task in tasks:
            task.cancel()
        if tasks:
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=1))
        self.loop.close()

    def _begin(self, job: Job) -> None:
        if job.thread is not self or not job.begun.acquire(blocking=False):
            return
        if job.is_async:
            job.context.run(self.loop.create_task, self._run_async(job))
            return
        if job.affinity is not None:
            job.affinity.is_on_main = True
        asyncio._set_running_loop(None)  # so that the function may call asyncio.run
        try:
            try:
                self._plain = job
                result = job.context.run(job.start)
            finally:
                self._plain = None
                asyncio._set_running_loop(self.loop)
            job.end(result)
        except BaseException as error:
            _fail(job, error)

    async def _run_async(self, job: Job) -> None:
        try:
            job.task = asyncio.current_task()
            result = None if job.cancelled_at else job.start()
            job.end(await result if inspect.isawaitable(result) else result)
        except BaseException as error:
            _fail(job, error)

    def _create_task(self, loop: Any, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coroutine, loop=loop, **options)
        self._owners[task] = current_job.get()
        return task


def _fail(job: Job, error: BaseException) -> None:
    job.end(error=error)
    if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
        raise error
