"""What makes a run this run: the settings that a resume may not change."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from rollwright.config.schema import Config, keys


def identity(config: Config, fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """Data stands for its content and a reward file for its name, so that a project can be moved."""
    stored = config.model_dump(mode="json")
    fixed = {key.name: reduce(getitem, key.name.split("."), stored) for key in keys() if not key.may_change}
    return fixed | {"reward.name": Path(stored["reward"]["name"]).name} | dict(fingerprints)


def default_identity() -> dict[str, Any]:
    return {key.name: key.default for key in keys() if not key.may_change}
