"""Run code that a model wrote in bubblewrap: with no network, a file system of its own, and limits."""

import asyncio
import contextlib
import contextvars
import functools
import os
import selectors
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Literal

from rollwright.agents.commands import as_words, scratch_folder
from rollwright.core.errors import InputError
from rollwright.runtime.dispatcher import dispatcher
from rollwright.runtime.event_loop import uncancellable
from rollwright.runtime.supervisor import ChildProcess

Limit = Literal["time", "memory", "output", "processes"]

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_OWN_MOUNTS = ("/box", "/given", "/tmp", "/proc", "/dev")
_ISOLATION = ("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--hostname", "sandbox")
# $1 is the memory in kB, $2 a file's size in blocks of 512 bytes, $3 the CPU's seconds and $4 the given files.
_LAUNCH = 'ulimit -c 0; ulimit -d "$1"; ulimit -f "$2"; ulimit -t "$3"; cp -R "$4/." . && shift 4 && exec "$@"'
_POLL_SECONDS = 0.05
_CORES = threading.BoundedSemaphore(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)
"""One program runs for each core. With more, they would slow each other past their time limits."""


@dataclass(frozen=True)
class Ran:
    """The result of a program that ran in the sandbox."""

    status: int
    output: str
    """Standard output and standard error, as they came."""
    limit: Limit | None = None
    """The limit for which it was killed, if it was."""
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False, hash=False)
    """The files that `policy.run_in_sandbox` was asked to collect, as the program left them."""

    def __str__(self) -> str:
        ending = f"[killed: over the limit on {self.limit}]" if self.limit else f"[exit status {self.status}]"
        return f"{self.output.rstrip()}\n{ending}".lstrip("\n")


@dataclass(frozen=True, kw_only=True)
class Sandbox:
    """Runs programs within these limits. Unless `unsandboxed`, it raises `InputError` without a working bubblewrap."""

    seconds: float = 10.0
    memory_mb: int = 1024
    disk_mb: int = 256
    output_kb: int = 64
    processes: int = 64
    readable: Sequence[str | os.PathLike[str]] = ()
    """More files and folders that it sees, read-only and at their own paths, such as a program's installation."""
    unsandboxed: bool = False
    """Run the code with your own rights, files and network. The limits still hold, as far as the code lets them."""

    def __post_init__(self) -> None:
        if not isinstance(self.unsandboxed, bool):
            raise InputError(f"unsandboxed must be true or false, not {self.unsandboxed!r}.")
        object.__setattr__(self, "readable", _readable_paths(self.readable))
        if not self.unsandboxed and (problem := _problem(shutil.which("bwrap"))):
            raise InputError(
                f"Code that a model wrote runs in a sandbox, and {problem} Install bubblewrap (on Debian: apt install "
                "bubblewrap). Or run the code with your own rights, files and network: Sandbox(unsandboxed=True), "
                "which in the coding recipe is agent.options = { unsandboxed = true }."
            )

    def run(self, command: Sequence[str], files: Mapping[str, str | bytes] | None = None, stdin: str = "") -> Ran:
        """Run it in a new folder that holds `files`, and is then deleted. `python` is the interpreter of the run."""
        return self._run(command_words(command), files or {}, stdin, threading.Event())

    async def arun(
        self, command: Sequence[str], files: Mapping[str, str | bytes] | None = None, stdin: str = ""
    ) -> Ran:
        """Do as `run` does, without blocking the event loop. A cancellation kills the program."""
        cancelled, context = threading.Event(), contextvars.copy_context()
        work = functools.partial(context.run, self._run, command_words(command), files or {}, stdin, cancelled)
        with ThreadPoolExecutor(1) as thread:
            running: asyncio.Future[Ran] = asyncio.get_running_loop().run_in_executor(thread, work)
            try:
                return await asyncio.shield(running)
            finally:
                cancelled.set()
                await uncancellable(asyncio.wait([running]))

    def _run(self, command: list[str], files: Mapping[str, str | bytes], stdin: str, cancelled: threading.Event) -> Ran:
        with _core(), scratch_folder() as scratch, start(self, command, Path(scratch), files, stdin) as process:
            try:
                output, limit = watch(self, process, is_cancelled=cancelled.is_set)
            finally:
                process.kill()
        return Ran(process.returncode, output, limit)


