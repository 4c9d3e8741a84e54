"""Build the page as one piece of HTML, with a policy under which nothing but its own code runs."""

import base64
import hashlib
from collections.abc import Mapping
from importlib import resources
from typing import Any

from rollwright.runs.files import to_json

_STYLES = ("vendor/uPlot.min.css", "page.css")
_SCRIPTS = ("dom", "source", "chart", "curves", "rollout", "search", "groups", "follow", "ledger", "timeline", "app")
"""They share one scope, in this order."""


def build_page(answers: Mapping[str, Any] | None = None) -> tuple[str, str]:
    """Return the HTML and its Content-Security-Policy. With `answers` it holds its data, and can reach no server."""
    style = "\n".join(map(_read, _STYLES))
    library = f"/*\n{_read('vendor/uPlot.LICENSE')}*/\n{_read('vendor/uPlot.iife.min.js')}"
    script = "\n".join(['"use strict";', *(_read(f"{name}.js") for name in _SCRIPTS)])
    policy = (
        f"default-src 'none'; script-src {_digest(library)} {_digest(script)}; style-src {_digest(style)}; "
        + ("img-src 'self' data:; connect-src 'self'; " if answers is None else "img-src data:; ")
        + "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    data = to_json(answers).replace("<", "\\u003c")  # or a response could close the script element
    html = _read("page.html").format(policy=policy, style=style, data=data, library=library, script=script)
    return html, policy


def _read(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
