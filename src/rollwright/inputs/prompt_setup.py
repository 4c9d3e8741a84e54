"""Record in a model's folder how it was prompted in training, so that whatever uses it prompts it in the same way."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rollwright.config import Config
from rollwright.config.schema import keys
from rollwright.core.errors import InputError
from rollwright.data.columns import ABSENT, lookup
from rollwright.data.config import DataConfig
from rollwright.data.readers import read_rows
from rollwright.runs.files import write_versioned

log = logging.getLogger(__name__)

FILE = "rollwright.json"
_COLUMNS = ("data.prompt_key", "data.label_key", "data.choices_key", "data.image_key")
_OF_THE_MODEL = (
    *("data.system_prompt", "data.template", "data.raw"),
    *("model.chat_template_kwargs", "model.response_template", "model.image_kwargs"),
    *("rollout.stop", "rollout.stop_ids"),
)
"""Further training takes these over. The others are of the task, and only an evaluation does."""
_KEYS = (*_OF_THE_MODEL, *_COLUMNS, "data.assistant_turn", "rollout.max_new_tokens")
_OF_A_SOURCE = ("system_prompt", "template")

Setup = Mapping[str, Any]


def setup_of(stored: Mapping[str, Any], system_in_rows: str | None = None) -> dict[str, Any]:
    """`stored` is the config as run.json has it. `system_in_rows` is a system message that all its prompts had."""
    settings = {
        name: stored[section][key] for name in _KEYS for section, key in [name.split(".")] if key in stored[section]
    }
    by_source = []
    for key in _OF_A_SOURCE:
        values = {stored["data"][key] if each[key] is None else each[key] for each in stored["data"]["sources"]}
        if len(values) > 1:
            by_source.append(key)
        elif values:
            settings[f"data.{key}"] = values.pop()
    if system_in_rows is not None:
        settings["data.system_prompt"] = system_in_rows
    had_agent = any(stored["agent"][key] for key in ("tools", "environment", "name", "command"))
    return {"settings": settings, "by_source": by_source, "had_agent": had_agent}


def write_setup(setup: Setup, folder: Path) -> None:
    write_versioned(folder / FILE, setup)


def recorded_settings(setup: Setup) -> dict[str, Any]:
    """Return the settings by their dotted names. The record may be a stranger's, so it can set only the known keys."""
    stored, fields = setup.get("settings", {}), {key.name: key.field for key in keys() if key.name in _KEYS}
    try:
        return {
            name: TypeAdapter(field.rebuild_annotation()).validate_python(stored[name])
            for name, field in fields.items()
            if name in stored
        }
    except (ValidationError, TypeError) as error:
        raise InputError(f"The model's {FILE} is damaged: {error}") from None


def for_training(config: Config, setup: Setup) -> dict[str, Any]:
    """Return the recorded settings that a new run on this model takes as its defaults."""
    recorded = recorded_settings(setup)
    return {
        name: recorded[name] for name in _OF_THE_MODEL if name in recorded and _would_change(config, name, recorded)
    }


def with_recorded_setup(config: Config, setup: Setup) -> tuple[Config, list[str]]:
    """Return the config with the recorded value for each key that it leaves unset, and the names of those keys."""
    recorded, taken = recorded_settings(setup), []
    for name, value in recorded.items():
        section_name, key = name.split(".")
        section, differs = getattr(config, section_name), _would_change(config, name, recorded)
        if key in section.model_fields_set or not (differs or key == "max_new_tokens"):  # its default goes by the model
            continue
        if name not in _COLUMNS or not value or _has_column(config.data, str(value)):
            config = config.model_copy(update={section_name: section.model_copy(update={key: value})})
            taken += [name] if differs else []
    for key in setup.get("by_source", ()):
        if not (config.data.sources or config.eval.sets or key in config.data.model_fields_set):
            neutral = "{{prompt}}" if key == "template" else ""
            raise InputError(
                f"{config.model.adapter or config.model.name} was trained on sources that differ in data.{key}. Set "
                f'that key for these rows, or evaluate with the run\'s config. For none, set it to "{neutral}".'
            )
    if setup.get("had_agent") and not config.agent.is_set:
        log.warning("The model was trained with an [agent], and is scored without one. Give eval the run's config.")
    return config, taken


def _would_change(config: Config, name: str, recorded: Mapping[str, Any]) -> bool:
    section_name, key = name.split(".")
    section = getattr(config, section_name)
    return key not in section.model_fields_set and recorded[name] != getattr(section, key)


def _has_column(data: DataConfig, name: str) -> bool:
    """Whether the data's first row has it. Rows of another layout are read by their own names."""
    if data.path is None or (isinstance(data.path, Path) and data.path.is_fifo()):  # a pipe can be read only once
        return False
    _, first = next(read_rows(data, held_out=True))
    return lookup(first, name) is not ABSENT
