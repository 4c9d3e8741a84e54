"""Where users' functions run, and what becomes of one that is late or cancelled."""

import asyncio
import multiprocessing
import signal
import subprocess
import sys
import threading
import time
import weakref
from functools import partial

import pytest

from rollwright.core.errors import CallFailed
from rollwright.runtime import dispatcher
from rollwright.runtime.event_loop import run_blocking
from rollwright.runtime.executor import Executor, Limits, PlainThread
from rollwright.runtime.stopping import Stop
from rollwright.runtime.worker_pool import WorkerPool
from tests.rewards.conftest import grade, scores


def executor(function, timeout=None):
    return Executor(function, "tool", Limits(timeout, "the.timeout"))


async def together(function, count, timeout=None):
    return await asyncio.gather(*(executor(function, timeout).call() for _ in range(count)))


def test_plain_functions_that_wait_overlap():
    meeting = threading.Barrier(4)
    assert sorted(run_blocking(together(lambda: meeting.wait(5), 4))) == [0, 1, 2, 3]


def test_a_huge_power_is_interrupted_in_a_notebook_too():
    async def cell():
        with pytest.raises(CallFailed, match=r"The tool lambda took more than 0\.1 s \(the\.timeout\)"):
            run_blocking(together(lambda base=9: base**base**base, 1, 0.1))
        await asyncio.sleep(0)  # the notebook's own loop goes on

    asyncio.run(cell())


def test_async_functions_that_block_do_not_make_each_other_late_and_are_named(monkeypatch, caplog):
    async def block(seconds=0.1):
        time.sleep(seconds)
        return "done"

    monkeypatch.setattr(dispatcher, "BLOCKED_SECONDS", 0.02)
    assert run_blocking(together(block, 8, 0.5)) == ["done"] * 8
    assert "The tool block blocks all async functions" in caplog.text


def on_main():
    return threading.current_thread() is threading.main_thread()


def test_a_plain_function_keeps_off_the_loop_while_an_async_one_is_in_flight():
    began, may_end = threading.Event(), threading.Event()

    async def waits():
        began.set()
        await asyncio.to_thread(may_end.wait, 10)

    async def main():
        alone = await executor(on_main).call()
        waiting = asyncio.create_task(executor(waits).call())
        await asyncio.to_thread(began.wait, 10)
        beside = await executor(on_main).call()
        may_end.set()
        await waiting
        return alone, beside

    assert run_blocking(main()) == (True, False)


def test_async_functions_keep_their_loop_behind_a_slow_plain_one(monkeypatch):
    async def own_loop():
        return asyncio.get_running_loop()

    async def main():
        first = await executor(own_loop).call()
        _, second = await asyncio.gather(executor(lambda: time.sleep(0.2)).call(), executor(own_loop).call())
        return first is second

    monkeypatch.setattr(dispatcher, "BLOCKED_SECONDS", 0.02)
    assert run_blocking(main())


def test_a_task_that_a_late_call_has_started_goes_on_serving_others():
    served = []

    async def serve():
        while True:
            time.sleep(0.05)
            await asyncio.sleep(0.001)

    async def first():
        served.append(asyncio.create_task(serve()))
        await asyncio.sleep(60)

    async def main():
        with pytest.raises(CallFailed):
            await executor(first, 0.3).call()
        await executor(partial(asyncio.sleep, 0.3)).call()
        return served[0].done()

    assert run_blocking(main()) is False


async def test_a_cancelled_call_does_not_cost_an_object_its_thread():
    thread, began = PlainThread(), threading.Event()

    def call(function):
        return Executor(function, "tool", Limits(60, grace=0), own_thread=thread).call()

    first = await call(threading.current_thread)
    slow = asyncio.create_task(call(lambda: (began.set(), time.sleep(0.2))))
    await asyncio.to_thread(began.wait, 10)
    slow.cancel()
    await asyncio.wait([slow])
    assert await call(threading.current_thread) is first
    thread.close()


@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_that_has_ended_lets_go_of_its_arguments_without_the_garbage_collector(is_async):
    async def takes(argument):
        await asyncio.sleep(0)

    async def main():
        argument = threading.Event()
        gone = weakref.ref(argument)
        await executor(takes if is_async else lambda argument: None).call(argument)
        del argument
        for _ in range(200):
            await asyncio.sleep(0.01 if gone() else 0)
        return gone()

    assert run_blocking(main()) is None


def test_a_child_that_a_function_forks_ends_on_sigterm_and_does_not_stop_the_run():
    def forks():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        child.start()
        child.terminate()
        child.join(10)
        return child.exitcode

    stop = Stop()
    with stop.on_signals():
        assert run_blocking(stop.unless_requested(together(forks, 3))) == [-signal.SIGTERM] * 3


def test_a_run_on_another_thread_outlives_the_one_on_the_main_thread():
    began, results = threading.Event(), []

    async def slow():
        began.set()
        return await asyncio.sleep(0.2, "done")

    other = threading.Thread(target=lambda: results.extend(run_blocking(together(slow, 1))))

    async def main():
        other.start()
        await asyncio.to_thread(began.wait, 10)

    run_blocking(main())
    other.join()
    assert results == ["done"]


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_reward_that_needs_signals_off_the_main_thread_is_copied_to_workers(is_async):
    def alarmed(response):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
        except ValueError:
            return 0
        return 1

    async def alarmed_async(response):
        await asyncio.sleep(0)
        return alarmed(response)

    assert scores(await grade({"name": alarmed_async if is_async else alarmed, "workers": 1}, "a", "b")) == [1, 1]


async def test_a_cancelled_call_frees_its_worker():
    pool = WorkerPool(partial(partial, time.sleep), "reward", Limits(60, grace=0.1), size=1, memory_gb=1)
    try:
        await pool.call(0)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pool.call(60), 0.1)
        assert await asyncio.wait_for(pool.call(0), 20) is None
    finally:
        await pool.close()


FROZEN = """
import re
from rollwright.runtime import dispatcher
from rollwright.runtime.event_loop import run_blocking
from rollwright.runtime.executor import Executor, Limits

def search():
    re.match("(a+)+$", "a" * 40 + "!")

async def main():
    await Executor(search, "tool", Limits(0.1, may_use_main=False)).call()

dispatcher.FROZEN_SECONDS = 0.1
run_blocking(main())
"""


def test_a_process_that_is_frozen_from_another_thread_is_killed_with_the_functions_name():
    ended = subprocess.run([sys.executable, "-c", FROZEN], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr.count("The tool search has held the process")) == (-9, 1)
