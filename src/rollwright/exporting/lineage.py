"""Follow a model back through the runs that made it, to the model that the first one began with."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollwright.core.errors import InputError
from rollwright.core.text_files import read_text
from rollwright.inputs.model_source import MADE_FROM, ModelSource, find_model

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Lineage:
    """What a model card tells of the runs that made a model."""

    base: str
    """The earliest model that is known: a name on the hub, or a folder."""
    configs: list[Row]
    """The config of each run, as run.json has it. The earliest comes first."""
    step: int | None
    evaluations: list[tuple[Row | None, Row]]
    """For each held-out set: the last run's first evaluation if that is an earlier one, and the one at `step`."""

    @classmethod
    def of(cls, source: ModelSource) -> "Lineage":
        name, seen, configs = source.name, set(), list[Row]()
        with suppress(InputError):  # an earlier run may be damaged by now
            while Path(name).is_absolute() and Path(name).is_dir() and name not in seen:
                seen.add(name)
                model = find_model(name)
                if model.run is not None:
                    configs.insert(0, model.run.record()["config"])
                name = _parent_of(model) or name
        return cls(name, configs, source.setup.get("step"), _evaluations(source))

    @property
    def hub_base(self) -> str | None:
        return hub_name(self.base)


def hub_name(name: str) -> str | None:
    """Return the name on the hub of what is no local path, or of a folder in the hub's cache."""
    if cached := re.search(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/\w+$", name):
        return f"{cached[1]}/{cached[2]}"
    return name if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) else None


def _parent_of(model: ModelSource) -> str | None:
    if model.run is not None:
        began = model.run.record()["config"]["model"]
        adapter = began.get("adapter")
        is_traced = adapter and Path(adapter).is_dir() and _is_from_run(find_model(adapter))
        return str(adapter if is_traced else began["name"])
    if MADE_FROM in model.setup and Path(model.setup[MADE_FROM]).is_dir():
        return str(model.setup[MADE_FROM])
    base = model.setup.get("base_model")  # an export has this
    if base is None and model.is_adapter:
        base = json.loads(read_text(Path(model.name, "adapter_config.json"))).get("base_model_name_or_path")
    return None if base is None else str(base)


def _is_from_run(model: ModelSource) -> bool:
    return model.run is not None or MADE_FROM in model.setup


def _evaluations(source: ModelSource) -> list[tuple[Row | None, Row]]:
    """Return `Lineage.evaluations`. `best/` has its own scores, which outlast a resume from an earlier step."""
    rows = list(source.run.logs.read("eval")) if source.run else []

    def first_like(after: Row) -> Row | None:
        same = (row for row in rows if all(row.get(key) == after.get(key) for key in ("dataset", "prompts")))
        return next((row for row in same if row["step"] < source.setup["step"]), None)

    own = source.setup.get("scores") or [row for row in rows if row["step"] == source.setup.get("step")]
    return [(first_like(after), after) for after in own]
