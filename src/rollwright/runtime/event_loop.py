"""Run a coroutine to its end from ordinary code, even where an event loop is running already, as in a notebook."""

import asyncio
import gc
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_OBJECTS_PER_COLLECTION = 50_000
"""At Python's 700, the collector takes a quarter of the time once thousands of tasks wait."""


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """An interrupt cancels the coroutine and waits for its clean-up. A second one stops waiting."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _OBJECTS_PER_COLLECTION), *usual[1:])
    try:
        return _run_in_thread(coroutine) if _has_loop() else asyncio.run(coroutine)
    finally:
        gc.set_threshold(*usual)


def _has_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _run_in_thread(coroutine: Coroutine[Any, Any, T]) -> T:
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    ended = threading.Event()

    def serve() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            ended.set()

    threading.Thread(target=serve, name="rollwright-loop", daemon=True).start()
    try:
        ended.wait()
    except KeyboardInterrupt:
        if not task.done():
            loop.call_soon_threadsafe(task.cancel)
        ended.wait()
        raise
    return task.result()
