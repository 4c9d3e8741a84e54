"""Three ways to call a reward function under a deadline: in worker processes, in threads, and on the event loop."""

import asyncio
import contextlib
import contextvars
import dis
import inspect
import os
import pickle
import signal
import sys
import threading
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, cast

import psutil

from rollwright import trace
from rollwright.errors import RunError
from rollwright.plugins import code_of, is_async
from rollwright.rewards import signals
from rollwright.rewards.call import Call, Failure, Outcome
from rollwright.rewards.worker import Assignment, frame

NEEDS_SIGNALS = Failure("The reward sets a signal handler, which it cannot do in a thread. Give it by its name.")

_START_TIMEOUT = 600.0
_MEMORY_CHECK_SECONDS = 0.1


class Caller(Protocol):
    async def __call__(self, call: Call) -> Outcome:
        """Waiting for a turn does not count towards the deadline."""

    async def close(self) -> None: ...


class InWorkers:
    """For functions known by name. A worker that overruns or dies is replaced."""

    def __init__(self, assignment: Assignment, workers: int, memory_gb: float) -> None:
        self._assignment, self._turns, self._memory_gb = assignment, asyncio.Semaphore(workers), memory_gb
        self._idle: list[Process] = []

    async def __call__(self, call: Call) -> Outcome:
        try:
            message = frame((call, trace.current_track()))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            return Failure(f"The row cannot be sent to the reward's process ({error}). Pass the reward as a callable.")
        async with self._turns:
            worker = self._idle.pop() if self._idle else await self._start()
            watch = asyncio.create_task(self._kill_if_too_large(worker))
            try:
                outcome, spans = await _exchange(worker, message, self._assignment.timeout)
            except BaseException as error:
                status = await _stop(worker)
                if isinstance(error, TimeoutError):
                    return _late(self._assignment.timeout)
                if not isinstance(error, EOFError | ConnectionError):
                    raise
                if watch.done() and watch.result():
                    text = f"The reward took more than {self._memory_gb:g} GB (reward.memory_gb)."
                    return Failure(text, ("MemoryError",), is_overrun=True)
                return Failure(f"The reward's process died, with exit status {status}.")
            finally:
                watch.cancel()
            if watch.done():  # it was killed just after it had answered
                await _stop(worker)
            else:
                self._idle.append(worker)
            trace.absorb(spans)
            return cast(Outcome, outcome)

    async def close(self) -> None:
        while self._idle:
            await _stop(self._idle.pop())

    async def _start(self) -> Process:
        # Not multiprocessing, which would import the user's script again. A session of its own keeps Ctrl-C away.
        command = (sys.executable, "-P", "-u", "-c", "from rollwright.rewards.worker import serve; serve()")
        worker = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, start_new_session=True)
        try:
            await _exchange(worker, frame(self._assignment), _START_TIMEOUT)
        except BaseException as error:
            status = await _stop(worker)
            if isinstance(error, EOFError | ConnectionError | TimeoutError):
                raise RunError(f"A process for the reward did not start (exit status {status}).") from error
            raise
        return worker

    async def _kill_if_too_large(self, worker: Process) -> bool:
        """By resident memory, its children's too. A limit on address space would stop a reward from importing torch."""
        while worker.returncode is None:
            await asyncio.sleep(_MEMORY_CHECK_SECONDS)
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(worker.pid)
                if sum(each.memory_info().rss for each in (root, *root.children(True))) > self._memory_gb * 1e9:
                    _kill(worker)
                    return True
        return False


async def _exchange(worker: Process, message: bytes, timeout: float) -> Any:
    assert worker.stdin is not None and worker.stdout is not None
    async with asyncio.timeout(timeout):
        worker.stdin.write(message)
        await worker.stdin.drain()
        size = int.from_bytes(await worker.stdout.readexactly(8))
        return pickle.loads(await worker.stdout.readexactly(size))


def _kill(worker: Process) -> None:
    """End a worker, and whatever the reward started from it."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker.pid, signal.SIGKILL)


async def _stop(worker: Process) -> int | None:
    _kill(worker)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(worker.wait(), 10)
    return worker.returncode


class InProcess:
    """For async functions, and for callables from Python, whose closures must see the caller's own objects.

    An async function runs on the event loop. Any other runs in a thread, which is abandoned if it overruns.
    """

    def __init__(self, function: Callable[..., Any], timeout: float, at_once: int) -> None:
        self._function, self._timeout, self._turns = function, timeout, asyncio.Semaphore(at_once)

    async def __call__(self, call: Call) -> Outcome:
        try:
            async with self._turns, asyncio.timeout(self._timeout):
                return await self._attempt(call)
        except TimeoutError:
            return _late(self._timeout)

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


def _late(timeout: float) -> Failure:
    return Failure(f"The reward took more than {timeout:g} s (reward.timeout).", ("TimeoutError",), is_overrun=True)


def waits(function: Callable[..., Any]) -> bool:
    """Whether it is async and awaits something."""
    code = code_of(function)
    return is_async(function) and (code is None or any(each.opname == "SEND" for each in dis.get_instructions(code)))
