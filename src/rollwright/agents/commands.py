"""Run a program that talks to the chat endpoint, in a plain environment."""

import asyncio
import contextlib
import os
import site
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from rollwright.runtime.event_loop import uncancellable
from rollwright.runtime.supervisor import ChildProcess

_OUTPUT_BYTES = 1 << 20
_ERROR_BYTES = 2000
_MOST_BYTES = 1 << 28
_POLL_SECONDS = 0.05
_INHERITED = (
    *("PATH", "SHELL", "USER", "LOGNAME", "TERM", "TMPDIR", "TZ"),
    *("LANG", "LANGUAGE", "LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_NUMERIC", "LC_TIME"),
    *("VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "PYENV_ROOT", "PYENV_VERSION"),
    *("PYTHONPATH", "PYTHONHOME", "PYTHONNOUSERSITE", "PYTHONUTF8", "PYTHONIOENCODING"),
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"),
    *("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"),
)
"""Programs need these to start and to find their libraries. None holds a credential, as a proxy's address may."""

ENDPOINT_VARIABLES = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "OPENAI_API_KEY", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY")


class CommandFailed(Exception):
    """Its message ends with what the command printed last."""


async def run_command(command: Sequence[str], added: Mapping[str, str], stdin: str, folder: Path | None) -> str:
    """Return the end of its standard output. No process that it starts outlives it, a cancellation or the run."""
    with contextlib.ExitStack() as cleanup:
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        # A home of its own keeps it from the user's tokens and profile, but not from `pip install --user` packages.
        environment |= {"HOME": cleanup.enter_context(scratch_folder()), "PYTHONUSERBASE": site.getuserbase(), **added}
        workdir = folder or cleanup.enter_context(scratch_folder())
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


def endpoint_variables(origin: str, key: str, named: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that point clients at the endpoint, past any proxy. Anthropic's add the /v1 themselves."""
    host = origin.removeprefix("http://").rpartition(":")[0].strip("[]")
    known = os.environ | dict(named)
    no_proxy = known.get("NO_PROXY") or known.get("no_proxy")
    direct = f"{no_proxy},{host}" if no_proxy else host
    return {
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{origin}/v1"),
        "ANTHROPIC_BASE_URL": origin,
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), key),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), direct),
    }


def as_words(command: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Return a user's command as a list of strings."""
    if isinstance(command, str) or not command:
        raise TypeError(f"A command is a list of a program and its arguments, not {command!r:.80}.")
    return [os.fspath(word) for word in command]


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="rollwright-", ignore_cleanup_errors=True)


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def _end_of(file: IO[bytes], most_bytes: int) -> str:
    left_out = file.seek(max(0, _size(file) - most_bytes))
    mark = f"[{left_out:,} bytes left out]\n" if left_out else ""
    return mark + file.read().decode(errors="replace")
