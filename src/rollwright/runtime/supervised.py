"""Run a command, and end it and all its descendants when it exits or the given parent does.

Run by its path as `supervised.py PARENT COMMAND...`, at the head of a new process group.
"""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from typing import IO

import psutil

HIDE_VARIABLE = "ROLLWRIGHT_HIDE"
"""A JSON list of secrets, which are taken out of the command's output."""
_PR_SET_CHILD_SUBREAPER = 36


def kill_descendants(pid: int) -> list[psutil.Process]:
    """Send SIGKILL, which a frozen process obeys too, until no new descendant appears. Return those that got it."""
    killed: list[psutil.Process] = []
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        while fresh := [each for each in root.children(recursive=True) if each not in killed]:
            for each in fresh:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            killed += fresh
    return killed


def relay(output: IO[bytes], secrets: list[str]) -> None:
    for line in output:
        for secret in secrets:
            line = line.replace(os.fsencode(secret), b"<secret>")
        with contextlib.suppress(OSError):  # a full disk must not block the command
            os.write(1, line)


def main(parent: int, command: list[str]) -> int:
    if sys.platform == "linux":  # so that a worker whose own parent has died is still a descendant
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    secrets = json.loads(os.environ.pop(HIDE_VARIABLE, "[]"))
    relaying = None
    try:
        if secrets:
            child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            relaying = threading.Thread(target=relay, args=(child.stdout, secrets), daemon=True)
            relaying.start()
        else:
            child = subprocess.Popen(command)
        while os.getppid() == parent and child.poll() is None:
            time.sleep(0.1)
        return child.returncode or 0
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    finally:
        psutil.wait_procs(kill_descendants(os.getpid()), timeout=5)
        if relaying is not None:
            relaying.join(1)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
