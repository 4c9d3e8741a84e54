"""Keep a second process out of a run folder, and let a resume in once the first is dead, on whichever host."""

import logging
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from rollwright.core.errors import InputError

log = logging.getLogger(__name__)

FILES = (".lock", ".holder")
BEAT_SECONDS = 10.0
_MISSED_BEATS = 9
"""More than a minute, since NFS may show an old copy of a file for that long."""


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """On one host the system's lock decides, which goes with its process.

    A shared file system may keep a dead host's lock, or not show a live one's. So the holder also writes its host's
    name and a count, and another host watches whether that still changes.
    """
    lock_file, holder = (folder / name for name in FILES)
    refusal = InputError(f"A live run is using {folder}. Let it end, stop it, or choose another out.")
    if (seen := _read(holder)) and (host := seen.rpartition(" ")[0]) != socket.gethostname():
        log.warning("%s was last held on %s. Watching for up to %.0f s whether it still is.", folder, host, _patience())
        deadline = time.monotonic() + _patience()
        while (now := _read(holder)) == seen and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 20)
        if now not in (seen, None):
            raise refusal
        lock_file.unlink(missing_ok=True)
    lock = FileLock(lock_file, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise refusal from None
    ended = threading.Event()
    beating = threading.Thread(target=_beat, args=(holder, ended), name="rollwright-lock", daemon=True)
    beating.start()
    try:
        yield
    finally:
        ended.set()
        beating.join(BEAT_SECONDS)
        holder.unlink(missing_ok=True)
        lock.release()


def foreign_files(folder: Path) -> list[Path]:
    """Those that have the name of one of the lock's files, and cannot be that file."""
    forms = zip((folder / name for name in FILES), (r"", r"(\S+ \d+)?"), strict=True)
    return [path for path, form in forms if path.is_dir() or not re.fullmatch(form, _read(path) or "")]


def _patience() -> float:
    return _MISSED_BEATS * BEAT_SECONDS


def _read(holder: Path) -> str | None:
    try:
        return holder.read_text(encoding="utf-8", errors="replace")
    except FileNotFoundError:
        return None


def _beat(holder: Path, ended: threading.Event) -> None:
    for number in count():
        with suppress(OSError):  # a full disk is for the run to report
            holder.write_text(f"{socket.gethostname()} {number}", encoding="utf-8")
        if ended.wait(BEAT_SECONDS):
            return
