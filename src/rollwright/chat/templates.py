"""Read the chat template that `model.chat_template` gives or names."""

import json
from pathlib import Path

from transformers.utils.hub import cached_file

from rollwright.chat.template_source import TEMPLATE_SUFFIXES, is_jinja
from rollwright.core.errors import InputError
from rollwright.models.pretrained import quiet

Template = str | dict[str, str]
"""Jinja text, or several by their names, such as `default` and `tool_use`."""

_MODEL_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


def read_template(source: str) -> Template:
    """`source` is Jinja text, a file, or a model's name or folder."""
    if is_jinja(source):
        return source
    is_file = source.endswith(TEMPLATE_SUFFIXES) or (Path(source).is_absolute() and Path(source).is_file())
    template = _read_file(Path(source)) if is_file else _read_model(source)
    if not template:
        raise InputError(f"model.chat_template names {source}, but no chat template was found there.")
    return template


def _read_model(name: str) -> Template | None:
    for file_name in _MODEL_FILES:
        try:
            with quiet():
                file = cached_file(name, file_name, _raise_exceptions_for_missing_entries=False)
        except Exception as error:  # the hub client has its own kinds
            raise InputError(
                f"model.chat_template is {name!r:.200}, which is no Jinja text, no file or folder here, and no model "
                f"that the Hugging Face hub gave. The cause: {' '.join(str(error).split())[:300]}"
            ) from error
        if file is not None and (template := _read_file(Path(file))):
            return template
    return None


def _read_file(file: Path) -> Template | None:
    """A JSON file holds it under `chat_template`, as a tokenizer's config does."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        if file.suffix != ".json":
            return text
        stored = json.loads(text).get("chat_template")
        return {each["name"]: each["template"] for each in stored} if isinstance(stored, list) else stored
    except (OSError, ValueError, AttributeError, LookupError, TypeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"Cannot read model.chat_template from {file}: {cause}.") from None
