"""Call a reward function in worker processes, each call under a deadline and a limit on memory."""

import asyncio
import codecs
import contextlib
import math
import os
import pickle
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections import deque
from typing import Any

import psutil

from rollwright.core.errors import RunError
from rollwright.rewards.call import Call, Failure, Outcome
from rollwright.rewards.printing import Allowance
from rollwright.rewards.worker import Assignment, frame
from rollwright.runtime import trace

_START_TIMEOUT = 600.0
_MEMORY_CHECK_SECONDS = 0.1
_LONGEST_ROUND = 64

_Answer = asyncio.Future[tuple[Outcome, list[trace.Span]]]
_Waiting = tuple[bytes, _Answer]


class InWorkers:
    """For functions known by name. A worker that overruns or dies is replaced.

    While many calls wait, a worker is sent a round of them at once, since waking it costs more than most rewards.
    """

    def __init__(self, assignment: Assignment, workers: int, memory_gb: float) -> None:
        self._assignment, self._workers, self._memory_gb = assignment, workers, memory_gb
        self._waiting: deque[_Waiting] = deque()
        self._serving: set[asyncio.Task[Any] | None] = set()
        self._idle: list[Process] = []
        self._allowances: dict[Process, Allowance] = {}
        self._relays: set[asyncio.Task[None]] = set()

    async def __call__(self, call: Call) -> Outcome:
        try:
            message = frame((call, trace.current_track()))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            return Failure(f"The row cannot be sent to the reward's process ({error}). Pass the reward as a callable.")
        answer: _Answer = asyncio.get_running_loop().create_future()
        self._waiting.append((message, answer))
        if len(self._serving) < self._workers:
            self._serving.add(asyncio.create_task(self._serve()))
        outcome, spans = await answer
        trace.absorb(spans)
        return outcome

    async def close(self) -> None:
        for task in (tasks := list(filter(None, self._serving))):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._serving.clear()
        while self._waiting:
            self._waiting.pop()[1].cancel()
        while self._idle:
            await _stop(self._idle.pop())
        if self._relays:
            await asyncio.wait(self._relays, timeout=1)

    async def _serve(self) -> None:
        try:
            while self._waiting:
                if not self._idle:
                    self._idle.append(await self._start())
                if (worker := self._idle.pop()).returncode is None:  # or an idle one's death would fail a call
                    await self._serve_round(worker)
        except Exception as error:
            while self._waiting:
                if not (answer := self._waiting.pop()[1]).done():
                    answer.set_exception(error)
        finally:
            self._serving.discard(asyncio.current_task())

    async def _serve_round(self, worker: Process) -> None:
        """A small share of those that wait, so that a slow call holds up few, and the workers end together."""
        size = min(_LONGEST_ROUND, math.ceil(len(self._waiting) / (8 * self._workers)))
        calls = deque(each for _ in range(size) if not (each := self._waiting.popleft())[1].done())
        watch = asyncio.create_task(self._kill_if_too_large(worker))
        if worker in self._allowances:
            self._allowances[worker].renew(len(calls))
        try:
            _send(worker, b"".join(message for message, _ in calls))
            while calls:
                _settle(calls, await _receive(worker, self._assignment.timeout))
        except BaseException as error:
            status = await _stop(worker)
            if not isinstance(error, TimeoutError | EOFError | ConnectionError):
                raise
            is_late = isinstance(error, TimeoutError) or status == -signal.SIGALRM
            _settle(calls, (self._failure(status, is_late=is_late, is_too_large=watch.done() and watch.result()), []))
        else:
            if watch.done():  # it was killed just after it had answered
                await _stop(worker)
            else:
                self._idle.append(worker)
        finally:
            watch.cancel()
            self._waiting.extendleft(reversed(calls))

    def _failure(self, status: int | None, *, is_late: bool, is_too_large: bool) -> Failure:
        if is_late:
            return Failure.late(self._assignment.timeout)
        if is_too_large:
            text = f"The reward took more than {self._memory_gb:g} GB (reward.memory_gb)."
            return Failure(text, ("MemoryError",), is_overrun=True)
        return Failure(f"The reward's process died, with exit status {status}.")

    async def _start(self) -> Process:
        # Not multiprocessing, which would import the user's script again. A session of its own keeps Ctrl-C away.
        command = (sys.executable, "-P", "-u", "-c", "from rollwright.rewards.worker import serve; serve()")
        worker = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True
        )
        self._allowances[worker] = Allowance()
        self._relays.add(relay := asyncio.create_task(self._relay(worker)))
        relay.add_done_callback(self._relays.discard)
        try:
            _send(worker, frame(self._assignment))
            await _receive(worker, _START_TIMEOUT)
        except BaseException as error:
            status = await _stop(worker)
            if isinstance(error, EOFError | ConnectionError | TimeoutError):
                raise RunError(f"A process for the reward did not start (exit status {status}).") from error
            raise
        return worker

    async def _relay(self, worker: Process) -> None:
        """Pass on what the reward, or a program that it starts, prints."""
        assert worker.stderr is not None
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        try:
            while chunk := await worker.stderr.read(1 << 16):
                with contextlib.suppress(OSError):  # the worker must not block because the terminal is gone
                    print(self._allowances[worker].spend(decoder.decode(chunk)), end="", file=sys.stderr, flush=True)
        finally:
            del self._allowances[worker]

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


def _send(worker: Process, messages: bytes) -> None:
    assert worker.stdin is not None
    worker.stdin.write(messages)


async def _receive(worker: Process, timeout: float) -> Any:
    assert worker.stdout is not None
    async with asyncio.timeout(timeout):
        size = int.from_bytes(await worker.stdout.readexactly(8))
        return pickle.loads(await worker.stdout.readexactly(size))


def _settle(calls: deque[_Waiting], reply: Any) -> None:
    if not (answer := calls.popleft()[1]).done():
        answer.set_result(reply)


def _kill(worker: Process) -> None:
    """End a worker, and whatever the reward started from it."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker.pid, signal.SIGKILL)


async def _stop(worker: Process) -> int | None:
    _kill(worker)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(worker.wait(), 10)
    return worker.returncode
