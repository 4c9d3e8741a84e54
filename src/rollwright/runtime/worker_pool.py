"""Call a function in worker processes, each call under a deadline and a limit on memory."""

import asyncio
import codecs
import contextlib
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from rollwright.core.errors import CallFailed, RunError
from rollwright.runtime import trace
from rollwright.runtime.event_loop import start_task
from rollwright.runtime.printing import PrintLimit
from rollwright.runtime.supervisor import ChildProcess
from rollwright.runtime.threads import Limits
from rollwright.runtime.worker import encode

_START_SECONDS = 600.0
_POLL_SECONDS = 0.1
_LARGEST_BATCH = 256
# Not multiprocessing, which would import the user's script again.
_COMMAND = (sys.executable, "-P", "-u", "-c", "from rollwright.runtime.worker import serve; serve()")

_Calls = deque[tuple[bytes, asyncio.Future[tuple[Any, list[trace.Span]]]]]
"""Each is a message to a worker, and the future of its reply."""


class WorkerPool:
    """Is called as an `Executor` is. A worker that overruns, dies or stays busy with a cancelled call is replaced.

    `load` is sent to each worker, and returns the function there. While many calls wait, a worker is sent a batch of
    them, since waking it costs more than most rewards.
    """

    def __init__(self, load: Callable[[], Any], title: str, limits: Limits, size: int, memory_gb: float) -> None:
        self._setup = encode(sys.path) + encode((load, title, limits.timeout))
        self._title, self._limits, self._size, self._memory_gb = title, limits, size, memory_gb
        self._waiting: _Calls = deque()
        self._serving: set[asyncio.Task[Any]] = set()
        self._idle: list[_Worker] = []

    async def call(self, *args: Any) -> Any:
        """Raises `CallFailed`."""
        try:
            message = encode((args, trace.current_track()))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise CallFailed(f"The row cannot be sent to the {self._title} ({error}). Pass it as a callable.") from None
        reply = asyncio.get_running_loop().create_future()
        self._waiting.append((message, reply))
        if sum(not task.done() for task in self._serving) < self._size:
            start_task(self._serving, self._serve())
        result, spans = await reply
        trace.absorb(spans)
        if isinstance(result, Exception):
            raise result
        return result

    async def close(self) -> None:
        for task in self._serving:
            task.cancel()
        await asyncio.gather(*self._serving, return_exceptions=True)
        while self._waiting:
            self._waiting.pop()[1].cancel()
        while self._idle:
            await self._idle.pop().stop()

    async def _serve(self) -> None:
        """Keep one worker busy until no call waits."""
        try:
            while self._waiting:
                worker = self._idle.pop() if self._idle else await self._start()
                if worker.process.poll() is None:
                    await self._serve_batch(worker)
                else:  # an idle worker's death is no call's failure
                    await worker.stop()
        except Exception as error:
            while self._waiting:
                _answer(self._waiting, (error, []))

    async def _start(self) -> "_Worker":
        ours, theirs = socket.socketpair()
        with theirs:
            worker = _Worker(*await asyncio.open_connection(sock=ours), theirs)
        try:
            worker.requests.write(self._setup)
            await asyncio.wait_for(worker.receive(), _START_SECONDS)
        except BaseException as error:
            status = await worker.stop()
            if isinstance(error, EOFError | ConnectionError | TimeoutError):
                raise RunError(f"A process for the {self._title} did not start (exit status {status}).") from error
            raise
        return worker

    async def _serve_batch(self, worker: "_Worker") -> None:
        """Take a small share of those that wait, so that a slow call holds up few, and the workers end together."""
        size = min(_LARGEST_BATCH, math.ceil(len(self._waiting) / (4 * self._size)))
        taken = [self._waiting.popleft() for _ in range(size)]
        calls: _Calls = deque((message, reply) for message, reply in taken if not reply.done())
        worker.print_limit = PrintLimit(max(1, len(calls)))
        watch = asyncio.create_task(self._watch(worker, calls))
        try:
            worker.requests.write(b"".join(message for message, _ in calls))
            while calls and not watch.done():
                _answer(calls, await worker.receive())
        except (EOFError, ConnectionError):
            status = await worker.stop()
            if status == -signal.SIGALRM:
                _answer(calls, (CallFailed.overran(self._title, str(self._limits)), []))
            elif not watch.done():
                _answer(calls, (CallFailed(f"The process of the {self._title} died, with exit status {status}."), []))
        except BaseException:
            await worker.stop()
            raise
        finally:
            watch.cancel()
            self._waiting.extendleft(reversed(calls))
        self._idle.append(worker)

    async def _watch(self, worker: "_Worker", calls: _Calls) -> None:
        """Kill the worker if its present call overruns, or has been cancelled for longer than its grace."""
        left, began = len(calls), time.monotonic()
        last_wanted = began
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            now = time.monotonic()
            if len(calls) < left:
                left, began = len(calls), now
            if not calls[0][1].cancelled():
                last_wanted = now
            if now - began > (self._limits.timeout or math.inf) or now - last_wanted > self._limits.grace:
                failure = CallFailed.overran(self._title, str(self._limits))
                break
            # By resident memory, its children's too. A limit on address space would stop it from importing torch.
            if worker.process.usage()[1] > self._memory_gb * 1e9:
                failure = CallFailed.overran(self._title, f"{self._memory_gb:g} GB (reward.memory_gb)", MemoryError)
                break
        _answer(deque([calls[0]]), (failure, []))
        worker.process.kill()


class _Worker:
    """A process, the socket to it, and the pipe of what it prints."""

    def __init__(self, replies: asyncio.StreamReader, requests: asyncio.StreamWriter, theirs: socket.socket) -> None:
        self._replies, self.requests = replies, requests
        pipes = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = ChildProcess(_COMMAND, follows_parent=True, bufsize=0, **pipes)
        self.print_limit = PrintLimit()
        assert self.process.stdout is not None
        self._output = self.process.stdout
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        os.set_blocking(self._output.fileno(), False)
        asyncio.get_running_loop().add_reader(self._output, self._relay_output)

    async def receive(self) -> Any:
        size = int.from_bytes(await self._replies.readexactly(8))
        return pickle.loads(await self._replies.readexactly(size))

    async def stop(self) -> int:
        """Kill it, and whatever the function started from it. Return its exit status."""
        if not self._output.closed:
            self._relay_output()
            asyncio.get_running_loop().remove_reader(self._output)
            self._output.close()
            try:
                await self.process.stop()
            finally:
                self.requests.close()
        return self.process.returncode

    def _relay_output(self) -> None:
        """Pass on what the function, or a program that it starts, prints."""
        chunk = self._output.read(1 << 16)
        if chunk == b"":
            asyncio.get_running_loop().remove_reader(self._output)
        elif chunk is not None:
            with contextlib.suppress(OSError):  # the worker must not block because the terminal is gone
                print(self.print_limit.spend(self._decoder.decode(chunk)), end="", file=sys.stderr, flush=True)


def _answer(calls: _Calls, message: Any) -> None:
    """Settle the first of the calls."""
    _, reply = calls.popleft()
    if not reply.done():
        reply.set_result(message)
