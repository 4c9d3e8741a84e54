"""`preflight.py find|import NAME...` prints, as JSON, this environment's versions and the names that it lacks."""

import importlib.metadata
import importlib.util
import json
import pkgutil
import re
import sys


def version_of(*distributions: str) -> str | None:
    for name in distributions:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def why_missing(name: str, *, imports: bool) -> str | None:
    package = re.split("[.:]", name)[0]
    if importlib.util.find_spec(package) is None:
        return "not installed"
    try:
        if imports:
            pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:200]
    return None


if __name__ == "__main__":
    mode, *names = sys.argv[1:]
    found = {
        "torch": version_of("torch"),
        "nccl": version_of("nvidia-nccl-cu13", "nvidia-nccl-cu12"),
        "missing": {name: why for name in names if (why := why_missing(name, imports=mode == "import"))},
    }
    print(f"\n{json.dumps(found)}", file=sys.__stdout__)