def command_words(command: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Return the command as text, with the run's interpreter for `python`."""
    program, *arguments = as_words(command)
    return [sys.executable if program == "python" else program, *arguments]


def inner_path(name: str) -> PurePosixPath:
    if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts or not path.parts:
        raise ValueError(f"The file name {name!r:.80} leads out of the sandbox's folder.")
    return path


def start(
    sandbox: Sandbox,
    command: Sequence[str],
    scratch: Path,
    files: Mapping[str, str | bytes],
    stdin: str,
    variables: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
) -> ChildProcess:
    """Start the command in a new container, which ends if the calling thread does."""
    given, work, typed = scratch / "given", scratch / "work", scratch / "stdin"
    _write(given, files)
    work.mkdir()
    typed.write_bytes(stdin.encode(errors="replace"))
    if sandbox.unsandboxed:
        bubblewrap, source, home = [], str(given), str(work)
    else:
        bubblewrap, source, home = _bubblewrap(given, sandbox.disk_mb, sandbox.readable), "/given", "/box"
    cpu_seconds = int(sandbox.seconds * (os.cpu_count() or 1)) + 2
    limits = [str(sandbox.memory_mb * 1024), str(sandbox.disk_mb * 2048), str(cpu_seconds)]
    search_path = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"
    with typed.open("rb") as file:
        return ChildProcess(
            [*bubblewrap, "/bin/sh", "-c", _LAUNCH, "sh", *limits, source, *command],
            follows_parent=True,
            cwd=work,
            env={"PATH": search_path, "HOME": home, "LANG": "C.UTF-8", **(variables or {})},
            stdin=file,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=pass_fds,
        )


def watch(
    sandbox: Sandbox,
    process: ChildProcess,
    is_paused: Callable[[], bool] = lambda: False,
    poll_seconds: float = _POLL_SECONDS,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> tuple[str, Limit | None]:
    """Gather its output until it ends or passes a limit. Its clock stands still while `is_paused`."""
    assert process.stdout is not None
    output, most_bytes = bytearray(), sandbox.output_kb * 1024
    seconds, then = 0.0, time.monotonic()
    limit: Limit | None = None
    with selectors.DefaultSelector() as waiting:
        waiting.register(process.stdout, selectors.EVENT_READ)
        while limit is None and not is_cancelled():
            has_ended = process.poll() is not None
            is_readable = waiting.select(0 if has_ended else poll_seconds)
            more = os.read(process.stdout.fileno(), 1 << 16) if is_readable else b""
            if has_ended and not more:
                break
            if is_readable and not more:  # it has closed its output
                time.sleep(poll_seconds / 10)
            output += more
            now = time.monotonic()
            seconds += 0 if is_paused() else now - then
            then = now
            limit = "output" if len(output) > most_bytes else _passed_limit(sandbox, process, seconds)
    return output[:most_bytes].decode(errors="replace"), limit


def _passed_limit(sandbox: Sandbox, process: ChildProcess, seconds: float) -> Limit | None:
    if seconds > sandbox.seconds:
        return "time"
    # The kernel's limits are for each process alone, and some do not bind root.
    processes, resident = process.usage()
    if processes > sandbox.processes:
        return "processes"
    return "memory" if resident > sandbox.memory_mb << 20 else None


@contextlib.contextmanager
def _core() -> Iterator[None]:
    """Hold a core. The wait for one is the run's doing, and does not count towards a tool's deadline."""
    with contextlib.ExitStack() as held:
        with dispatcher.waiting():
            held.enter_context(_CORES)
        yield


def _readable_paths(readable: Sequence[str | os.PathLike[str]]) -> tuple[Path, ...]:
    if isinstance(readable, str | os.PathLike):
        raise InputError(f"readable is a list of paths, not {readable!r:.80}.")
    paths = tuple(Path(os.path.normpath(Path(each).expanduser().absolute())) for each in readable)
    for path in paths:
        if not path.exists():
            raise InputError(f"The sandbox cannot show {path} (readable), which does not exist.")
        if path.resolve() == Path("/") or str(path) in _OWN_MOUNTS:
            raise InputError(f"The sandbox has its own {path}. In readable, name only the folders that are needed.")
    return paths


def _bubblewrap(given: Path, disk_mb: int, readable: Sequence[str | os.PathLike[str]] = ()) -> list[str]:
    """Return bubblewrap's command, which shows only the system's programs, this Python and `readable`, read-only."""
    # A virtual environment's interpreter is a link to the installation that it was made from.
    interpreters = [Path(each, "bin/python") for each in readable if Path(each, "pyvenv.cfg").is_file()]
    installations = (str(each.resolve().parents[1]) for each in (Path(sys.executable), *interpreters))
    # The scripts of an installation that is named by a link know it by its real path.
    named = (name for each in readable for name in (os.fspath(each), os.path.realpath(each)))
    shown = {sys.prefix, sys.base_prefix, *installations, *named} - {"/"}
    tmpfs = ("--size", str(disk_mb << 20), "--tmpfs")
    seen = (word for path in (*_SYSTEM, *sorted(shown)) for word in ("--ro-bind-try", path, path))
    return [
        *(shutil.which("bwrap") or "bwrap", *_ISOLATION, *tmpfs, "/box", *tmpfs, "/tmp"),
        *(*seen, "--ro-bind", str(given), "/given"),
        *("--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev", *tmpfs, "/dev/shm"),
        *("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/box"),
    ]


def _write(folder: Path, files: Mapping[str, str | bytes]) -> None:
    folder.mkdir()
    for name, content in files.items():
        path = folder / inner_path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)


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
