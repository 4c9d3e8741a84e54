"""Ask a server's interpreter what it has installed, before anything slow is started."""

import json
import subprocess
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from rollwright.core.errors import InputError
from rollwright.engines.servers.backend import INSIDE, ServerBackend
from rollwright.runtime.allocation import untuned_environment

_SECONDS = 600


@dataclass(frozen=True)
class PythonEnvironment:
    """What an interpreter has installed. A version is None where it is not known."""

    torch: str | None = None
    nccl: str | None = None
    missing: Mapping[str, str] = field(default_factory=dict)
    """Why each module that was asked for is not there."""

    def has_older_torch_than(self, other: "PythonEnvironment") -> bool:
        own, others = ([int(part) for part in (each.torch or "").split(".")[:2] if part] for each in (self, other))
        return bool(own) and own < others


def own_environment() -> PythonEnvironment:
    return _inspect(sys.executable, "find", ())


def require_environment(backend: ServerBackend, *, imports: bool = False) -> PythonEnvironment:
    """Raise `InputError` if the server lacks a package. Without `imports` they are only looked for, which is quick."""
    requirements = backend.requirements()
    found = _inspect(backend.python, "import" if imports else "find", requirements)
    if found.missing:
        lines = [f"\n  {name}, from {requirements[name]}: {why}" for name, why in found.missing.items()]
        raise InputError(
            f"{backend.python} lacks what {backend.config.name} needs for this run:{''.join(lines)}\n"
            "Install that there, or set engine.python to the interpreter of the server's environment."
        )
    return found


def _inspect(python: str, mode: str, modules: Iterable[str]) -> PythonEnvironment:
    command = [python, str(INSIDE / "preflight.py"), mode, *modules]
    try:
        ran = subprocess.run(
            command, env=untuned_environment(), stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"Cannot run {python} (engine.python): {error}") from error
    reports = [line for line in ran.stdout.splitlines() if line.startswith(b'{"torch"')]
    if not reports:
        output = ran.stderr[-500:].decode(errors="replace").strip()
        raise InputError(f"{python} (engine.python) ended with status {ran.returncode} as it was tried. {output}")
    return PythonEnvironment(**json.loads(reports[-1]))
