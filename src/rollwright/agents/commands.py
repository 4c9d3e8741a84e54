"""Run a program that talks to the chat endpoint."""

import asyncio
import contextlib
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from rollwright.agents.variables import plain_variables
from rollwright.runtime.event_loop import uncancellable
from rollwright.runtime.supervisor import ChildProcess

_OUTPUT_BYTES = 1 << 20
_ERROR_BYTES = 2000
_MOST_BYTES = 1 << 28
_POLL_SECONDS = 0.05
_TRACEBACK = re.compile(r'^  File ".*\n(?: .*\n)*(?:\w+\.)*(\w+)', re.MULTILINE)
"""Its group is the name of the exception's class, which Python prints after the frames."""


class CommandFailed(Exception):
    @property
    def exception_name(self) -> str | None:
        """The class of the exception that ended the command, if it printed a Python traceback."""
        names = _TRACEBACK.findall(str(self))
        return names[-1] if names else None


async def run_command(command: Sequence[str], added: Mapping[str, str], stdin: str, folder: Path | None) -> str:
    """Return the end of its standard output. No process that it starts outlives it, a cancellation or the run."""
    with contextlib.ExitStack() as cleanup:
        environment = plain_variables(home=cleanup.enter_context(_empty_folder())) | dict(added)
        workdir = folder or cleanup.enter_context(_empty_folder())
        given, output, errors = (cleanup.enter_context(tempfile.TemporaryFile()) for _ in range(3))
        given.write(stdin.encode(errors="replace"))
        given.seek(0)
        process = ChildProcess(command, env=environment, cwd=workdir, stdin=given, stdout=output, stderr=errors)
        try:
            while process.poll() is None:
                if _size(output) + _size(errors) > _MOST_BYTES:
                    raise CommandFailed(f"{command[0]} printed more than {_MOST_BYTES >> 20} MB.")
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            await uncancellable(process.stop())
        if process.returncode:
            last = _end_of(errors if _size(errors) else output, _ERROR_BYTES).strip()
            raise CommandFailed(f"{command[0]} ended with exit status {process.returncode}.\n{last}".strip())
        return _end_of(output, _OUTPUT_BYTES)


def _empty_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="rollwright-", ignore_cleanup_errors=True)


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def _end_of(file: IO[bytes], most_bytes: int) -> str:
    left_out = file.seek(max(0, _size(file) - most_bytes))
    mark = f"[{left_out:,} bytes left out]\n" if left_out else ""
    return mark + file.read().decode(errors="replace")
