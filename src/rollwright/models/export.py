"""Write a model for `from_pretrained`, and a 16-bit copy of a model that was written with more precision."""

import copy
import json
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers.utils.hub import cached_file

from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.language_model import LanguageModel
from rollwright.models.loading import load_skeleton
from rollwright.models.pretrained import OPTIONAL, quiet, read_config, reading, snapshot_of
from rollwright.models.quantization import FROM_4_BITS_KEY
from rollwright.models.weights import (
    EXPORT_FILE_BYTES,
    INDEX_FILE,
    SINGLE_FILE,
    Bucket,
    export_weights,
    grouped,
    round_stochastically,
    write_files,
)

ROUNDING_KEY = "rollwright_rounding"
"""In an export's config: its weights hold changes that rounding to the nearest of a coarser type would erase."""
_DESCRIBING_SUFFIXES = (".json", ".jinja", ".txt", ".model")
"""The suffixes of the files of a config, a tokenizer and a processor."""


def export_policy(policy: LanguageModel, folder: Path, rank: int = 0) -> None:
    """Write the whole model, with any adapter merged in. It is a collective if the model is sharded."""
    model: Any = policy.model
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        # Published models often set top_k or a temperature and not do_sample, which loads but cannot be saved.
        model.generation_config.do_sample = True
    with quiet():
        export_weights(model, folder, rank)
        if rank == 0:
            # A merged model is float32, since bfloat16 cannot hold the sum of a weight and an adapter's small product.
            dtype = str(model.dtype).removeprefix("torch.") if policy.adapter is None else "float32"
            model.generation_config.save_pretrained(folder)
            config = copy.deepcopy(model.config)
            config.architectures = [type(model).__name__.removeprefix("FSDP")]
            if policy.adapter is not None and policy.adapter.base_quantization is not None:
                setattr(config, FROM_4_BITS_KEY, True)
            _write_config(config, dtype, folder)


def export_description(name: str, dtype: str, folder: Path) -> None:
    """Write a model's config files, for weights that are written apart."""
    with quiet():
        _write_config(read_config(name), dtype, folder)
        file = cached_file(name, "generation_config.json", **OPTIONAL)
        if file is not None:
            shutil.copyfile(file, folder / "generation_config.json")


def _write_config(config: Any, dtype: str, folder: Path) -> None:
    for each in (config, *(getattr(config, key) for key in config.sub_configs)):
        if each is not None:
            each.dtype = dtype
    if dtype != "bfloat16":
        setattr(config, ROUNDING_KEY, "stochastic")
    config.save_pretrained(folder)


def needs_rounded_copy(name: str, dtype: str = "bfloat16") -> bool:
    """Whether the model is finer than `dtype`, and its config asks that it be rounded stochastically."""
    config = read_config(name)
    return getattr(config, ROUNDING_KEY, None) == "stochastic" and _is_finer(config.dtype, getattr(torch, dtype))


def write_rounded_copy(name: str, folder: Path, dtype: str = "bfloat16") -> None:
    """Copy a model and its tokenizer, with the matrices rounded stochastically to `dtype`.

    The same model gives the same copy every time, so a resumed run holds the weights that it began with.
    """
    source = _folder_of(name)
    for file in source.iterdir():
        if file.suffix in _DESCRIBING_SUFFIXES and file.name != INDEX_FILE:
            shutil.copyfile(file, folder / file.name)
    _write_rounded(name, source, folder, dtype)


def copy_model(name: str, folder: Path, dtype: str | None, *, links: bool = False) -> str:
    """Copy a model's config and weights and nothing else, in `dtype` or as they are. Return the type that they have.

    With `links`, files that need no change are linked and not copied.
    """
    source, held = _folder_of(name), str(read_config(name).dtype or "float32").removeprefix("torch.")
    if dtype is not None and dtype != held:
        _write_rounded(name, source, folder, dtype)
        return dtype
    shutil.copyfile(source / "config.json", folder / "config.json")
    files = _weight_files(name, source)
    for file in files if files == [SINGLE_FILE] else [*files, INDEX_FILE]:
        if links:
            (folder / file).symlink_to(source / file)
        else:
            shutil.copyfile(source / file, folder / file)
    return held


def _folder_of(name: str) -> Path:
    return snapshot_of(name, [f"*{suffix}" for suffix in (*_DESCRIBING_SUFFIXES, ".safetensors")])


def _weight_files(name: str, source: Path) -> list[str]:
    """List only those that `from_pretrained` would read, whatever else lies in the folder."""
    if (source / SINGLE_FILE).is_file():
        return [SINGLE_FILE]
    with reading(name, "weights"):
        files = sorted(set(json.loads((source / INDEX_FILE).read_bytes())["weight_map"].values()))
        if outside := [file for file in files if Path(file).name != file]:
            raise ValueError(f"{INDEX_FILE} names {outside[0]}, which is not in the model's folder")
    return files


def _write_rounded(name: str, source: Path, folder: Path, dtype: str) -> None:
    export_description(name, dtype, folder)
    target = getattr(torch, dtype)
    kept = load_skeleton(ModelConfig(name=name), LoraConfig())._get_dtype_plan(target)
    write_files(folder, grouped(_rounded(name, source, target, kept), EXPORT_FILE_BYTES))


def _is_finer(held: Any, dtype: torch.dtype) -> bool:
    return held in (torch.float32, torch.float16) and torch.finfo(held).eps < torch.finfo(dtype).eps


def _rounded(name: str, source: Path, dtype: torch.dtype, kept_in_float32: Collection[str]) -> Iterator[Bucket]:
    """Yield one tensor at a time. Vectors are left to the loader, since many models hold some of them in float32."""
    for file in _weight_files(name, source):
        with reading(name, "weights"):
            tensors = load_file(source / file)  # mapped, and not read
        for key, tensor in tensors.items():
            is_kept = tensor.ndim < 2 or any(part in key for part in kept_in_float32)
            stays = is_kept or not _is_finer(tensor.dtype, dtype)
            yield {key: tensor if stays else round_stochastically(tensor.float(), key, dtype)}
