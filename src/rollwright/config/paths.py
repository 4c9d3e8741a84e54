"""Make a config's paths absolute, those in its nested tables too."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollwright.data.config import is_named
from rollwright.section import Section, given

_FOLDERS = ("out", "media_root")
_DATA = ("path", "data")
_MODELS = ("model.name", "algorithm.teacher")
_FUNCTIONS = ("reward.name", "rollout.filter", "algorithm.advantage", "algorithm.loss")


def anchor(key: str, value: Any, home: Path) -> Any:
    """`key` is the dotted name of the setting. Names on the hub stay as they are."""
    if key in ("data.sources", "eval.sets") and isinstance(value, list | tuple):
        return [_table("data", "path", each, home) for each in value]
    if key == "reward.parts" and isinstance(value, list | tuple):
        return [_table("reward", "name", each, home) for each in value]
    if key == "reward.by_source" and isinstance(value, Mapping):
        return {source: _table("reward", "name", each, home) for source, each in value.items()}
    if not isinstance(value, str | os.PathLike) or not (text := os.fspath(value)):
        return value
    last = key.rpartition(".")[2]
    if last in _FOLDERS or (last in _DATA and not (isinstance(value, str) and is_named(value, home))):
        return _absolute(text, home)
    if key == "engine.python" and "/" in text:  # its link is not followed, which would leave the environment
        return _absolute(text, home)
    if key in _MODELS:
        return folder if os.path.isdir(folder := _absolute(text, home)) else text  # noqa: PTH112
    if key in _FUNCTIONS and (match := re.fullmatch(r"(.+\.py):(\w+)", text)):
        return f"{_absolute(match[1], home)}:{match[2]}"
    return value


def _table(section: str, short_form: str, table: Any, home: Path) -> dict[str, Any]:
    settings = given(table) if isinstance(table, Mapping | Section) else {short_form: table}
    return {name: anchor(f"{section}.{name}", value, home) for name, value in settings.items()}


def _absolute(path: str, home: Path) -> str:
    return os.path.normpath(home / Path(path).expanduser())
