"""One call of a user's function, and the two kinds of thread that can run it: a plain one, and an event loop's."""

import asyncio
import contextlib
import functools
import inspect
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

current_call: ContextVar["UserCall | None"] = ContextVar("current_call", default=None)

_PATIENCE_SECONDS = 0.5
"""A call that is cancelled, but not late, has so long to end by itself."""
_BRIEF_SECONDS = 0.002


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
    may_use_main: bool = True
    """If not, each plain call gets a thread of its own."""

    def __str__(self) -> str:
        return f"{self.timeout:g} s ({self.setting})"


def is_idle(seconds: float, cpu_seconds: float) -> bool:
    """Whether a thread has spent this time waiting. One that computes gets more than a tenth, on a busy machine too."""
    return seconds > _BRIEF_SECONDS and cpu_seconds < seconds / 10


@dataclass(eq=False)
class UserCall:
    title: str
    start: Callable[[], Any]
    is_async: bool
    limits: Limits
    code: object
    """Calls with the same `code` are expected to behave alike."""
    own_thread: "PlainThread | None"

    def __post_init__(self) -> None:
        self.ended: Future[tuple[Any, BaseException | None]] = Future()
        self._context = copy_context()
        self.begun = threading.Lock()  # a call that was moved is in two queues, and runs where this is acquired
        self.thread: PlainThread | LoopThread | None = None
        self.task: asyncio.Task[None] | None = None
        self.seconds = self.cancelled_at = 0.0
        self.pauses = 0
        self.is_late = self.is_interrupted = self.has_waited = self.tried_signals = False

    @property
    def is_timed(self) -> bool:
        return self.limits.timeout is not None and not self.pauses and not self.limits.is_paused()

    @property
    def is_left_behind(self) -> bool:
        return self.cancelled_at > 0 and self.ended.done()

    @property
    def needs_interrupt(self) -> bool:
        """A cancelled call is interrupted once, and then again and again once its grace is over."""
        is_due = self.is_late or (self.cancelled_at > 0 and time.monotonic() - self.cancelled_at > _PATIENCE_SECONDS)
        return is_due and (not self.is_interrupted or self.ended.done())

    def in_context(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run it in the caller's context. That is copied, or this call would be in a cycle and keep its arguments."""
        context = self._context.copy()
        context.run(current_call.set, self)
        return context.run(function, *args)

    def run_plain(self) -> Any:
        began, cpu_began = time.monotonic(), time.thread_time()
        try:
            return self.in_context(self.start)
        finally:
            self.has_waited = is_idle(time.monotonic() - began, time.thread_time() - cpu_began)

    def end(self, result: Any = None, error: BaseException | None = None) -> None:
        with contextlib.suppress(InvalidStateError):  # it had been left behind
            self.ended.set_result((result, error))

    def cancel(self) -> None:
        self.cancelled_at = self.cancelled_at or time.monotonic()
        task = self.task
        if self.begun.acquire(blocking=False):
            self.end()
        elif task is not None and not self.ended.done():
            task.get_loop().call_soon_threadsafe(self._cancel_task, task)

    def _cancel_task(self, task: asyncio.Task[None]) -> None:
        if not self.is_interrupted:
            self.is_interrupted = True
            task.cancel()


def start_thread(target: Callable[..., object], *args: object) -> None:
    """It is a daemon, unlike a ThreadPoolExecutor's, so that a function that hangs cannot keep the process alive."""
    threading.Thread(target=target, args=args, name="rollwright", daemon=True).start()


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Call it on a thread of its own. The call cannot be cancelled."""
    ended: Future[T] = Future()
    ended.set_running_or_notify_cancel()

    def run() -> None:
        try:
            ended.set_result(function())
        except BaseException as error:
            ended.set_exception(error)

    start_thread(run)
    return ended


class Inbox:
    """Hands callbacks to an event loop from other threads, in order, and wakes it once for all that have gathered.

    `call_soon_threadsafe` wakes it for each, with a system call at which the threads trade the interpreter's lock.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._is_woken = loop, False
        self._callbacks: deque[tuple[Any, ...]] = deque()

    @classmethod
    @functools.lru_cache(8)
    def of(cls, loop: asyncio.AbstractEventLoop) -> "Inbox":
        return cls(loop)

    def put(self, callback: Callable[..., object], *args: object) -> None:
        self._callbacks.append((callback, *args))
        if not self._is_woken:
            self._is_woken = True
            self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_woken = False
        while self._callbacks:
            self._loop.call_soon(*self._callbacks.popleft())


class PlainThread:
    """Runs one plain call, or all those of an object that must stay on one thread, such as a browser."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[UserCall | None] | None = None

    def submit(self, call: UserCall) -> None:
        if self._calls is None:
            self._calls = queue.SimpleQueue()
            start_thread(self._serve, self._calls)
        self._calls.put(call)
        if call.own_thread is None:
            self.close()

    def close(self) -> None:
        """End the thread after its present call. A later call gets a new one."""
        calls, self._calls = self._calls, None
        if calls is not None:
            calls.put(None)

    def _serve(self, calls: queue.SimpleQueue[UserCall | None]) -> None:
        for call in iter(calls.get, None):
            if call.begun.acquire(blocking=False):
                try:
                    call.end(call.run_plain())
                except BaseException as error:
                    call.end(error=error)


class LoopThread:
    """Runs async calls on an event loop, and plain ones while it has none of those."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_task_factory(self._create_task)
        self._inbox = Inbox(self.loop)
        self.async_calls: set[UserCall] = set()
        self.holder: UserCall | None = None
        """The call that was running at the dispatcher's last tick, and has been for `held_seconds`."""
        self.held_seconds = 0.0
        self._has_turned = threading.Event()
        self._has_turned.set()
        self._owners: WeakKeyDictionary[asyncio.Task[Any], UserCall | None] = WeakKeyDictionary()
        self._plain: UserCall | None = None

    @property
    def running(self) -> UserCall | None:
        """The call whose code has the thread at this moment, be it in a task that the call has started."""
        task = asyncio.current_task(self.loop)
        if task is None:
            return self._plain
        owner = self._owners.get(task)
        return owner if owner in self.async_calls else None

    @property
    def needs_interrupt(self) -> bool:
        """A task that a call has started may serve other calls too, so it gets a whole timeout of its own."""
        call = self.running
        if call is None or call is not self.holder or not call.needs_interrupt:
            return False
        is_own_task = asyncio.current_task(self.loop) is call.task
        return is_own_task or self.held_seconds > (call.limits.timeout or _PATIENCE_SECONDS)

    def tick(self, seconds: float) -> None:
        """Note who holds the thread. A task that is busy but lets the loop turn does not hold it."""
        call, has_turned = self.running, self._has_turned.is_set()
        self.held_seconds = self.held_seconds + seconds if call and call is self.holder and not has_turned else 0.0
        self.holder = call
        if has_turned:
            self._has_turned.clear()
            self.loop.call_soon_threadsafe(self._has_turned.set)

    def submit(self, call: UserCall) -> None:
        self._inbox.put(self._begin, call)

    def serve(self, until: Future[Any]) -> None:
        ended = asyncio.wrap_future(until, loop=self.loop)
        while not until.done():  # a signal that arrives at another thread does not wake this one to handle it
            self.loop.run_until_complete(asyncio.wait([ended], timeout=0.1))

    def close(self) -> None:
        """Finish the calls of any run on another thread. Then cancel the tasks that functions have left running."""
        for call in [each for each in self.async_calls if not each.cancelled_at]:
            self.serve(call.ended)
        tasks = asyncio.all_tasks(self.loop)
        for task in tasks:
            task.cancel()
        if tasks:
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=1))
        self.loop.close()

    def _begin(self, call: UserCall) -> None:
        if call.thread is self and self.async_calls and not call.is_async:
            call.thread = None  # it would stall those, so the dispatcher chooses again
        if call.thread is not self or not call.begun.acquire(blocking=False):
            return
        if call.is_async:
            self.async_calls.add(call)
            call.in_context(self.loop.create_task, self._run_async(call))
            return
        asyncio._set_running_loop(None)  # so that the function may call asyncio.run
        try:
            try:
                self._plain = call
                result = call.run_plain()
            finally:
                self._plain = None
                asyncio._set_running_loop(self.loop)
            call.end(result)
        except BaseException as error:
            _fail(call, error)

    async def _run_async(self, call: UserCall) -> None:
        try:
            try:
                call.task = asyncio.current_task()
                result = None if call.cancelled_at else call.start()
                result = await result if inspect.isawaitable(result) else result
            finally:
                self.async_calls.discard(call)
                call.task = None  # or `_owners` would keep both for good
            call.end(result)
        except BaseException as error:
            _fail(call, error)

    def _create_task(self, loop: Any, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coroutine, loop=loop, **options)
        self._owners[task] = current_call.get()
        return task


def _fail(call: UserCall, error: BaseException) -> None:
    call.end(error=error)
    if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
        raise error
