"""Find what `model.name` stands for, and bring it into one form: a whole model, and perhaps an adapter on it."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rollwright.config.identity import weights_digest
from rollwright.core.errors import InputError
from rollwright.core.text_files import read_text
from rollwright.inputs.prompt_setup import FILE, setup_of, write_setup
from rollwright.models.config import QUANTIZATION_FILE, LoraConfig, ModelConfig
from rollwright.runs.checkpoints import latest_checkpoint
from rollwright.runs.files import draft_folder, read_versioned, sync_all
from rollwright.runs.folder import RunFolder, stored_dtype

log = logging.getLogger(__name__)

MADE_FROM = "made_from"
"""In the set-up of a folder that had to be written first: the adapter or the checkpoint that it stands for."""
_ADAPTER_FILE = "adapter_config.json"
_NAME_BOTH = "Give that as model.name, and this as model.adapter."
_HUB_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "adapter_model.*"]

Store = Callable[[], AbstractContextManager[Path]]
"""Opens the folder in which models are kept that had to be written first."""


@dataclass(frozen=True)
class ModelSource:
    """Where a model's weights are, and what is known of its training. Finding that out needs no torch."""

    name: str
    """A whole model, an adapter's folder or a checkpoint."""
    setup: Mapping[str, Any] = field(default_factory=dict)
    """How it was prompted in training, as `prompt_setup` records that."""
    run: RunFolder | None = None
    """The run that it came from, if it lies in one."""

    @property
    def is_warm_start(self) -> bool:
        return self.run is not None and self.run.record()["config"]["algorithm"].get("preset") == "sft"

    @property
    def is_checkpoint(self) -> bool:
        return self.run is not None and (Path(self.name) / "state.json").is_file()

    @property
    def is_adapter(self) -> bool:
        folder = Path(self.name)
        return (folder / _ADAPTER_FILE).is_file() and not any(folder.glob("model*.safetensors"))


def find_model(name: str) -> ModelSource:
    """A run folder stands for its newest weights: its adapter or its model, or a checkpoint that is later."""
    folder = Path(name)
    if not folder.is_absolute():
        return _on_hub(name)
    if (folder / "run.json").is_file():
        return find_model(str(_newest_in(RunFolder(folder))))
    home = folder.parent if folder.name in ("model", "adapter", "best") else None
    home = folder.parents[1] if folder.parent.name == "checkpoints" else home
    run = RunFolder(home) if home is not None and (home / "run.json").is_file() else None
    if (folder / FILE).is_file():
        return ModelSource(name, read_versioned(folder / FILE), run)
    if run is None:
        if (folder / "state.json").is_file() and not (folder / "config.json").exists():
            raise InputError(f"{name} is a checkpoint, which can be read only where it lies in its run's folder.")
        if not any(folder.glob("*config.json")) and (saved := sorted(folder.glob("checkpoint-*"))):
            raise InputError(f"{name} holds no model, but a trainer's checkpoints. Name one, such as {saved[-1]}.")
        return ModelSource(name)
    step = read_versioned(folder / "state.json")["step"] if (folder / "state.json").is_file() else None
    record = run.record()
    return ModelSource(name, (record.get("setup") or setup_of(record["config"])) | {"step": step}, run)


def prepare_model(source: ModelSource, config: ModelConfig, store: Store, *, keeps_adapter: bool) -> ModelConfig:
    """Return `config` with a whole model as its `name`. An adapter is merged into that, unless it can be kept."""
    if source.is_checkpoint:
        source = replace(source, name=_from_checkpoint(source, store))
    if not source.is_adapter:
        if config.adapter is not None:
            raise InputError(f"model.adapter is {config.adapter}, where there is no {_ADAPTER_FILE} of peft's.")
        return config.without_adapter(source.name)

    from rollwright.models.conversion import adapter_rank, write_merged  # imports torch

    given, base = config, _base_of(source) if config.adapter is None else config.name
    if base is None:
        return config.without_adapter(_merged_instead(source))
    config = config.model_copy(update={"name": base, "adapter": source.name})
    if (Path(source.name) / QUANTIZATION_FILE).is_file() and "quantize" not in config.model_fields_set:
        config = config.model_copy(update={"quantize": "nf4"})  # it was trained on the base in 4 bits
    if keeps_adapter and adapter_rank(config) is not None:
        return config
    if keeps_adapter:
        log.warning("%s is more than a plain LoRA adapter, so it is merged into its base model.", source.name)

    def write(folder: Path) -> None:
        write_merged(config, folder)
        save_beside(config, {**source.setup, MADE_FROM: source.name}, folder)

    made_of = base, weights_digest(base), weights_digest(source.name), read_text(Path(source.name, _ADAPTER_FILE))
    merged = _kept(store, f"merged-{_hash(*made_of, config.quantize)}", write)
    return given.without_adapter(merged)


def save_beside(config: ModelConfig, setup: Mapping[str, Any], folder: Path) -> None:
    """Add the tokenizer, the template and the prompt set-up to a folder of weights."""
    from rollwright.chat.loading import load_chat

    load_chat(config).save(folder, setup.get("settings", {}).get("rollout.stop_ids", ()))
    if setup:
        write_setup(setup, folder)


