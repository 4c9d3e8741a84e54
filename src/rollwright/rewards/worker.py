"""A process that loads one reward function and answers calls to it, over its standard input and output."""

import asyncio
import inspect
import math
import os
import pickle
import signal
import sys
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, BinaryIO

from rollwright.rewards.call import Failure, Outcome
from rollwright.rewards.loading import load_function
from rollwright.runtime.trace import Recording, recording


@dataclass(frozen=True)
class Assignment:
    """The first message that a worker reads."""

    function: str | bytes
    """Its name, or its pickle."""
    options: dict[str, Any]
    timeout: float
    search_path: list[str]


def frame(message: object) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(8) + body


def serve() -> None:
    # The pipes move aside, so that a reward that prints or reads cannot corrupt them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    assignment = _read(requests)
    assert isinstance(assignment, Assignment)
    sys.path[:] = assignment.search_path
    source = assignment.function
    function = load_function(source, assignment.options) if isinstance(source, str) else pickle.loads(source)
    runner, spans = asyncio.Runner(), Recording(f"reward worker {os.getpid()}")

    reply: Outcome | None = None  # the first reply says that the worker is ready
    while True:
        try:
            replies.write(frame((reply, spans.drain())))
            replies.flush()
        except BrokenPipeError:
            os._exit(0)  # the run has been killed, and an orderly exit would only try the pipe again
        if not isinstance(message := _read(requests), tuple):
            return
        call, track = message
        # The parent enforces the deadline. If it has been killed, the alarm ends a call that is stuck in C.
        signal.alarm(math.ceil(min(assignment.timeout, 1e6)) + 2)
        try:
            with recording(spans, track):
                result = function(*call.args, **call.kwargs)
                reply = call.read(runner.run(result, context=copy_context()) if inspect.iscoroutine(result) else result)
        except (Exception, SystemExit) as error:
            reply = Failure.of(error)
        signal.alarm(0)


def _read(stream: BinaryIO) -> object:
    size = stream.read(8)
    return pickle.loads(stream.read(int.from_bytes(size))) if size else None
