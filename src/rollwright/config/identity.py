"""What a run stores of its config: the settings without their secrets, and those that a resume may not change."""

import hashlib
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from rollwright.agents.config import MCP_PREFIX, OPENENV_PREFIX, has_prefix
from rollwright.config.schema import Config, Key, keys
from rollwright.core.redaction import masked
from rollwright.core.section import Section
from rollwright.rewards.builtins import REWARD_MODEL, builtin_of
from rollwright.rewards.config import Grading

_FREE_FORM = ("options", "task_options", "env", "command")
"""The keys under which users give names and values of their own, and thus perhaps a secret."""
_WEIGHT_FILES = (".safetensors", ".bin")
_BLOCKS, _BLOCK_BYTES = 64, 4096


def stored_form(config: Config) -> dict[str, Any]:
    """Return the config as it may be written down or shown: plain JSON, with no secret."""
    return dict(_without_secrets(config.model_dump(mode="json")))


def identity(config: Config, fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """Return what makes a run this run. No path is in it, only names and contents, so that a project can be moved."""
    stored = _fixed(config, config.model_dump(mode="json"))
    fixed = {key.name: reduce(getitem, key.name.split("."), stored) for key in keys() if not key.may_change}
    fixed["agent.command"] = [re.sub(r"^/.*/", "", word) for word in config.agent.command]
    models = "model.name", "model.adapter", "algorithm.teacher"
    fixed |= {name: _model_fingerprint(fixed[name]) for name in models if fixed[name]}
    return dict(_without_secrets(fixed)) | dict(fingerprints)


def changes(stored: Mapping[str, Any], present: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each change. A fingerprint that the stored run lacks counts as none."""
    was = up_to_date(stored)
    return {name: (was[name], value) for name, value in present.items() if was.get(name, value) != value}


def up_to_date(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the keys that a stored identity lacks. They are newer than the run, which thus had their defaults."""
    completed = {key.name: _completed(key, stored) for key in keys() if not key.may_change}
    return {**stored, **_without_secrets(completed)}


def defaults_in(config: Config) -> dict[str, Any]:
    """Return the settings that were left unset and may not change, by names such as `reward.parts.0.weight`."""
    return {name: to_jsonable_python(getattr(table, key.name)) for name, table, key in _unset_keys(config)}


def restore_defaults(config: Config, defaults: Mapping[str, Any]) -> None:
    """Put defaults, such as a run's own `defaults_in`, into a config that was just read. They still count as unset."""
    for name, table, key in _unset_keys(config):
        if name in defaults and defaults[name] != to_jsonable_python(getattr(table, key.name)):
            vars(table)[key.name] = TypeAdapter(key.field.rebuild_annotation()).validate_python(defaults[name])


def _unset_keys(value: Any, prefix: str = "") -> Iterator[tuple[str, Section, Key]]:
    """Yield each unset key that may not change, with its dotted name and the section or table that has it."""
    if isinstance(value, Section):
        for key in _fixed_keys(type(value)):
            member = getattr(value, key.name)
            if key.name in value.model_fields_set or isinstance(member, Section):
                yield from _unset_keys(member, f"{prefix}{key.name}.")
            else:
                yield prefix + key.name, value, key
    elif isinstance(value, tuple | dict):
        for name, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _unset_keys(member, f"{prefix}{name}.")


def _fixed_keys(kind: type[Section]) -> list[Key]:
    every = (Key(name, field) for name, field in kind.model_fields.items())
    return [key for key in every if not key.may_change]


def _completed(key: Key, stored: Mapping[str, Any]) -> Any:
    """Tables such as those of `data.sources` gain keys too."""
    value = stored.get(key.name, key.default)
    kinds = [each for each in get_args(key.field.annotation) if isinstance(each, type) and issubclass(each, Section)]
    if not kinds or not value:
        return value

    def complete(table: Mapping[str, Any]) -> dict[str, Any]:
        return {inner.name: _completed(inner, table) for inner in _fixed_keys(kinds[0])}

    if isinstance(value, dict):
        return {name: complete(each) for name, each in value.items()}
    return list(map(complete, value))


def _fixed(value: Any, dumped: Any) -> Any:
    """Return the JSON of a value, without the keys that may change and without its files' folders."""
    if isinstance(value, Section):
        kept = [key.name for key in _fixed_keys(type(value))]
        fixed = {name: None if name == "path" else _fixed(getattr(value, name), dumped[name]) for name in kept}
        if isinstance(value, Grading) and builtin_of(value.name) is REWARD_MODEL:
            fixed["name"] = re.sub(r"^/.*/", "", str(value.name))
        return fixed
    if isinstance(value, tuple):
        return list(map(_fixed, value, dumped))
    if isinstance(value, dict) and isinstance(dumped, dict):
        return dict(zip(dumped, map(_fixed, value.values(), dumped.values()), strict=True))
    if has_prefix(dumped, (OPENENV_PREFIX, MCP_PREFIX)):  # a server may move, and is known by its schemas
        return dumped.partition(":")[0]
    return re.sub(r"^/.*/(?=[^/]+\.py:\w+$)", "", dumped) if isinstance(dumped, str) else dumped


def _without_secrets(value: Any, name: str = "") -> Any:
    """`value` is a config's JSON, a part of it, or a run's identity, whose keys are dotted."""
    if name.rpartition(".")[2] in _FREE_FORM:
        return masked(value)
    if isinstance(value, dict):
        return {key: _without_secrets(each, key) for key, each in value.items()}
    return [_without_secrets(each) for each in value] if isinstance(value, list) else value


def weights_digest(name: str) -> str | None:
    """Return a checksum of every byte of a local model's weights, of which its fingerprint takes only a sample."""
    if not Path(name).is_absolute():
        return None
    checksum = 0
    for path in _files_in(name, _WEIGHT_FILES):
        with suppress(PermissionError), path.open("rb") as file:
            while block := file.read(1 << 24):
                checksum = zlib.crc32(block, checksum)
    return f"the checksum {checksum:08x}"


def _model_fingerprint(name: str) -> str:
    """Of a large file only some evenly spaced blocks are read. Stored runs hold this hash, so it may never change."""
    if not Path(name).is_absolute():
        return name
    digest = hashlib.sha256()
    for path in _files_in(name, (*_WEIGHT_FILES, ".json", ".jinja")):
        size = path.stat().st_size
        digest.update(repr((path.name, size)).encode())
        with suppress(PermissionError), path.open("rb", buffering=0) as file:  # if it is needed, loading will say so
            for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
                file.seek(offset)
                digest.update(file.read(_BLOCK_BYTES))
    return f"the folder {Path(name).name} with the hash {digest.hexdigest()[:12]}"


def _files_in(folder: str, suffixes: tuple[str, ...]) -> list[Path]:
    return sorted(path for path in Path(folder).glob("[!.]*") if path.suffix in suffixes and path.is_file())
