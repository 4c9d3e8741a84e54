"""A config as it may be written down or shown: plain JSON, with no secret."""

from typing import Any

from rollwright.config.schema import Config
from rollwright.redaction import masked, masked_command

_FREE_TABLES = ("options", "task_options", "env")
"""The keys under which users give names and values of their own."""


def stored_form(config: Config) -> dict[str, Any]:
    stored: dict[str, Any] = without_secrets(config.model_dump(mode="json"))
    return stored


def without_secrets(value: Any, name: str = "") -> Any:
    """Of a config's JSON, of a part of it, or of a run's identity, whose keys are dotted."""
    last = name.rpartition(".")[2]
    if last in _FREE_TABLES:
        return masked(value)
    if last == "command" and isinstance(value, list):
        return masked_command(value)
    if isinstance(value, dict):
        return {key: without_secrets(each, key) for key, each in value.items()}
    return [without_secrets(each) for each in value] if isinstance(value, list) else value
