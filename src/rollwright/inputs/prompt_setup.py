"""Record in a model's folder how it was prompted in training, so that an evaluation prompts it in the same way."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollwright.config import Config
from rollwright.core.errors import InputError
from rollwright.data.columns import ABSENT, lookup
from rollwright.data.config import DataConfig
from rollwright.data.readers import read_rows
from rollwright.runs.files import read_versioned, write_versioned

log = logging.getLogger(__name__)

FILE = "rollwright.json"
_COLUMNS = ("prompt_key", "label_key", "choices_key", "image_key")
_KEYS = {
    "data": ("system_prompt", "template", "raw", "assistant_turn", *_COLUMNS),
    "model": ("chat_template_kwargs", "response_template", "image_kwargs"),
    "rollout": ("stop", "stop_ids", "max_new_tokens"),
}
_OF_A_SOURCE = ("system_prompt", "template")


def record_setup(stored: Mapping[str, Any], folder: Path) -> None:
    """`stored` is the config as run.json has it."""
    write_versioned(folder / FILE, _setup_of(stored))


def with_recorded_setup(config: Config) -> tuple[Config, list[str]]:
    """Return the config with the recorded value for each key that it leaves unset, and the names of those keys."""
    recorded, taken = _recorded(Path(config.model.name)), []
    for name, value in recorded.get("settings", {}).items():
        section_name, key = name.split(".")
        section = getattr(config, section_name)
        value = tuple(value) if isinstance(value, list) else value
        differs = value != getattr(section, key)
        if key in section.model_fields_set or not (differs or key == "max_new_tokens"):  # its default goes by the model
            continue
        if key not in _COLUMNS or not value or _has_column(config.data, str(value)):
            config = config.model_copy(update={section_name: section.model_copy(update={key: value})})
            taken += [name] if differs else []
    for key in recorded.get("by_source", ()):
        if not (config.data.sources or config.eval.sets or key in config.data.model_fields_set):
            neutral = "{{prompt}}" if key == "template" else ""
            raise InputError(
                f"{config.model.name} was trained on sources that differ in data.{key}. Set that key for these rows, "
                f'or evaluate with the run\'s config. For none, set it to "{neutral}".'
            )
    if recorded.get("had_agent") and not config.agent.is_set:
        log.warning("The model was trained with an [agent], and is scored without one. Give eval the run's config.")
    return config, taken


def _has_column(data: DataConfig, name: str) -> bool:
    """Whether the data's first row has it. Rows of another layout are read by their own names."""
    if data.path is None or (isinstance(data.path, Path) and data.path.is_fifo()):  # a pipe can be read only once
        return False
    _, first = next(read_rows(data, held_out=True))
    return lookup(first, name) is not ABSENT


def _setup_of(stored: Mapping[str, Any]) -> dict[str, Any]:
    settings = {
        f"{section}.{key}": stored[section][key]
        for section, keys in _KEYS.items()
        for key in keys
        if key in stored[section]
    }
    by_source = []
    for key in _OF_A_SOURCE:
        values = {stored["data"][key] if each[key] is None else each[key] for each in stored["data"]["sources"]}
        if len(values) > 1:
            by_source.append(key)
        elif values:
            settings[f"data.{key}"] = values.pop()
    had_agent = any(stored["agent"][key] for key in ("tools", "environment", "name", "command"))
    return {"settings": settings, "by_source": by_source, "had_agent": had_agent}


def _recorded(model: Path) -> Mapping[str, Any]:
    """A model that release 0.1.0 exported has no record of its own, but its run has one."""
    if (model / FILE).is_file():
        return read_versioned(model / FILE)
    record = model.parent / "run.json"
    if model.name == "model" and record.is_file():
        return _setup_of(read_versioned(record)["config"])
    return {}
