"""Run code that a model wrote in bubblewrap: with no network, a file system of its own, and limits."""

import contextlib
import functools
import os
import selectors
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from rollwright.core.errors import InputError
from rollwright.runtime.dispatcher import dispatcher
from rollwright.runtime.supervisor import ChildProcess

Limit = Literal["time", "memory", "output", "processes"]

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_ISOLATION = ("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--hostname", "sandbox")
# $1 is the memory in kB, $2 a file's size in blocks of 512 bytes, $3 the CPU's seconds and $4 the given files.
_LAUNCH = 'ulimit -c 0; ulimit -d "$1"; ulimit -f "$2"; ulimit -t "$3"; cp -R "$4/." . && shift 4 && exec "$@"'
_POLL_SECONDS = 0.05
_CORES = threading.BoundedSemaphore(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)
"""One for each core, or a crowd of programs would make each other late."""


@dataclass(frozen=True)
class Ran:
    status: int
    output: str
    """Standard output and standard error, as they came."""
    limit: Limit | None = None
    """The limit for which it was killed, if it was."""

    def __str__(self) -> str:
        ending = f"[killed: over the limit on {self.limit}]" if self.limit else f"[exit status {self.status}]"
        return f"{self.output.rstrip()}\n{ending}".lstrip("\n")


@dataclass(frozen=True, kw_only=True)
class Sandbox:
    """Making one raises `InputError` if bubblewrap does not work here, unless `unsandboxed` is set."""

    seconds: float = 10.0
    memory_mb: int = 1024
    disk_mb: int = 256
    output_kb: int = 64
    processes: int = 64
    unsandboxed: bool = False
    """Run the code with your own rights, files and network. The limits still hold, as far as the code lets them."""

    def __post_init__(self) -> None:
        if not isinstance(self.unsandboxed, bool):
            raise InputError(f"unsandboxed must be true or false, not {self.unsandboxed!r}.")
        if not self.unsandboxed and (problem := _problem(shutil.which("bwrap"))):
            raise InputError(
                f"Code that a model wrote runs in a sandbox, and {problem} Install bubblewrap (on Debian: apt install "
                "bubblewrap). Or run the code with your own rights, files and network: Sandbox(unsandboxed=True), "
                "which in the coding recipe is agent.options = { unsandboxed = true }."
            )

    def run(self, command: Sequence[str], files: Mapping[str, str | bytes] | None = None, stdin: str = "") -> Ran:
        """Run it in a new folder that holds `files`, and is then deleted. `python` is the interpreter of the run."""
        if isinstance(command, str) or not command:
            raise TypeError(f"A command is a list of a program and its arguments, not {command!r:.80}.")
        with _core(), tempfile.TemporaryDirectory(prefix="rollwright-", ignore_cleanup_errors=True) as scratch:
            _write(Path(scratch, "given"), files or {})
            with self._start(command, Path(scratch), stdin) as process:
                try:
                    output, limit = self._watch(process)
                finally:
                    process.kill()
        return Ran(process.returncode, output[: self.output_kb * 1024].decode(errors="replace"), limit)

    def _start(self, command: Sequence[str], scratch: Path, stdin: str) -> ChildProcess:
        given, work, typed = scratch / "given", scratch / "work", scratch / "stdin"
        work.mkdir()
        typed.write_bytes(stdin.encode(errors="replace"))
        if self.unsandboxed:
            bubblewrap, source, home = [], str(given), str(work)
        else:
            bubblewrap, source, home = _bubblewrap(given, self.disk_mb), "/given", "/box"
        cpu_seconds = int(self.seconds * (os.cpu_count() or 1)) + 2
        limits = [str(self.memory_mb * 1024), str(self.disk_mb * 2048), str(cpu_seconds)]
        program = sys.executable if command[0] == "python" else command[0]
        search_path = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"
        with typed.open("rb") as file:
            return ChildProcess(
                [*bubblewrap, "/bin/sh", "-c", _LAUNCH, "sh", *limits, source, program, *command[1:]],
                follows_parent=True,
                cwd=work,
                env={"PATH": search_path, "HOME": home, "LANG": "C.UTF-8"},
                stdin=file,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )

    def _watch(self, process: ChildProcess) -> tuple[bytes, Limit | None]:
        """Gather its output until it ends or passes a limit."""
        assert process.stdout is not None
        output, deadline = b"", time.monotonic() + self.seconds
        with selectors.DefaultSelector() as waiting:
            waiting.register(process.stdout, selectors.EVENT_READ)
            while True:
                has_ended = process.poll() is not None
                is_readable = waiting.select(0 if has_ended else _POLL_SECONDS)
                more = os.read(process.stdout.fileno(), 1 << 16) if is_readable else b""
                output += more
                if len(output) > self.output_kb * 1024:
                    return output, "output"
                if has_ended and not more:
                    return output, None
                if is_readable and not more:  # it has closed its output
                    time.sleep(_POLL_SECONDS / 10)
                if time.monotonic() > deadline:
                    return output, "time"
                # The kernel's limits are for each process alone, and some do not bind root.
                processes, resident = process.usage()
                if processes > self.processes:
                    return output, "processes"
                if resident > self.memory_mb << 20:
                    return output, "memory"


@contextlib.contextmanager
def _core() -> Iterator[None]:
    """Hold a core. The wait for one is the run's doing, and does not count towards a tool's deadline."""
    with contextlib.ExitStack() as held:
        with dispatcher.waiting():
            held.enter_context(_CORES)
        yield


def _bubblewrap(given: Path, disk_mb: int) -> list[str]:
    """Return bubblewrap's command, which shows only the system's programs and this Python, read-only."""
    pythons = {sys.prefix, sys.base_prefix, str(Path(sys.executable).resolve().parents[1])} - {"/"}
    tmpfs = ("--size", str(disk_mb << 20), "--tmpfs")
    seen = (word for path in (*_SYSTEM, *sorted(pythons)) for word in ("--ro-bind-try", path, path))
    return [
        *(shutil.which("bwrap") or "bwrap", *_ISOLATION, *tmpfs, "/box", *tmpfs, "/tmp"),
        *(*seen, "--ro-bind", str(given), "/given"),
        *("--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev", *tmpfs, "/dev/shm"),
        *("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/box"),
    ]


def _write(folder: Path, files: Mapping[str, str | bytes]) -> None:
    folder.mkdir()
    for name, content in files.items():
        if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts or not path.parts:
            raise ValueError(f"The file name {name!r:.80} leads out of the sandbox's folder.")
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)


@functools.cache
def _problem(bwrap: str | None) -> str | None:
    if bwrap is None:
        return "bwrap is not on the PATH."
    with tempfile.TemporaryDirectory() as empty:
        trial = [*_bubblewrap(Path(empty), 1), sys.executable, "-c", ""]
        try:
            tried = subprocess.run(trial, capture_output=True, text=True, timeout=60, env={})
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"bwrap does not work here ({error})."
    return f"bwrap does not work here ({tried.stderr.strip()})." if tried.returncode else None
