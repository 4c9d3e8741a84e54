"""`rollwright.export`: write a run's model as merged weights, an adapter or GGUF."""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rollwright.config.identity import weights_digest
from rollwright.config.paths import anchor, expanded
from rollwright.core.errors import InputError, RunError
from rollwright.core.text_files import read_text
from rollwright.exporting import gguf, hub
from rollwright.exporting.card import model_card
from rollwright.exporting.lineage import Lineage, hub_name
from rollwright.exporting.prompting import Prompting
from rollwright.inputs.model_source import ModelSource, Store, find_model, prepare_model
from rollwright.inputs.opening import temporary_store
from rollwright.inputs.prompt_setup import write_setup
from rollwright.models.config import QUANTIZATION_FILE, ModelConfig
from rollwright.runs.files import draft_folder, sync, sync_all
from rollwright.runs.terminal import Terminal

log = logging.getLogger(__name__)

DTYPES = {
    "merged": ("auto", "bfloat16", "float16"),
    "adapter": ("auto",),
    "gguf": ("auto", "bfloat16", "float16", "q8_0"),
}
"""The types that each format can have."""
_SETUP_KEYS = ("settings", "by_source", "had_agent", "step")
"""The rest of a model's record is about this machine."""


def export(
    run: str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    format: str = "merged",
    dtype: str = "auto",
    converter: str | os.PathLike[str] | None = None,
    push: str | None = None,
    public: bool = False,
) -> Path:
    """Write a model to the new folder `to`, with a model card, and return that path.

    `run` is a run folder, its `best/` or `model/`, a checkpoint or an adapter. `format` is `merged`, `adapter` or
    `gguf`, for which `to` may also be a `.gguf` file, and `converter` names llama.cpp's script. `dtype` is `auto`,
    `bfloat16`, `float16`, or for GGUF `q8_0`. `push` names a new repository on the hub, private unless `public`.
    """
    target = expanded(to).absolute()
    _check_arguments(target, format, dtype, push, public)
    script = gguf.find_converter(converter) if format == "gguf" else None
    if push is not None:
        hub.require_new(push)
    source, terminal = _find(run), Terminal()
    with terminal.showing(), ExitStack() as cleanup:
        terminal.begin("writing the model", 0, "")
        store = temporary_store(cleanup)
        model = _in_form(source, store, as_adapter=format == "adapter")
        prompting, lineage = Prompting.of(model, source.setup), Lineage.of(source)
        with _new(target) as draft:
            if script is None:
                dtype = _write_for_transformers(model, prompting, dtype, draft)
                setup = {key: source.setup[key] for key in _SETUP_KEYS if key in source.setup}
                write_setup(setup | {"base_model": lineage.hub_base}, draft)
            else:
                with store() as home:
                    (staging := home / "model").mkdir()  # the converter records the folder's name
                    title = target.name.removesuffix(".gguf")
                    dtype = gguf.write_gguf(model.name, prompting, dtype, script, staging, draft, title)
            name = push or target.name
            card = model_card(name, format, dtype, model, prompting, lineage)
            (draft / "README.md").write_text(card, encoding="utf-8")
        terminal.say(f"Wrote {target}: {format}, in {dtype}.")
        if push is not None:
            terminal.begin("uploading", 0, "")
            terminal.say(f"Pushed it to {hub.push(target, push, public=public)}")
    return target


def _check_arguments(target: Path, format: str, dtype: str, push: str | None, public: bool) -> None:
    if format not in DTYPES:
        raise InputError(f"The format is {format!r}, and must be one of {', '.join(DTYPES)}.")
    if dtype not in DTYPES[format]:
        raise InputError(f"The dtype is {dtype!r}, but the format {format} takes only {', '.join(DTYPES[format])}.")
    if target.suffix == ".gguf" and format != "gguf":
        raise InputError(f"{target} is named like a GGUF file, but the format is {format}. Pass --format gguf.")
    if target.suffix == ".gguf" and push is not None:
        raise InputError(f"{target} would be a file with no model card. To push, give --to a folder.")
    if public and push is None:
        raise InputError("--public is about the repository that --push makes. Give that too.")
    _require_absent(target)


