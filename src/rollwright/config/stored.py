"""A config as it may be written down or shown: plain JSON, with no secret."""

from typing import Any

from rollwright.config.schema import Config
from rollwright.core.redaction import masked

_FREE_FORM = ("options", "task_options", "env", "command")
"""The keys under which users give names and values of their own."""


def stored_form(config: Config) -> dict[str, Any]:
    stored: dict[str, Any] = without_secrets(config.model_dump(mode="json"))
    return stored


def without_secrets(value: Any, name: str = "") -> Any:
    """Of a config's JSON, of a part of it, or of a run's identity, whose keys are dotted."""
    last = name.rpartition(".")[2]
    if last in _FREE_FORM:
        return masked(value)
    if isinstance(value, dict):
        return {key: without_secrets(each, key) for key, each in value.items()}
    return [without_secrets(each) for each in value] if isinstance(value, list) else value
