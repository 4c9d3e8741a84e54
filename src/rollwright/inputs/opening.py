"""Read a command's config, with its model brought into the form that the loaders take."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollwright.config import Config, read_config
from rollwright.config.reading import DEFAULT_RANK, ConfigSource, flatten
from rollwright.core.errors import InputError
from rollwright.inputs.model_source import ModelSource, Store, find_model, prepare_model, write_loaded_model
from rollwright.models.config import QUANTIZATION_FILE
from rollwright.runs.folder import RunFolder


@dataclass(frozen=True)
class UnopenedConfig:
    """A checked config whose `model.name` is still as the user gave it."""

    config: Config
    loaded: Any = None
    """The caller's own model, for which the config has only a name."""

    @classmethod
    def read(cls, source: ConfigSource, settings: Mapping[str, Any]) -> "UnopenedConfig":
        given = (flatten(source) if isinstance(source, Mapping) else {}) | flatten(settings)
        loaded = given.get("model.name")
        if not isinstance(loaded, tuple) and not hasattr(loaded, "state_dict"):
            return cls(read_config(source, settings))
        name = getattr(loaded[0] if isinstance(loaded, tuple) and loaded else loaded, "name_or_path", None) or "model"
        return cls(read_config(source, flatten(settings) | {"model.name": name}), loaded)

    def open(self, store: Store, *, learns: bool) -> tuple[Config, ModelSource]:
        """An adapter stays one where training goes on in it, or where the built-in engine samples in this process."""
        config, model = self.config, self.config.model
        if self.loaded is not None:
            name, adapter = write_loaded_model(self.loaded, store)
            model = model.model_copy(update={"name": name, "adapter": adapter or model.adapter})
        source = find_model(model.adapter or model.name)
        is_embedded = config.engine.kind == "builtin" and config.cluster.learners is None
        if not is_embedded and Path(source.name, QUANTIZATION_FILE).is_file():
            keeps_adapter = False  # other processes would hold its base without the rounding to 4 bits
        else:
            keeps_adapter = config.lora.rank is not None if learns else is_embedded
        config = config.model_copy(update={"model": prepare_model(source, model, store, keeps_adapter=keeps_adapter)})
        if learns and config.model.adapter is not None:
            config = _with_shape_of_adapter(config)
        return config, source


@contextmanager
def in_run_folder(folder: RunFolder) -> Iterator[Path]:
    """A `Store` for a training run, whose adapter and checkpoints will need their base model."""
    with folder.locked():
        try:
            yield folder.base
        except OSError as error:
            raise InputError(f"Cannot write the model to {folder.base}: {error}") from error


def temporary_store(cleanup: ExitStack, config: Config | None = None) -> Store:
    """Return a `Store` that `cleanup` removes. On a cluster it lies near `out`, which every node can see."""
    beside = config.out if config is not None and config.cluster.learners is not None else None

    @contextmanager
    def store() -> Iterator[Path]:
        home = beside and next(each for each in beside.absolute().parents if each.exists())
        try:
            folder = tempfile.TemporaryDirectory(prefix=".rollwright-model-", dir=home, ignore_cleanup_errors=True)
            yield Path(cleanup.enter_context(folder))
        except OSError as error:
            raise InputError(f"Cannot write a copy of the model: {error}. Set TMPDIR to a folder with room.") from error

    return store


def _with_shape_of_adapter(config: Config) -> Config:
    from rollwright.models.conversion import adapter_rank

    lora, rank = config.lora, adapter_rank(config.model)
    if lora.rank not in (rank, DEFAULT_RANK):
        raise InputError(
            f"lora.rank is {lora.rank}, but training goes on in the adapter {config.model.adapter}, whose rank is "
            f"{rank}. Leave the key out, or merge that adapter first with `rollwright export`."
        )
    return config.model_copy(update={"lora": lora.model_copy(update={"rank": rank})})
