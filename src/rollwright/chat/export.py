"""Write the files beside an exported model that make transformers prompt it and stop it as the run did."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any


def save_generation_config(folder: Path, fallback: Mapping[str, Any], stop_ids: Collection[int]) -> None:
    """Add the stop ids. Stop strings are left out, since `generate` would then raise without a tokenizer."""
    file = folder / "generation_config.json"
    settings = json.loads(file.read_text(encoding="utf-8")) if file.exists() else dict(fallback)
    own = as_ids(settings.get("eos_token_id"))
    if added := sorted(set(stop_ids) - set(own)):
        settings["eos_token_id"] = [*own, *added]  # the first also pads, where the model has no token for that
    file.write_text(json.dumps(settings, indent=2), encoding="utf-8")


def save_processor_files(folder: Path, sources: Sequence[Path], options: Mapping[str, Any], template: object) -> None:
    """Copy a processor's files, changed so that it sees images and renders messages as the model did in training."""
    for source in sources:
        settings = json.loads(source.read_text(encoding="utf-8"))
        if source.name == "preprocessor_config.json":
            settings |= options
        elif source.name == "processor_config.json" and "image_processor" in settings:
            settings["image_processor"] |= options
        if settings.get("chat_template") and template:
            settings["chat_template"] = template
        (folder / source.name).write_text(json.dumps(settings, indent=2), encoding="utf-8")


def as_ids(given: int | Sequence[int] | None) -> list[int]:
    """transformers' configs hold one token id, several or none under the same key."""
    return [given] if isinstance(given, int) else list(given or ())
