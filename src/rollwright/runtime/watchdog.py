"""Watch a process from outside, for when a user's function holds its interpreter and no other thread can run.

Run by its path as `watchdog.py PARENT`. The parent sends heartbeats to its standard input. Each is a line with the
seconds for which the parent may be frozen, and the names of the users' functions that run. 0 means that none does.
"""

import os
import select
import signal
import sys

INTERRUPT = signal.SIGURG
"""A process without a handler ignores it, and it leaves SIGALRM to users' code, such as math-verify."""
_POLL_SECONDS = 0.1


def main(parent: int) -> None:
    limit, names, silent = 0.0, "", 0.0
    while os.getppid() == parent:
        if select.select([0], [], [], _POLL_SECONDS)[0]:
            heartbeats = os.read(0, 1 << 20).decode().splitlines() or ["0"]
            seconds, _, names = heartbeats[-1].partition(" ")
            limit, silent = float(seconds), 0.0
        elif limit and not _is_suspended(parent):
            silent += _POLL_SECONDS
            if silent > limit:
                print(
                    f"error: The {names} has held the process for {limit:g} s and cannot be interrupted, so the "
                    "process is killed. A run that had finished has its model, and any other goes on from its last "
                    "checkpoint. Give such work to a Sandbox, or give a reward by name.",
                    file=sys.stderr,
                )
                os.kill(parent, signal.SIGKILL)
                return
            os.kill(parent, INTERRUPT)  # a regular expression on the main thread stops for it, and lets others run


def _is_suspended(pid: int) -> bool:
    import psutil  # most of this script's start, and most runs never need it

    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.NoSuchProcess:
        sys.exit()


if __name__ == "__main__":
    main(int(sys.argv[1]))
