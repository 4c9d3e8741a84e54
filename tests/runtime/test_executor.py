"""Where users' functions run, and what becomes of one that is late or cancelled."""

import asyncio
import subprocess
import sys
import threading
import time
from functools import partial

import pytest

from rollwright.core.errors import CallFailed
from rollwright.runtime import dispatcher
from rollwright.runtime.event_loop import run_blocking
from rollwright.runtime.executor import Executor, Limits
from rollwright.runtime.worker_pool import WorkerPool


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

    async def overtake():
        long = asyncio.create_task(executor(block).call(1))
        await asyncio.sleep(0.05)
        assert (await executor(block).call(0), long.done()) == ("done", False)
        await long

    assert run_blocking(together(block, 8, 0.5)) == ["done"] * 8
    monkeypatch.setattr(dispatcher, "BLOCKED_SECONDS", 0.1)
    run_blocking(overtake())
    assert "The tool block blocks all async functions" in caplog.text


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
import asyncio, re, threading
from rollwright.runtime import dispatcher
from rollwright.runtime.event_loop import run_blocking
from rollwright.runtime.executor import Executor, Limits

def search():
    if threading.current_thread() is threading.main_thread():
        threading.Event().wait()
    re.match("(a+)+$", "a" * 40 + "!")

async def main():
    tool = Executor(search, "tool", Limits(0.5))
    await asyncio.gather(tool.call(), tool.call(), return_exceptions=True)

dispatcher.FROZEN_SECONDS = 0.1
run_blocking(main())
"""


def test_a_process_that_is_frozen_from_another_thread_is_killed_with_the_functions_name():
    ended = subprocess.run([sys.executable, "-c", FROZEN], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, "The tool search has held the process" in ended.stderr) == (-9, True)