def write_loaded_model(loaded: Any, store: Store) -> tuple[str, str | None]:
    """Write a caller's model, or a pair of it and its tokenizer. Return its folder, and its adapter's if it has one."""
    from rollwright.models.conversion import write_loaded  # imports torch

    model, tokenizer = loaded if isinstance(loaded, tuple) and len(loaded) == 2 else (loaded, None)

    def write(kind: str, save: Callable[[Path], None]) -> str:
        with store() as home, draft_folder(home / kind) as draft:
            save(draft)
            folder = home / f"{kind}-{_hash(weights_digest(str(draft)), *map(read_text, _settings_in(draft)))}"
            if not folder.exists():
                sync_all(draft)
                draft.rename(folder)
        return str(folder)

    def save_adapter(folder: Path) -> None:
        if list(model.peft_config) != ["default"]:
            raise InputError("model.name has other adapters than `default`. Save the one to use, and name its folder.")
        model.save_pretrained(folder)

    base = write("model", lambda folder: write_loaded(model, tokenizer, folder))
    return base, write("adapter", save_adapter) if hasattr(model, "get_base_model") else None


def _newest_in(run: RunFolder) -> Path:
    checkpoint = latest_checkpoint(run.path)
    export = next((each for each in (run.adapter, run.model) if any(each.glob("*config.json"))), None)
    exported_at = -1 if export is None else find_model(str(export)).setup.get("step")
    if checkpoint is not None and exported_at is not None and checkpoint.step > exported_at:
        return checkpoint.folder
    if export is None:
        raise InputError(f"The run in {run.path} has no model and no checkpoint yet.")
    return export


def _on_hub(name: str) -> ModelSource:
    """What cannot be had from the hub is left for the model's loader to report."""
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", name):
        return ModelSource(name)
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import EntryNotFoundError

    def fetch(file: str) -> Path | None:
        with suppress(EntryNotFoundError, OSError, ValueError):
            return Path(hf_hub_download(name, file))
        return None

    setup = read_versioned(file) if (file := fetch(FILE)) else {}
    if fetch(_ADAPTER_FILE) is None:
        return ModelSource(name, setup)
    try:
        return ModelSource(snapshot_download(name, allow_patterns=_HUB_FILES, ignore_patterns="*/*"), setup)
    except OSError as error:
        raise InputError(f"Cannot download the adapter {name!r}: {error}") from error


def _base_of(source: ModelSource) -> str | None:
    """Return None if a run's adapter has lost the weights that it was trained on, as when their own run went on."""
    file, run = Path(source.name, _ADAPTER_FILE), source.run
    try:
        base = json.loads(read_text(file)).get("base_model_name_or_path")
    except (ValueError, AttributeError) as error:
        raise InputError(f"{file} is damaged: {error}") from None
    if run is not None and base and Path(base).is_absolute():
        trained_on = run.record()["identity"].get("the model's weights")
        places = (each for each in (Path(base), run.base / Path(base).name) if each.is_dir())
        return next((str(each) for each in places if trained_on in (None, weights_digest(str(each)))), None)
    if base and Path(base).is_dir():
        return str(Path(base).absolute())
    if not base or base.startswith(("/", ".", "~")):
        missing = f"its base model {base} is not here" if base else "it names no base model"
        raise InputError(f"{source.name} is an adapter, and {missing}. {_NAME_BOTH}")
    return str(base)


def _merged_instead(source: ModelSource) -> str:
    assert source.run is not None
    lost = f"The base model of the adapter {source.name} has changed or is gone"
    merged = find_model(str(source.run.model))
    if Path(source.name) != source.run.adapter or merged.is_adapter or not any(source.run.model.glob("config.json")):
        raise InputError(f"{lost}. If you have it elsewhere: {_NAME_BOTH}")
    log.warning("%s, so the merged %s is used.", lost, merged.name)
    return merged.name


def _from_checkpoint(source: ModelSource, store: Store) -> str:
    from rollwright.models.conversion import write_checkpoint  # imports torch

    assert source.run is not None
    record, checkpoint = source.run.record(), Path(source.name)
    model = ModelConfig.model_validate(record["config"]["model"])
    if (moved := source.run.base / Path(model.name).name).is_dir():
        model = model.model_copy(update={"name": str(moved)})

    def write(folder: Path) -> None:
        write_checkpoint(model, LoraConfig(**record["config"]["lora"]), stored_dtype(record), checkpoint, folder)
        save_beside(model, {**source.setup, MADE_FROM: source.name}, folder)

    return _kept(store, f"{checkpoint.name}-{_hash(model.name, weights_digest(source.name))}", write)


def _kept(store: Store, name: str, write: Callable[[Path], None]) -> str:
    """The name follows from the contents, so a resume finds the folder again, and none is ever written over."""
    with store() as home:
        if not (home / name).exists():
            with draft_folder(home / name) as draft:
                write(draft)
                sync_all(draft)
                draft.rename(home / name)
        return str(home / name)


def _settings_in(folder: Path) -> list[Path]:
    """An adapter's own settings are left out, since peft lists its targets in an order that changes."""
    return sorted(
        each for each in folder.iterdir() if each.suffix in (".json", ".jinja") and each.name != _ADAPTER_FILE
    )


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
