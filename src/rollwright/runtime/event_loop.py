"""Run a coroutine to its end from ordinary code, even where an event loop is running already, as in a notebook."""

import asyncio
import contextlib
import gc
from collections.abc import Awaitable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from rollwright.runtime.dispatcher import dispatcher
from rollwright.runtime.threads import start_thread

T = TypeVar("T")

_OBJECTS_PER_COLLECTION = 50_000
"""At Python's 700, the collector takes a quarter of the time once thousands of tasks wait."""
_OBJECTS_PER_STEP = 1_000_000
"""A rollout in flight has over a hundred objects, and hardly any of them needs the collector."""


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run it on another thread, while this one, if it is the main thread, serves users' functions.

    An interrupt cancels the coroutine and waits for its clean-up. A second one stops waiting.
    """
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    ended: Future[None] = Future()

    def run() -> None:
        try:
            with contextlib.suppress(KeyboardInterrupt, SystemExit), asyncio.Runner(loop_factory=lambda: loop):
                loop.run_until_complete(asyncio.wait([task]))
        finally:
            ended.set_result(None)

    with _collecting_after(_OBJECTS_PER_COLLECTION), dispatcher.serving(until=ended) as wait:
        start_thread(run)
        try:
            wait()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(task.cancel)
            wait()
            raise
    return task.result()


def collecting_afterwards() -> contextlib.AbstractContextManager[None]:
    """Put off garbage collection until after a block, when its tasks have ended and most of their objects are gone."""
    return _collecting_after(_OBJECTS_PER_STEP)


@contextlib.contextmanager
def _collecting_after(objects: int) -> Iterator[None]:
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], objects), *usual[1:])  # 0 turns the collector off
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def start_task(tasks: set[asyncio.Task[T]], work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """The task is in `tasks` for as long as it runs."""
    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task


async def gather_or_cancel(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but a failure cancels the other calls."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def settle(future: asyncio.Future[Any], result: object = None) -> None:
    """Give a future its result, unless whoever awaited it has been cancelled."""
    if not future.done():
        future.set_result(result)


async def uncancellable(work: Coroutine[Any, Any, T]) -> T:
    """Hold back a cancellation until the work, which must have a deadline of its own, is done."""
    task = asyncio.ensure_future(work)
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        raise cancelled from (None if task.cancelled() else task.exception())
    return task.result()
