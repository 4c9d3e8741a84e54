"""What makes a run this run: the settings that a resume may not change."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from rollwright.config.schema import FUNCTION_KEYS, Config, keys


def identity(config: Config, fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """Data stands for its content and a reward file for its name and code, so that a project can be moved."""
    stored = config.model_dump(mode="json")
    fixed = {key.name: reduce(getitem, key.name.split("."), stored) for key in keys() if not key.may_change}
    return fixed | {key: Path(str(fixed[key])).name for key in FUNCTION_KEYS if fixed[key]} | dict(fingerprints)


def is_same_run(stored: Mapping[str, Any], present: Mapping[str, Any]) -> bool:
    return {**default_identity(), **stored} == present


def default_identity() -> dict[str, Any]:
    return {key.name: key.default for key in keys() if not key.may_change}
