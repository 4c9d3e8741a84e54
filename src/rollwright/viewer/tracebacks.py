"""Take the user's files and keys out of the errors on a page that is meant for sharing."""

import re
from typing import Any

from rollwright.core.redaction import without_credentials

_ERROR_KEYS = ("error", "reason")
_HEADING = re.compile(r"^.*Traceback \(most recent call last\):\n", re.MULTILINE)
_FRAME = re.compile(r'^([ |]*)File ".*", line \d+.*\n(?:\1 .*\n)*', re.MULTILINE)
"""Matches a file's line, and the source that is indented under it. An exception group draws a margin before both."""
_QUOTED_PATH = re.compile(r"""(?<=['"])~?/[^'"\n]*/[^'"\n]*""")
_BARE_PATH = re.compile(r"""(?<![\w/.)\]])~?/[^\s/'"]+/[^\s'",:)]*""")


def without_files(value: Any) -> Any:
    """Return a copy of JSON data whose errors have their exceptions, but no frame, source line or absolute path."""
    if isinstance(value, list | tuple):
        return [without_files(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {key: _cleaned(each) if _is_error(value, key) else without_files(each) for key, each in value.items()}


def _is_error(record: dict[str, Any], key: str) -> bool:
    text = record[key]
    if not isinstance(text, str):
        return False
    is_tool_result = key == "content" and record.get("role") == "tool"
    return key in _ERROR_KEYS or (is_tool_result and (text.startswith("Error: ") or bool(_FRAME.search(text))))


def _cleaned(error: str) -> str:
    error = without_credentials(_FRAME.sub("", _HEADING.sub("", error)))
    return _BARE_PATH.sub("⟨path⟩", _QUOTED_PATH.sub("⟨path⟩", error))
