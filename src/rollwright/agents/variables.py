"""The environment variables of an agent's command."""

import os
import site
from collections.abc import Mapping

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


def plain_variables(home: str) -> dict[str, str]:
    """Return what every command gets. A home of its own keeps it from loading the user's tokens and shell profile."""
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    # Python would look for the packages of `pip install --user` in the new home.
    return inherited | {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}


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
