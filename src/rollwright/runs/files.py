"""Write files that a kill or a full disk cannot leave half done, and that state their format."""

import functools
import json
import math
import operator
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pydantic_core

from rollwright.core.errors import InputError

FORMAT_VERSION = 1
"""The format of the run folder and all that is in it. A file states it in its first bytes, in later formats too."""
_FIRST_BYTES = 512


def to_json(value: Any, indent: int | None = None) -> str:
    """Encode a value as strict JSON. What JSON cannot hold becomes null, or a description of it."""
    try:
        return _strict_encoder(indent).encode(value)
    except ValueError:  # few values hold a NaN, and looking for one takes longer than encoding
        return json.dumps(_finite(value), indent=indent, default=_describe)


def to_compact_json(plain: Any) -> bytes:
    """Encode lists, dicts, numbers and text with no spaces, several times as fast as the standard library does."""
    try:
        return pydantic_core.to_json(plain)
    except pydantic_core.PydanticSerializationError:  # a text with a lone surrogate, which UTF-8 cannot hold
        return json.dumps(plain, separators=(",", ":")).encode()


@functools.cache
def _strict_encoder(indent: int | None) -> json.JSONEncoder:
    return json.JSONEncoder(indent=indent, default=_describe, allow_nan=False)


def _describe(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    return f"<{len(value)} bytes>" if isinstance(value, bytes) else re.sub(r" at 0x\w+>$", ">", repr(value))


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they are written as null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: _finite(each) for key, each in value.items()}
    return [_finite(each) for each in value] if isinstance(value, list | tuple) else value


def read_versioned(path: Path) -> dict[str, Any]:
    require_known_format(path)
    try:
        content: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        operator.index(content["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or was not written by Rollwright ({error!r}).") from error
    return content


def require_known_format(path: Path) -> None:
    """Refuse a JSON or safetensors file of a newer format. Damage is left for the file's reader to report."""
    with suppress(OSError):
        if not path.is_file():
            return
        with path.open("rb") as file:
            stated = re.search(rb'"format_version":\s*"?(\d+)', file.read(_FIRST_BYTES))
        if stated and int(stated[1]) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format {int(stated[1])}, and this Rollwright reads up to {FORMAT_VERSION}. "
                "Upgrade Rollwright to open it."
            )


def write_versioned(path: Path, content: Mapping[str, Any]) -> None:
    write_whole(path, [to_json({"format_version": FORMAT_VERSION, **content}, indent=2)])


def write_whole(path: Path, lines: Iterable[str]) -> None:
    write_draft(path, lines).replace(path)


def write_draft(path: Path, lines: Iterable[str]) -> Path:
    """Put the lines on disk in a hidden file, and return that. The caller renames it to `path`."""
    draft = _hidden_sibling(path, "draft")
    with draft.open("w", buffering=1 << 17, encoding="utf-8") as file:
        file.writelines(line + "\n" for line in lines)
    sync(draft)
    return draft


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only once all of it is on disk."""
    draft = _hidden_sibling(path, "draft")
    yield draft
    sync(draft)
    draft.replace(path)


@contextmanager
def draft_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder beside `path`. Whatever is left of it at the end is removed."""
    draft = _hidden_sibling(path, "draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Rename a folder and then remove it, so that half a folder never stands under the real name."""
    renamed = _hidden_sibling(path, "old")
    shutil.rmtree(renamed, ignore_errors=True)
    shutil.rmtree(path.rename(renamed))


def remove_leftovers(folder: Path) -> None:
    """Clear away what a killed write left in `folder`."""
    for path in (*folder.glob(".*.rollwright-draft"), *folder.glob(".*.rollwright-old")):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_all(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


def _hidden_sibling(path: Path, suffix: str) -> Path:
    """Make a name that no user's file has, so that what bears it may be deleted."""
    return path.with_name(f".{path.name}.rollwright-{suffix}")
