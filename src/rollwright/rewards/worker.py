"""A process that loads one reward function and answers calls to it, over its standard input and output."""

import contextlib
import math
import os
import pickle
import resource
import signal
import sys
from dataclasses import dataclass
from typing import BinaryIO

from rollwright.errors import describe_failure
from rollwright.rewards.function import BUILTINS, load_function, to_reward
from rollwright.types import Reward

_BUILTIN_MEMORY_BYTES = 2 << 30


@dataclass(frozen=True)
class Assignment:
    """The first message that a worker reads."""

    name: str
    strict: bool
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
    function = load_function(assignment.name, strict=assignment.strict)
    if assignment.name in BUILTINS:
        with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
            resource.setrlimit(resource.RLIMIT_DATA, (_BUILTIN_MEMORY_BYTES, _BUILTIN_MEMORY_BYTES))

    reply: Reward | str | None = None  # the first reply says that the worker is ready
    while True:
        try:
            replies.write(frame(reply))
            replies.flush()
        except BrokenPipeError:
            os._exit(0)  # the run has been killed, and an orderly exit would only try the pipe again
        if not isinstance(arguments := _read(requests), dict):
            return
        # The parent enforces the deadline. If it has been killed, the alarm ends a call that is stuck in C.
        signal.alarm(math.ceil(min(assignment.timeout, 1e6)) + 2)
        try:
            reply = to_reward(function(**arguments))
        except (Exception, SystemExit) as error:
            reply = describe_failure(error)
        signal.alarm(0)


def _read(stream: BinaryIO) -> object:
    size = stream.read(8)
    return pickle.loads(stream.read(int.from_bytes(size))) if size else None
