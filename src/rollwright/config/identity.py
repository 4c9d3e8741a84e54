"""What makes a run this run: the settings that a resume may not change, whichever version stored them."""

import hashlib
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from rollwright.config.schema import Config, Key, keys
from rollwright.config.stored import without_secrets
from rollwright.core.section import Section

T = TypeVar("T")

_MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja")
_BLOCKS, _BLOCK_BYTES = 64, 4096


def identity(config: Config, fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """Data stands for its content, and a function's file or a model's folder for its name and content, so that a
    project can be moved."""
    stored = _fixed(config, config.model_dump(mode="json"))
    fixed = {key.name: reduce(getitem, key.name.split("."), stored) for key in keys() if not key.may_change}
    fixed["agent.command"] = [re.sub(r"^/.*/", "", word) for word in config.agent.command]
    fixed |= {name: _model(fixed[name]) for name in ("model.name", "algorithm.teacher") if fixed[name]}
    return dict(without_secrets(fixed)) | dict(fingerprints)


def changes(stored: Mapping[str, Any], present: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Each with its old and its new value. A fingerprint that the stored run lacks cannot tell, and is passed over."""
    was = up_to_date(stored)
    return {name: (was[name], value) for name, value in present.items() if was.get(name, value) != value}


def up_to_date(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A key that a stored identity does not know is newer than the run, which thus had its default."""
    completed = {key.name: _completed(key, stored) for key in keys() if not key.may_change}
    return {**stored, **without_secrets(completed)}


def defaults_in(value: Any, prefix: str = "") -> dict[str, Any]:
    """The settings that were left unset and may not change, by names such as `reward.parts.0.weight`."""
    found: dict[str, Any] = {}
    for name, each, unset in _members(value):
        found |= {prefix + name: to_jsonable_python(each)} if unset else defaults_in(each, f"{prefix}{name}.")
    return found


def with_defaults(value: T, defaults: Mapping[str, Any], prefix: str = "") -> T:
    """With a run's own `defaults_in` in place of this version's. They still count as unset."""
    members = {}
    for name, each, unset in _members(value):
        if unset and (kept := defaults.get(prefix + name, now := to_jsonable_python(each))) != now:
            members[name] = TypeAdapter(unset.field.rebuild_annotation()).validate_python(kept)
        elif (inner := with_defaults(each, defaults, f"{prefix}{name}.")) is not each:
            members[name] = inner
    if not members:
        return value
    if isinstance(value, Section):
        return value.model_construct(value.model_fields_set, **dict(value) | members)
    whole = {name: each for name, each, _ in _members(value)} | members
    return tuple(whole.values()) if isinstance(value, tuple) else whole  # type: ignore[return-value]


def _members(value: Any) -> Iterator[tuple[str, Any, Key | None]]:
    """Of a section, or of several tables: each one's name and value, and its key if it was left unset."""
    if isinstance(value, Section):
        for key in _fixed_keys(type(value)):
            each = getattr(value, key.name)
            yield key.name, each, None if key.name in value.model_fields_set or isinstance(each, Section) else key
    elif isinstance(value, tuple | dict):
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(each, Section):
                yield str(name), each, None


def _fixed_keys(kind: type[Section]) -> list[Key]:
    return [key for name, field in kind.model_fields.items() if not (key := Key(name, field)).may_change]


def _completed(key: Key, stored: Mapping[str, Any]) -> Any:
    """Tables such as those of `data.sources` gain keys too."""
    value = stored.get(key.name, key.default)
    kinds = [each for each in get_args(key.field.annotation) if isinstance(each, type) and issubclass(each, Section)]
    if not kinds or not value:
        return value

    def complete(table: Mapping[str, Any]) -> dict[str, Any]:
        return {inner.name: _completed(inner, table) for inner in _fixed_keys(kinds[0])}

    return (
        {name: complete(each) for name, each in value.items()} if isinstance(value, dict) else [*map(complete, value)]
    )


def _fixed(value: Any, dumped: Any) -> Any:
    """A value as JSON, without the keys that may change and without its files' folders."""
    if isinstance(value, Section):
        kept = [key.name for key in _fixed_keys(type(value))]
        return {name: None if name == "path" else _fixed(getattr(value, name), dumped[name]) for name in kept}
    if isinstance(value, tuple):
        return list(map(_fixed, value, dumped))
    if isinstance(value, dict) and isinstance(dumped, dict):
        return dict(zip(dumped, map(_fixed, value.values(), dumped.values()), strict=True))
    return re.sub(r"^/.*/(?=[^/]+\.py:\w+$)", "", dumped) if isinstance(dumped, str) else dumped


def weights_digest(name: str) -> str | None:
    """Of every byte of a local model's weights, where `_model` takes only a sample."""
    if not (folder := Path(name)).is_absolute():
        return None
    checksum = 0
    for path in sorted(each for each in folder.glob("[!.]*") if each.suffix in _MODEL_FILES[:2] and each.is_file()):
        with suppress(PermissionError), path.open("rb") as file:
            while block := file.read(1 << 24):
                checksum = zlib.crc32(block, checksum)
    return f"the checksum {checksum:08x}"


def _model(name: str) -> str:
    """Of a large file only some evenly spaced blocks are read. Stored runs hold this hash, so it may never change."""
    if not (folder := Path(name)).is_absolute():
        return name
    digest = hashlib.sha256()
    for path in sorted(each for each in folder.glob("[!.]*") if each.suffix in _MODEL_FILES and each.is_file()):
        size = path.stat().st_size
        digest.update(repr((path.name, size)).encode())
        try:
            with path.open("rb", buffering=0) as file:
                for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
                    file.seek(offset)
                    digest.update(file.read(_BLOCK_BYTES))
        except PermissionError:  # if the model needs that file, loading it will say so
            continue
    return f"the folder {folder.name} with the hash {digest.hexdigest()[:12]}"
