"""Three ways to call a reward function under a deadline: in worker processes, in threads, and on the event loop."""

import asyncio
import contextlib
import inspect
import os
import pickle
import signal
import sys
import threading
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Protocol

from rollwright.errors import RunError, describe_failure
from rollwright.rewards.function import to_reward
from rollwright.rewards.worker import Assignment, frame
from rollwright.types import Reward

_START_TIMEOUT = 600.0
_ASYNC_CALLS = 256


class Caller(Protocol):
    async def __call__(self, arguments: Mapping[str, Any]) -> Reward | str:
        """The reward, or why there is none. Raises TimeoutError; waiting for a turn does not count towards that."""

    async def close(self) -> None: ...


class InWorkers:
    """For functions known by name. A worker that overruns or dies is replaced."""

    def __init__(self, assignment: Assignment, workers: int) -> None:
        self._assignment, self._turns = assignment, asyncio.Semaphore(workers)
        self._idle: list[Process] = []

    async def __call__(self, arguments: Mapping[str, Any]) -> Reward | str:
        async with self._turns:
            worker = self._idle.pop() if self._idle else await self._start()
            try:
                reply: Reward | str = await _exchange(worker, dict(arguments), self._assignment.timeout)
            except (EOFError, ConnectionError):
                return f"The reward's process died, with exit status {await _stop(worker)}."
            except BaseException:
                await _stop(worker)
                raise
            self._idle.append(worker)
            return reply

    async def close(self) -> None:
        while self._idle:
            await _stop(self._idle.pop())

    async def _start(self) -> Process:
        # Not multiprocessing, which would import the user's script again. A session of its own keeps Ctrl-C away.
        command = (sys.executable, "-P", "-u", "-c", "from rollwright.rewards.worker import serve; serve()")
        worker = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, start_new_session=True)
        try:
            await _exchange(worker, self._assignment, _START_TIMEOUT)
        except BaseException as error:
            status = await _stop(worker)
            if isinstance(error, EOFError | ConnectionError | TimeoutError):
                raise RunError(f"A process for the reward did not start (exit status {status}).") from error
            raise
        return worker


async def _exchange(worker: Process, message: object, timeout: float) -> Any:
    assert worker.stdin is not None and worker.stdout is not None
    async with asyncio.timeout(timeout):
        worker.stdin.write(frame(message))
        await worker.stdin.drain()
        size = int.from_bytes(await worker.stdout.readexactly(8))
        return pickle.loads(await worker.stdout.readexactly(size))


async def _stop(worker: Process) -> int | None:
    """End a worker, and whatever the reward started from it."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker.pid, signal.SIGKILL)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(worker.wait(), 10)
    return worker.returncode


class InProcess:
    """For async functions, and for callables from Python, whose closures must see the caller's own objects.

    An async function runs on the event loop. Any other runs in a thread, which is abandoned if it overruns.
    """

    def __init__(self, function: Callable[..., Any], timeout: float, workers: int) -> None:
        self._function, self._timeout = function, timeout
        self._turns = asyncio.Semaphore(_ASYNC_CALLS if is_async(function) else workers)

    async def __call__(self, arguments: Mapping[str, Any]) -> Reward | str:
        async with self._turns, asyncio.timeout(self._timeout):
            try:
                result = self._function(**arguments) if is_async(self._function) else await self._in_thread(arguments)
                return result.text if isinstance(result, _Failure) else to_reward(await _settled(result))
            except Exception as error:
                return describe_failure(error)

    async def close(self) -> None:
        pass

    async def _in_thread(self, arguments: Mapping[str, Any]) -> object:
        future: Future[object] = Future()
        future.set_running_or_notify_cancel()

        def call() -> None:
            try:
                future.set_result(self._function(**arguments))
            except (Exception, SystemExit) as error:
                future.set_result(_Failure(describe_failure(error)))

        threading.Thread(target=call, name="rollwright-reward", daemon=True).start()
        return await asyncio.wrap_future(future)


class _Failure:
    def __init__(self, text: str) -> None:
        self.text = text


async def _settled(result: object) -> object:
    """A lambda or a decorator may hand back the coroutine of an async function."""
    return await result if inspect.isawaitable(result) else result


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function), type(function).__call__)))
