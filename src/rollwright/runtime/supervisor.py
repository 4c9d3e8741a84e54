"""Child processes that never outlive this one."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

import psutil

from rollwright.core.errors import EngineDown
from rollwright.runtime import supervised as script

_KILL_SECONDS = 60


def tethered(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Neither it nor its descendants outlive this process."""
    # -P keeps the modules beside the script from shadowing others. A new session keeps Ctrl-C from reaching the
    # command before the run has dealt with it.
    held = [sys.executable, "-P", script.__file__, str(os.getpid()), *command]
    return subprocess.Popen(held, start_new_session=True, **options)


async def end_tethered(tethers: Sequence[subprocess.Popen[bytes]]) -> None:
    dying = [process for each in tethers for process in _kill(each)]
    deadline = time.monotonic() + _KILL_SECONDS
    while dying := [each for each in dying if _is_alive(each)]:
        if time.monotonic() > deadline:
            raise EngineDown(f"Process {dying[0].pid} is still there {_KILL_SECONDS} s after it was killed.")
        await asyncio.sleep(0.02)


def _kill(head: subprocess.Popen[bytes]) -> list[psutil.Process]:
    killed = script.kill_descendants(psutil.Process(head.pid)) if head.poll() is None else []
    # A tether that ended by itself left nothing. If something else has killed it, its group still holds the server.
    if head.returncode is None or head.returncode < 0:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(head.pid, signal.SIGKILL)
    head.wait()
    return killed


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