def _require_absent(target: Path) -> None:
    if os.path.lexists(target):
        raise InputError(f"{target} exists already. Choose a new path.")


def _find(run: str | os.PathLike[str]) -> ModelSource:
    name = str(anchor("model.name", run, Path.cwd()))
    if not Path(name).is_dir() and hub_name(name) is None:
        raise InputError(f"There is no folder {name}. Name a run folder, a checkpoint, a model or an adapter.")
    return find_model(name)


def _in_form(source: ModelSource, store: Store, *, as_adapter: bool) -> ModelConfig:
    """Return a whole model, or with `as_adapter` an adapter and its base. What the run holds is not computed again."""
    source = _held_by_run(source, as_adapter=as_adapter) or source
    if not as_adapter:
        return prepare_model(source, ModelConfig(name=source.name), store, keeps_adapter=False)
    has_lora = source.run is not None and source.run.record()["config"]["lora"]["rank"] is not None
    if not source.is_adapter and not (source.is_checkpoint and has_lora):
        reason = "its run trained all weights" if source.run and not has_lora else "it is a whole model"
        raise InputError(f"{source.name} has no adapter, since {reason}. Export it with --format merged or gguf.")
    model = prepare_model(source, ModelConfig(name=source.name), store, keeps_adapter=True)
    if model.adapter is None:
        raise InputError(f"{source.name} is more than a plain LoRA adapter. Export it with --format merged or gguf.")
    return model


def _held_by_run(source: ModelSource, *, as_adapter: bool) -> ModelSource | None:
    """Find the same weights in the wanted form. `best/` outlasts a resume, so its step alone proves nothing."""
    if (run := source.run) is None:
        return None
    if Path(source.name) == run.best and weights_digest(source.name) != weights_digest(str(run.adapter)):
        return None
    held = (find_model(str(each)) for each in (run.model, run.adapter) if any(each.glob("*config.json")))
    of_step = (each for each in held if each.setup.get("step") == source.setup.get("step"))
    return next((each for each in of_step if each.is_adapter == as_adapter), None)


@contextmanager
def _new(target: Path) -> Iterator[Path]:
    """Yield a folder to fill. Once all is on disk it becomes `target`, or its GGUF file does."""
    try:
        with draft_folder(target) as draft:
            yield draft
            sync_all(draft)
            _require_absent(target)
            (draft / gguf.FILE if target.suffix == ".gguf" else draft).rename(target)
            sync(target.parent)
    except OSError as error:
        raise RunError(f"Cannot write {target}: {error}") from error


def _write_for_transformers(model: ModelConfig, prompting: Prompting, dtype: str, folder: Path) -> str:
    """Write the model or the adapter with its tokenizer, and return the weights' type."""
    from rollwright.models.export import copy_model  # imports torch

    if model.adapter is None:
        dtype = copy_model(model.name, folder, None if dtype == "auto" else dtype)
    else:
        dtype = "float32"
        _copy_adapter(Path(model.adapter), model.name, folder)
    prompting.save(folder)
    return dtype


def _copy_adapter(adapter: Path, base: str, folder: Path) -> None:
    """Copy an adapter's weights and settings.

    A base that is a local folder goes unnamed: its path is private, and a model on the hub would be a wrong one.
    """
    for file in (*adapter.glob("adapter_model.*"), *adapter.glob(QUANTIZATION_FILE)):
        shutil.copyfile(file, folder / file.name)
    settings = json.loads(read_text(adapter / "adapter_config.json")) | {"base_model_name_or_path": hub_name(base)}
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
    if hub_name(base) is None:
        log.warning("The export leaves out the path of its base model, %s. Load that, and put the adapter on it.", base)
