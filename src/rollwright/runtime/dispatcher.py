"""Choose the thread for each call of a user's function, keep its time, and interrupt it when it is late.

Python can interrupt only its main thread, and there even a regular expression or a huge power, which on any other
thread would freeze the process. So the run's own event loop lives on another thread, and the main thread serves users'
functions: async ones on an event loop that they all share, plain ones in turn. A plain function that is seen to wait,
as for a server, gets a thread for each later call, so that those overlap. A late call there is left behind.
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
from rollwright.runtime.threads import Job, LoopThread, ThreadAffinity, current_job, start_thread

log = logging.getLogger(__name__)

BLOCKED_SECONDS = 3.0
"""Async calls wait so long for an event loop whose holder will not be interrupted, and then go to another."""
FROZEN_SECONDS = 30.0
"""The watchdog kills a process that is frozen for so much longer than the timeout of any call in it."""
STOP_SECONDS = 5.0
"""Once a stop is requested, a call that holds it up may take so long in all."""
_WAITING_SECONDS = 0.1
"""A function that is idle on the main thread for so long is one that waits."""
_TICK_SECONDS = 0.02


class Restart(Exception):
    """An object that is bound to the main thread would queue behind others that wait. Make it anew, on its own."""


class Dispatcher:
    """There is one for the process, as there is one main thread."""

    def __init__(self) -> None:
        self.main: LoopThread | None = None
        self.is_stopping = False
        self._until: Future[None] = Future()
        self._spare_loops: list[LoopThread] = []
        self._lock = threading.RLock()
        self._jobs: set[Job] = set()
        self._idle_seconds: defaultdict[object, float] = defaultdict(float)
        self._warned: set[object] = set()
        self._watchdog: ChildProcess | None = None
        self._announced: set[str] = set()
        self._is_monitored = self._is_yielding = False

    def submit(self, job: Job) -> None:
        with self._lock:
            self._jobs.add(job)
            if job.title not in self._announced:  # it may freeze the process before the next tick
                self._send_heartbeat()
            if not self._is_monitored:
                self._is_monitored = True
                start_thread(self._monitor)
            self._assign(job)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark a wait that is the run's doing, as for a free sandbox. It does not count towards a call's timeout."""
        job = current_job.get()
        if job is None:
            yield
            return
        job.pauses += 1
        try:
            yield
        finally:
            job.pauses -= 1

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
        self._idle_seconds.clear()
        try:
            yield lambda: main.serve(until)
        finally:
            main.close()
            with self._lock:
                self.main, self._until = outer
                if self._watchdog is not None:
                    with self._watchdog as process:
                        process.kill()
                self._watchdog, self._announced = None, set()
            asyncio._set_running_loop(outer_loop)
            signal.signal(watchdog.INTERRUPT, outer_handler or signal.SIG_DFL)

    def _assign(self, job: Job) -> None:
        thread = self._free_loop() if job.is_async else self._thread_for_plain(job)
        if thread is not job.thread:
            job.thread = thread
            thread.submit(job)

    def _thread_for_plain(self, job: Job) -> ThreadAffinity | LoopThread:
        main, affinity = self.main, job.affinity or ThreadAffinity()
        holder = main and main.running
        if main is None or affinity.jobs is not None or (holder and holder.cancelled_at and holder.ended.done()):
            return affinity
        if affinity.is_on_main:
            if holder and affinity.may_restart and self._waits(job) and job.begun.acquire(blocking=False):
                job.end(error=Restart())
            return main
        # The function that holds the main thread may be waiting for this very call.
        is_held = holder and self._waits(holder) and main.held_seconds > _WAITING_SECONDS
        return affinity if (is_held or self._waits(job)) and not job.limits.needs_main() else main

    def _free_loop(self) -> LoopThread:
        """Return the first event loop that is not blocked. Async functions share it, as their clients must."""
        for thread in filter(None, [self.main, *self._spare_loops]):
            holder = thread.holder
            if holder is None or thread.held_seconds <= BLOCKED_SECONDS:
                return thread
            if thread is self.main and not holder.ended.done() and (holder.is_timed or not self._waits(holder)):
                return thread  # the holder will be interrupted
        spare = LoopThread()
        self._spare_loops.append(spare)
        start_thread(spare.loop.run_forever)
        return spare

    def _waits(self, job: Job) -> bool:
        return self._idle_seconds[job.code] >= _WAITING_SECONDS

    def _monitor(self) -> None:
        """Tick for as long as there are jobs."""
        then, cpu_then = time.monotonic(), _main_cpu_seconds()
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                now, cpu_now = time.monotonic(), _main_cpu_seconds()
                self._watch_main(cpu_now - cpu_then)
                for thread in filter(None, [self.main, *self._spare_loops]):
                    self._watch_loop(thread, now - then)
                for job in list(self._jobs):
                    self._watch_job(job, now - then)
                self._send_heartbeat()
                if not self._jobs:
                    self._is_monitored = False
                    return
            then, cpu_then = now, cpu_now

    def _watch_main(self, cpu_seconds: float) -> None:
        """Judge how the main thread spent the last tick, and interrupt a cancelled job that has held it since."""
        if self.main is None or self.main.holder is None:
            return
        job, running = self.main.holder, self.main.running
        if job is running and job.needs_interrupt:
            signal.pthread_kill(threading.main_thread().ident or 0, watchdog.INTERRUPT)
        if self._is_yielding:
            self._idle_seconds[job.code] = 0.0
        elif not self._waits(job):
            # A busy machine makes any function look idle for a tick or two, so computing counts several times over.
            idle = _TICK_SECONDS if running and running.code == job.code else -_TICK_SECONDS
            self._idle_seconds[job.code] = max(0.0, self._idle_seconds[job.code] + idle - 8 * cpu_seconds)

    def _watch_loop(self, thread: LoopThread, seconds: float) -> None:
        job = thread.running
        thread.held_seconds = thread.held_seconds + seconds if job and job is thread.holder else 0.0
        thread.holder = job
        if job and job.is_async and thread.held_seconds > BLOCKED_SECONDS and job.code not in self._warned:
            self._warned.add(job.code)
            log.warning("The %s blocks all async functions. Await its slow call, or use a plain def.", job.title)

    def _watch_job(self, job: Job, seconds: float) -> None:
        holder = job.thread.running if isinstance(job.thread, LoopThread) else None
        if job.ended.done() and holder is not job:
            self._jobs.remove(job)
            if job.affinity is None and isinstance(job.thread, ThreadAffinity) and self._waits(job):
                # One that waited only once, as for an import, returns to the main thread after 50 brief calls.
                self._idle_seconds[job.code] = self._idle_seconds[job.code] - _TICK_SECONDS if job.was_brief else 1.1
        elif not job.begun.locked():
            if isinstance(job.thread, LoopThread):
                self._assign(job)
        elif job.cancelled_at:
            if time.monotonic() - job.cancelled_at > job.limits.grace:
                if job.affinity is not None and not job.is_async:
                    job.affinity.close()
                job.end()
        elif self.is_stopping and job.limits.holds_up_stop and job.seconds > STOP_SECONDS:
            log.warning("The %s holds up the stop, so it is interrupted.", job.title)
            job.end(error=Stopped(f"The {job.title} was interrupted by a stop."))
            job.cancel()
        # Time in which another job holds the thread is that one's, as long as that one's own clock runs.
        elif job.is_timed and (holder in (None, job) or not holder.is_timed or holder.ended.done()):
            if job.seconds > (job.limits.timeout or 0):
                job.is_late = True
                job.cancel()
            job.seconds += seconds if job.seconds else _TICK_SECONDS  # it may have begun just now

    def _interrupt(self, number: int, frame: object) -> None:
        """Handle the signal of the monitor or of the watchdog, on the main thread."""
        job = self.main and self.main.running
        if job and job.needs_interrupt:
            job.is_interrupted = True
            raise asyncio.CancelledError
        if job and not self._is_yielding:  # it holds the interpreter, so let the other threads run for a moment
            try:
                self._is_yielding = True
                time.sleep(5 * _TICK_SECONDS)
            finally:
                self._is_yielding = False

    def _send_heartbeat(self) -> None:
        """Once the run is over they cease, so a function that never gives the main thread back counts as frozen."""
        if self.main is None or (self._until.done() and self._jobs):
            return
        if self._watchdog is None:
            command = [sys.executable, "-P", watchdog.__file__, str(os.getpid())]
            self._watchdog = ChildProcess(command, follows_parent=True, stdin=subprocess.PIPE, bufsize=0)
        assert self._watchdog.stdin is not None
        self._announced = {job.title for job in self._jobs}
        limit = max((FROZEN_SECONDS + (job.limits.timeout or FROZEN_SECONDS) for job in self._jobs), default=0)
        with contextlib.suppress(BrokenPipeError):
            self._watchdog.stdin.write(f"{limit} {' or the '.join(sorted(self._announced))}\n".encode())


def _main_cpu_seconds() -> float:
    if sys.platform != "linux":  # no other has a clock for each thread
        return time.process_time()
    return time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident or 0))


dispatcher = Dispatcher()
os.register_at_fork(after_in_child=lambda: Dispatcher.__init__(dispatcher))
