"""Run a program that talks to the chat endpoint."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from rollwright.lanes import to_its_end
from rollwright.tether import end_tethered, tethered

_KEPT_BYTES = 1 << 20
_MOST_BYTES = 1 << 28
_POLL_SECONDS = 0.05
_OTHER_CREDENTIALS = ("ANTHROPIC_AUTH_TOKEN", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID")


class CommandFailed(Exception):
    pass


def variables(origin: str, key: str) -> dict[str, str]:
    """Anthropic's clients add the /v1 themselves."""
    host = origin.removeprefix("http://").rpartition(":")[0].strip("[]")
    direct = ",".join(filter(None, (os.environ.get("NO_PROXY") or os.environ.get("no_proxy"), host)))
    return {
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{origin}/v1"),
        "ANTHROPIC_BASE_URL": origin,
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), key),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), direct),
    }


async def run_command(command: Sequence[str], added: Mapping[str, str], stdin: str, folder: Path | None) -> str:
    """The end of its standard output. No process that it starts outlives it, a cancellation or the run."""
    environment = {name: value for name, value in os.environ.items() if name not in _OTHER_CREDENTIALS} | dict(added)
    with contextlib.ExitStack() as cleanup:
        home = folder or cleanup.enter_context(
            tempfile.TemporaryDirectory(prefix="rollwright-", ignore_cleanup_errors=True)
        )
        given, output, errors = (cleanup.enter_context(tempfile.TemporaryFile()) for _ in range(3))
        given.write(stdin.encode(errors="replace"))
        given.seek(0)
        process = tethered(command, env=environment, cwd=home, stdin=given, stdout=output, stderr=errors)
        try:
            while process.poll() is None:
                if _size(output) + _size(errors) > _MOST_BYTES:
                    raise CommandFailed(f"{command[0]} printed more than {_MOST_BYTES >> 20} MB.")
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            await to_its_end(end_tethered([process]))
        if process.returncode:
            last = (_end_of(errors) or _end_of(output)).strip()[-2000:]
            raise CommandFailed(f"{command[0]} ended with exit status {process.returncode}.\n{last}".strip())
        return _end_of(output)


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def _end_of(file: IO[bytes]) -> str:
    file.seek(max(0, _size(file) - _KEPT_BYTES))
    return file.read().decode(errors="replace")
