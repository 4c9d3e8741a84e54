"""Run a program in the sandbox with a way to the chat endpoint, and collect files that it leaves.

Before the program starts, the container hands out two file descriptors. One is a socket that listens on the container's
own loopback, whose connections are relayed to the endpoint. The other is its working folder, which so stays readable
once the container has ended. The container gets no route out, and no folder of this machine to write in.
"""

import asyncio
import contextlib
import os
import socket
import stat
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from rollwright.agents.commands import scratch_folder
from rollwright.agents.relay import relay
from rollwright.agents.sandbox import Ran, Sandbox, command_words, inner_path, start, watch
from rollwright.runtime.event_loop import uncancellable
from rollwright.runtime.supervisor import ChildProcess

_START_SECONDS = 120
_POLL_SECONDS = 0.2
"""Each poll reads the table of processes, and many agents run at once."""
_HAND_OUT = """
import os, signal, socket, sys

channel, port, *command = sys.argv[1:]
with socket.socket(fileno=int(channel)) as out, socket.create_server(("127.0.0.1", int(port))) as listener:
    socket.send_fds(out, [b"."], [listener.fileno(), os.open(".", os.O_RDONLY)])
for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(ignored_by_python, signal.SIG_DFL)
try:
    os.execvp(command[0], command)
except OSError as error:
    sys.exit(f"Cannot run {command[0]}: {error.strerror}. Is all of its installation in the sandbox's readable?")
"""


@dataclass(frozen=True)
class Job:
    sandbox: Sandbox
    command: Sequence[str | os.PathLike[str]]
    files: Mapping[str, str | bytes]
    stdin: str
    variables: Mapping[str, str]
    collect: Sequence[str]


def inner_origin(origin: str) -> str:
    """Return the endpoint's address in the container. It keeps its port, so that `policy.base_url` works there."""
    return f"http://127.0.0.1:{urlsplit(origin).port}"


async def run(job: Job, origin: str, is_paused: Callable[[], bool]) -> Ran:
    """Neither a process nor a connection outlives this call, even if it is cancelled."""
    if isinstance(job.collect, str):
        raise TypeError(f"collect is a list of paths, not {job.collect!r:.80}.")
    wanted = {name: inner_path(name) for name in job.collect}
    endpoint, loop = urlsplit(origin), asyncio.get_running_loop()
    assert endpoint.hostname and endpoint.port
    with contextlib.ExitStack() as held:
        # It is taken for as long as the program runs, so the loop's own few threads would not do.
        thread = ThreadPoolExecutor(1)
        held.callback(thread.shutdown, wait=False)
        process, channel = _start(job, endpoint.port, held)
        relaying = None
        try:
            listener, folder = await loop.run_in_executor(thread, _receive, channel, held)
            if listener is not None and not job.sandbox.unsandboxed:
                relaying = asyncio.create_task(relay(listener, endpoint.hostname, endpoint.port))
            output, limit = await loop.run_in_executor(thread, watch, job.sandbox, process, is_paused, _POLL_SECONDS)
        finally:
            await uncancellable(_stop(process, relaying, thread))
        files: dict[str, bytes] = {}
        if folder is not None:
            files = await uncancellable(asyncio.to_thread(_collect, folder, wanted, job.sandbox.disk_mb << 20))
    return Ran(process.returncode, output, limit, files)


def _start(job: Job, port: int, held: contextlib.ExitStack) -> tuple[ChildProcess, socket.socket]:
    """Return the container, and the socket through which it hands out its file descriptors."""
    scratch = held.enter_context(scratch_folder())
    # With a home of its own, a program's settings and logs stay out of the folder that it works on.
    home, port = (scratch, 0) if job.sandbox.unsandboxed else ("/tmp", port)
    ours, theirs = map(held.enter_context, socket.socketpair())
    with theirs:
        hand_out = [sys.executable, "-I", "-S", "-c", _HAND_OUT, str(theirs.fileno()), str(port)]
        command, variables = [*hand_out, *command_words(job.command)], {"HOME": home, **job.variables}
        process = start(job.sandbox, command, Path(scratch), job.files, job.stdin, variables, [theirs.fileno()])
    assert process.stdout is not None
    held.enter_context(process.stdout)
    return process, ours


def _receive(channel: socket.socket, held: contextlib.ExitStack) -> tuple[socket.socket, int] | tuple[None, None]:
    """Return the listening socket and the working folder, or neither if the container did not start."""
    channel.settimeout(_START_SECONDS)
    try:
        _, descriptors, _, _ = socket.recv_fds(channel, 1, 2)
    except TimeoutError:
        raise TimeoutError(f"The sandbox did not start within {_START_SECONDS} s.") from None
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if not descriptors:
        return None, None
    listener, folder = descriptors
    held.callback(os.close, folder)
    return held.enter_context(socket.socket(fileno=listener)), folder


async def _stop(process: ChildProcess, relaying: asyncio.Task[None] | None, thread: ThreadPoolExecutor) -> None:
    try:
        await process.stop()
        await asyncio.to_thread(thread.shutdown)  # it ends with the process, and uses what is about to be closed
    finally:
        if relaying is not None:
            relaying.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await relaying


def _collect(folder: int, wanted: Mapping[str, PurePosixPath], bytes_left: int) -> dict[str, bytes]:
    """Read no more than the sandbox's disk holds. Sparse files and hard links could add up to far more."""
    files = {}
    for name, path in wanted.items():
        if (content := _read_regular(folder, path, bytes_left)) is not None:
            files[name] = content
            bytes_left -= len(content)
    return files


def _read_regular(folder: int, path: PurePosixPath, most_bytes: int) -> bytes | None:
    """Return None unless it is a regular file that fits. No link is followed: out here, it could lead anywhere."""
    with contextlib.ExitStack() as opened:
        descriptor = folder
        for part in path.parts:
            try:
                mode = os.stat(part, dir_fd=descriptor, follow_symlinks=False).st_mode
                if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
                    return None
                descriptor = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                return None
            opened.callback(os.close, descriptor)
        found = os.fstat(descriptor)
        if not stat.S_ISREG(found.st_mode) or found.st_size > most_bytes:
            return None
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(found.st_size)
