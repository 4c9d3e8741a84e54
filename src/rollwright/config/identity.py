"""What makes a run this run: the settings that a resume may not change."""

import re
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

from rollwright.config.schema import Config, keys
from rollwright.section import MayChange, Section


def identity(config: Config, fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """Data stands for its content and a function's file for its name and code, so that a project can be moved."""
    stored = _fixed(config, config.model_dump(mode="json"))
    fixed = {key.name: reduce(getitem, key.name.split("."), stored) for key in keys() if not key.may_change}
    fixed["agent.command"] = [re.sub(r"^/.*/", "", word) for word in config.agent.command]
    return fixed | dict(fingerprints)


def is_same_run(stored: Mapping[str, Any], present: Mapping[str, Any]) -> bool:
    return {**default_identity(), **stored} == present


def default_identity() -> dict[str, Any]:
    return {key.name: key.default for key in keys() if not key.may_change}


def _fixed(value: Any, dumped: Any) -> Any:
    """A value as JSON, without the keys that may change and without its files' folders."""
    if isinstance(value, Section):
        kept = [name for name, field in type(value).model_fields.items() if MayChange not in field.metadata]
        return {name: None if name == "path" else _fixed(getattr(value, name), dumped[name]) for name in kept}
    if isinstance(value, tuple):
        return list(map(_fixed, value, dumped))
    if isinstance(value, dict) and isinstance(dumped, dict):
        return dict(zip(dumped, map(_fixed, value.values(), dumped.values()), strict=True))
    return re.sub(r"^/.*/(?=[^/]+\.py:\w+$)", "", dumped) if isinstance(dumped, str) else dumped
