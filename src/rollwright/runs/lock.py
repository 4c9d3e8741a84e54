"""Keep a second process out of a run folder, and let a resume in once the first is dead, on whichever host."""

import logging
import re
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from rollwright.core.errors import InputError

log = logging.getLogger(__name__)

LOCK_FILE, HOLDER_FILE = ".lock", ".holder"
HEARTBEAT_SECONDS = 10.0
_MISSED_HEARTBEATS = 9
"""These take more than a minute, since NFS may show an old copy of a file for that long."""


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Hold a folder's lock. On one host the system's lock decides, which goes with its process.

    A shared file system may keep a dead host's lock, or not show a live one's. So the holder also writes its host's
    name and a count as a heartbeat, and another host watches whether that still changes.
    """
    holder = folder / HOLDER_FILE
    refusal = InputError(f"A live run is using {folder}. Let it end, stop it, or choose another out.")
    seen = _read(holder)
    if seen and not seen.startswith(f"{socket.gethostname()} "):
        if _is_alive(holder, seen):
            raise refusal
        (folder / LOCK_FILE).unlink(missing_ok=True)
    try:
        held = FileLock(folder / LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise refusal from None
    ended = threading.Event()
    with held, ThreadPoolExecutor(1, "rollwright-lock") as thread:
        thread.submit(_send_heartbeats, holder, ended)
        try:
            yield
        finally:
            ended.set()


def foreign_files(folder: Path) -> list[Path]:
    """List a user's files that happen to have the name of the lock's or the holder's."""
    forms = {folder / LOCK_FILE: r"", folder / HOLDER_FILE: r"(\S+ \d+)?"}
    return [path for path, form in forms.items() if path.is_dir() or not re.fullmatch(form, _read(path) or "")]


def _is_alive(holder: Path, seen: str) -> bool:
    """Tell whether the holder on another host goes on writing heartbeats."""
    host, seconds = seen.rpartition(" ")[0], _MISSED_HEARTBEATS * HEARTBEAT_SECONDS
    log.warning("%s was last held on %s. Watching for up to %.0f s whether it still is.", holder.parent, host, seconds)
    deadline = time.monotonic() + seconds
    while _read(holder) == seen and time.monotonic() < deadline:
        time.sleep(HEARTBEAT_SECONDS / 20)
    return _read(holder) not in (seen, None)


def _read(holder: Path) -> str | None:
    try:
        return holder.read_text(encoding="utf-8", errors="replace")
    except FileNotFoundError:
        return None


def _send_heartbeats(holder: Path, ended: threading.Event) -> None:
    for number in count():
        with suppress(OSError):  # a full disk is for the run to report
            holder.write_text(f"{socket.gethostname()} {number}", encoding="utf-8")
        if ended.wait(HEARTBEAT_SECONDS):
            break
    holder.unlink(missing_ok=True)
