"""Choose the thread for each call of a user's function, keep its time, and interrupt it when it is late.

Python can interrupt only its main thread, and there even a regular expression or a huge power, which on any other
thread would freeze the process. So the run's own event loop lives on another thread, and the main thread serves users'
functions: async ones on an event loop that they all share, and plain ones that compute. A plain call that would hold
others up there gets a thread of its own, on which it is left behind if it is late.
"""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from rollwright.core.errors import Stopped
from rollwright.runtime import watchdog
from rollwright.runtime.supervisor import ChildProcess
from rollwright.runtime.threads import LoopThread, PlainThread, UserCall, current_call, is_idle, start_thread

log = logging.getLogger(__name__)

BLOCKED_SECONDS = 3.0
"""An async function that holds its event loop for so long is warned of. If it was left behind, the loop is given up."""
FROZEN_SECONDS = 30.0
"""The watchdog kills a process that is frozen for so much longer than the timeout of any call in it."""
STOP_SECONDS = 5.0
"""Once a stop is requested, a call that holds it up may take so long in all."""
_IDLE_SECONDS = 0.1
"""Plain calls queue for so long behind one that waits on the main thread."""
_TICK_SECONDS = 0.02


class Dispatcher:
    """There is one for the process, as there is one main thread."""

    def __init__(self) -> None:
        self.main: LoopThread | None = None
        self.is_stopping = False
        self._until: Future[None] = Future()
        self._spare: LoopThread | None = None
        """The event loop for when the main thread is lost, or is not the run's."""
        self._lock = threading.RLock()
        self._calls: set[UserCall] = set()
        self._waited: defaultdict[object, int] = defaultdict(int)
        """For each plain function, its calls that waited less those that did not, kept between 0 and 4."""
        self._main_idle_seconds = 0.0
        self._warned: set[object] = set()
        self._watchdog: ChildProcess | None = None
        self._announced: set[str] = set()
        self._is_monitored = self._is_yielding = False

    def submit(self, call: UserCall) -> None:
        with self._lock:
            self._calls.add(call)
            if call.title not in self._announced:  # it may freeze the process before the next tick
                self._send_heartbeat()
            if not self._is_monitored:
                self._is_monitored = True
                start_thread(self._monitor)
            self._assign(call)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark a wait that is the run's doing, as for a free sandbox. It does not count towards a call's timeout."""
        call = current_call.get()
        if call is None:
            yield
            return
        call.pauses += 1
        try:
            yield
        finally:
            call.pauses -= 1

    @contextlib.contextmanager
    def serving(self, until: Future[None]) -> Iterator[Callable[[], object]]:
        """Give a function that waits for `until`. On the main thread, it serves calls meanwhile."""
        if threading.current_thread() is not threading.main_thread():
            yield until.result
            return
        outer = self.main, self._until  # a callback may start a run of its own
        outer_handler = signal.signal(watchdog.INTERRUPT, self._interrupt)
        outer_loop = asyncio._get_running_loop()  # a notebook's, which stands still until the cell ends
        asyncio._set_running_loop(None)
        main = LoopThread()
        self.main, self._until = main, until
        try:
            yield lambda: main.serve(until)
        finally:
            with self._lock:
                self.main, self._until = outer
                if self._watchdog is not None:
                    with self._watchdog as process:
                        process.kill()
                self._watchdog, self._announced = None, set()
            main.close()
            asyncio._set_running_loop(outer_loop)
            signal.signal(watchdog.INTERRUPT, outer_handler or signal.SIG_DFL)

    def _assign(self, call: UserCall) -> None:
        thread = self._event_loop() if call.is_async else call.own_thread or self._main_for(call) or PlainThread()
        if thread is not call.thread:
            call.thread = thread
            thread.submit(call)

    def _main_for(self, call: UserCall) -> LoopThread | None:
        """Return the main thread, unless this plain call would hold up others there, or be held up for long."""
        main = self.main
        should_overlap = self._waited[call.code] >= 2 and not call.limits.holds_up_stop  # those come one at a time
        if main is None or main.async_calls or should_overlap or not call.limits.may_use_main:
            return None
        holder = main.running
        is_held = holder is not None and (holder.is_left_behind or self._main_idle_seconds > _IDLE_SECONDS)
        return None if is_held else main

    def _event_loop(self) -> LoopThread:
        """Async functions share one loop, as their clients must, for as long as that is not lost."""
        for thread in filter(None, [self.main, self._spare]):
            is_lost = thread.holder and thread.holder.is_left_behind and thread.held_seconds > BLOCKED_SECONDS
            if not is_lost:
                return thread
        self._spare = LoopThread()
        start_thread(self._spare.loop.run_forever)
        return self._spare

    def _monitor(self) -> None:
        """Tick for as long as there are calls."""
        then, cpu_then, work_then = time.monotonic(), _main_cpu_seconds(), time.process_time()
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                now, cpu_now, work_now = time.monotonic(), _main_cpu_seconds(), time.process_time()
                seconds = min(now - then, _IDLE_SECONDS + work_now - work_then)  # not the time of a Ctrl-Z
                for thread in filter(None, [self.main, self._spare]):
                    self._watch_loop(thread, seconds)
                if self.main is not None:
                    self._watch_main(self.main, seconds, cpu_now - cpu_then)
                for call in list(self._calls):
                    self._watch_call(call, seconds)
                self._send_heartbeat()
                if not self._calls:
                    self._is_monitored = False
                    return
            then, cpu_then, work_then = now, cpu_now, work_now

    def _watch_loop(self, thread: LoopThread, seconds: float) -> None:
        thread.tick(seconds)
        call = thread.holder
        if call and call.is_async and thread.held_seconds > BLOCKED_SECONDS and call.code not in self._warned:
            self._warned.add(call.code)
            log.warning("The %s blocks all async functions. Await its slow call, or use a plain def.", call.title)

    def _watch_main(self, main: LoopThread, seconds: float, cpu_seconds: float) -> None:
        is_waiting = main.held_seconds > 0 and not self._is_yielding and is_idle(seconds, cpu_seconds)
        self._main_idle_seconds = self._main_idle_seconds + seconds if is_waiting else 0.0
        if main.held_seconds > 0 and main.needs_interrupt:
            signal.pthread_kill(threading.main_thread().ident or 0, watchdog.INTERRUPT)

    def _watch_call(self, call: UserCall, seconds: float) -> None:
        holder = call.thread.running if isinstance(call.thread, LoopThread) else None
        is_on_own_thread = call.own_thread is not None and not call.is_async
        if call.ended.done():
            if holder is not call:
                self._calls.remove(call)
                self._waited[call.code] = min(4, max(0, self._waited[call.code] + (1 if call.has_waited else -1)))
        elif call.cancelled_at and (call.is_late or not is_on_own_thread):  # its object needs that thread to close
            if time.monotonic() - call.cancelled_at > call.limits.grace:
                if call.own_thread is not None and is_on_own_thread:
                    call.own_thread.close()
                call.end()
        elif self.is_stopping and call.limits.holds_up_stop and call.seconds > STOP_SECONDS:
            log.warning("The %s holds up the stop, so it is interrupted.", call.title)
            call.end(error=Stopped(f"The {call.title} was interrupted by a stop."))
            call.cancel()
        else:
            if not call.begun.locked() and not isinstance(call.thread, PlainThread):
                self._assign(call)
            self._keep_time(call, holder, seconds)

    def _keep_time(self, call: UserCall, holder: UserCall | None, seconds: float) -> None:
        """Time in which another call holds the thread is that one's, as long as that one's own clock runs."""
        is_others_time = holder is not None and holder is not call and holder.is_timed and not holder.ended.done()
        awaits_turn = holder is None and not call.begun.locked()
        if call.is_timed and not is_others_time and not awaits_turn:
            if call.seconds > (call.limits.timeout or 0):
                call.is_late = True
                call.cancel()
            call.seconds += seconds if call.seconds else _TICK_SECONDS  # it may have begun just now

    def _interrupt(self, number: int, frame: object) -> None:
        """Handle the signal of the monitor or of the watchdog, on the main thread."""
        call = self.main and self.main.running
        if call and self.main and self.main.needs_interrupt:
            call.is_interrupted = True
            raise asyncio.CancelledError
        if call and not self._is_yielding:  # it holds the interpreter, so let the other threads run for a moment
            try:
                self._is_yielding = True
                time.sleep(5 * _TICK_SECONDS)
            finally:
                self._is_yielding = False

    def _send_heartbeat(self) -> None:
        """Heartbeats end with the run, so a function that never gives the main thread back counts as frozen."""
        if self.main is None or (self._until.done() and self._calls):
            return
        if self._watchdog is None:
            command = [sys.executable, "-P", watchdog.__file__, str(os.getpid())]
            self._watchdog = ChildProcess(command, follows_parent=True, stdin=subprocess.PIPE, bufsize=0)
        assert self._watchdog.stdin is not None
        self._announced = {call.title for call in self._calls}
        limit = max((FROZEN_SECONDS + (call.limits.timeout or FROZEN_SECONDS) for call in self._calls), default=0)
        with contextlib.suppress(BrokenPipeError):
            self._watchdog.stdin.write(f"{limit} {' or the '.join(sorted(self._announced))}\n".encode())


def _main_cpu_seconds() -> float:
    if sys.platform != "linux":  # no other has a clock for each thread
        return time.process_time()
    return time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident or 0))


dispatcher = Dispatcher()
os.register_at_fork(after_in_child=lambda: Dispatcher.__init__(dispatcher))
