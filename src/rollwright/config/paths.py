"""Make a config's paths absolute, those in its nested tables too."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollwright.agents.config import MCP_PREFIX, has_prefix
from rollwright.core.errors import InputError
from rollwright.core.section import Section, given
from rollwright.data.config import is_named
from rollwright.models.config import TEMPLATE_SUFFIXES, is_jinja
from rollwright.rewards.builtins import BUILTINS

_FOLDERS = ("out", "media_root", "replay")
_DATA = ("path", "data")
_MODELS = ("model.name", "model.adapter", "algorithm.teacher")
_FUNCTIONS = (
    "reward.name",
    "rollout.filter",
    "algorithm.advantage",
    "algorithm.loss",
    "engine.kind",
    "agent.name",
    "agent.environment",
)
_FUNCTION_LISTS = ("agent.tools", "callbacks.on_step", "callbacks.on_evaluation")


def anchor(key: str, value: Any, home: Path) -> Any:
    """Make the paths in one setting absolute, from the folder `home`. Names on the hub stay as they are."""
    if key in ("data.sources", "eval.sets") and isinstance(value, list | tuple):
        return [_table("data", "path", each, home) for each in value]
    if key == "reward.parts" and isinstance(value, list | tuple):
        return [_table("reward", "name", each, home) for each in value]
    if key == "reward.by_source" and isinstance(value, Mapping):
        return {source: _table("reward", "name", each, home) for source, each in value.items()}
    if key in _FUNCTION_LISTS and (isinstance(value, list | tuple | str) or callable(value)):
        return [_function(each, home) for each in (value if isinstance(value, list | tuple) else [value])]
    if key == "agent.environment" and isinstance(value, Mapping):
        return {name: _function(each, home) for name, each in value.items()}
    if key == "agent.command" and isinstance(value, list | tuple | str):
        return [_word(each, home) for each in (_split(value) if isinstance(value, str) else value)]
    if not isinstance(value, str | os.PathLike) or not value:
        return value
    text, last = os.fspath(value), key.rpartition(".")[2]
    if last in _FOLDERS or (last in _DATA and not (isinstance(value, str) and is_named(value, home))):
        return _absolute(text, home)
    if key == "engine.python" and "/" in text:  # its link is not followed, which would leave the environment
        return _absolute(text, home)
    if key == "model.chat_template" and not is_jinja(text):
        path = _absolute(text, home)
        return path if text.endswith(TEMPLATE_SUFFIXES) or os.path.exists(path) else text  # noqa: PTH110
    if key in _MODELS:
        folder = _absolute(text, home)
        return folder if os.path.isdir(folder) else text  # noqa: PTH112
    if key == "reward.name" and text not in BUILTINS:
        folder = _absolute(text, home)
        if os.path.isfile(f"{folder}/config.json"):  # noqa: PTH113
            return folder
    return _function(value, home) if key in _FUNCTIONS else value


def expanded(path: str | os.PathLike[str]) -> Path:
    """`Path.expanduser` would raise for a `~name` that is no user's. Like the shell, this leaves it as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _function(value: Any, home: Path) -> Any:
    if has_prefix(value, MCP_PREFIX):
        words = _split(value.removeprefix(MCP_PREFIX), "A command in agent.tools")
        return value if "://" in "".join(words[:1]) else MCP_PREFIX + shlex.join(_word(each, home) for each in words)
    match = re.fullmatch(r"(.+\.py):(\w+)", os.fspath(value)) if isinstance(value, str | os.PathLike) else None
    return f"{_absolute(match[1], home)}:{match[2]}" if match else value


def _word(word: Any, home: Path) -> Any:
    """A command runs in an empty folder, so a word that names a file, such as `agent.py`, must say where that is."""
    word = os.fspath(word) if isinstance(word, os.PathLike) else word
    is_file = isinstance(word, str) and re.search(r"[./]", word) and os.path.isfile(os.path.join(home, word))  # noqa: PTH113, PTH118
    return _absolute(word, home) if is_file else word


def _split(command: str, what: str = "agent.command") -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise InputError(f"{what} is {command!r:.80}: {error}.") from None


def _table(section: str, short_form: str, table: Any, home: Path) -> dict[str, Any]:
    settings = given(table) if isinstance(table, Mapping | Section) else {short_form: table}
    return {name: anchor(f"{section}.{name}", value, home) for name, value in settings.items()}


def _absolute(path: str, home: Path) -> str:
    return os.path.normpath(home / expanded(path))
