"""A process that loads one function, and answers calls to it over the socket that is its standard input."""

import math
import os
import pickle
import signal
import sys
from typing import Any, BinaryIO

from rollwright.core.errors import CallFailed
from rollwright.runtime.trace import Recording, recording


def encode(message: object) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(8) + body


def serve() -> None:
    """Read the search path, then what to load, then calls. Each reply is a result or a `CallFailed`, with spans."""
    # The socket moves aside, so that a function that reads its input cannot corrupt it.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(0), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.path[:] = _read(requests)
    load, title, timeout = _read(requests)
    function = load()
    spans = Recording(f"reward worker {os.getpid()}")
    result = None  # the first reply says that the worker is ready
    while True:
        try:
            replies.write(encode((result, spans.drain())))
            replies.flush()
            args, track = _read(requests)
        except (EOFError, ConnectionError):
            os._exit(0)  # the run has been killed, and an orderly exit would only try the socket again
        # The parent enforces the deadline. If it has been killed, the alarm ends a call that is stuck in C.
        signal.alarm(math.ceil(min(timeout, 1e6)) + 2)
        try:
            with recording(spans, track):
                result = function(*args)
        except CallFailed as failure:
            result = failure
        except (Exception, SystemExit) as error:
            result = CallFailed.raised(title, error)
        signal.alarm(0)


def _read(stream: BinaryIO) -> Any:
    return pickle.loads(stream.read(int.from_bytes(stream.read(8))))
