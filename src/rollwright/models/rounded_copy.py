"""A bfloat16 copy of a model that a run exported in float32, for the loaders that would round to the nearest."""

import json
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoConfig

from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.export import ROUNDING_KEY, export_description
from rollwright.models.loading import load_skeleton
from rollwright.models.pretrained import reading
from rollwright.models.rounding import round_stochastically
from rollwright.models.weights import EXPORT_FILE_BYTES, INDEX_FILE, SINGLE_FILE, Bucket, grouped, write_files

_DESCRIBING_SUFFIXES = (".json", ".jinja", ".txt", ".model")
"""Those of the files of a config, a tokenizer and a processor."""


def needs_rounded_copy(name: str) -> bool:
    """Whether the model's config asks for stochastic rounding. Any other model is best rounded to the nearest."""
    with reading(name, "config"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    return config.dtype == torch.float32 and getattr(config, ROUNDING_KEY, None) == "stochastic"


def write_rounded_copy(name: str, folder: Path) -> None:
    """The same model gives the same copy every time, so a resumed run holds the weights that it began with."""
    with reading(name, "weights"):
        wanted = [f"*{suffix}" for suffix in (*_DESCRIBING_SUFFIXES, ".safetensors")]
        source = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=wanted))
    for file in source.iterdir():
        if file.suffix in _DESCRIBING_SUFFIXES and file.name != INDEX_FILE:
            shutil.copyfile(file, folder / file.name)
    export_description(name, "bfloat16", folder)
    kept = load_skeleton(ModelConfig(name=name), LoraConfig())._keep_in_fp32_modules_strict or ()
    write_files(folder, grouped(_rounded(name, source, kept), EXPORT_FILE_BYTES))


def _rounded(name: str, source: Path, kept_in_float32: Collection[str]) -> Iterator[Bucket]:
    """Yield one tensor at a time. Vectors are left to the loader, since many models hold some of them in float32."""
    for path in _weight_files(name, source):
        with reading(name, "weights"):
            tensors = load_file(path)  # mapped, and not read
        for key, tensor in tensors.items():
            stays = tensor.dtype != torch.float32 or tensor.ndim < 2 or any(part in key for part in kept_in_float32)
            yield {key: tensor if stays else round_stochastically(tensor, key)}


def _weight_files(name: str, source: Path) -> list[Path]:
    """Those that `from_pretrained` would read, whatever else lies in the folder."""
    if (single := source / SINGLE_FILE).is_file():
        return [single]
    with reading(name, "weights"):
        index = json.loads((source / INDEX_FILE).read_text(encoding="utf-8"))
        return [source / file for file in sorted(set(index["weight_map"].values()))]
