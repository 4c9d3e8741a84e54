"""Write a model for `from_pretrained`."""

import copy
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.utils.hub import cached_file

from rollwright.models.policy import Policy
from rollwright.models.pretrained import OPTIONAL, quiet
from rollwright.models.weights import export_weights

ROUNDING_KEY = "rollwright_rounding"
"""In the config of a float32 export: its weights hold changes that rounding to the nearest bfloat16 would erase."""


def export_policy(policy: Policy, folder: Path) -> None:
    """Write the whole model of a learner on one device, with any adapter merged in."""
    model: Any = policy.model
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        # Published models often set top_k or a temperature and not do_sample, which loads but cannot be saved.
        model.generation_config.do_sample = True
    with quiet():
        if policy.adapter is None:
            model.save_pretrained(folder)
        else:
            export_weights(model, folder, rank=0)
            model.generation_config.save_pretrained(folder)
        _write_config(copy.deepcopy(model.config), exported_dtype(policy), folder)


def exported_dtype(policy: Policy) -> str:
    """A merged model is float32, since bfloat16 cannot hold the sum of a weight and an adapter's small product."""
    dtype = policy.model.dtype if policy.adapter is None else torch.float32
    return str(dtype).removeprefix("torch.")


def export_description(name: str, dtype: str, folder: Path) -> None:
    """The config files, for weights that are written apart."""
    with quiet():
        _write_config(AutoConfig.from_pretrained(name, trust_remote_code=False), dtype, folder)
        if (file := cached_file(name, "generation_config.json", **OPTIONAL)) is not None:
            shutil.copyfile(file, folder / "generation_config.json")


def _write_config(config: Any, dtype: str, folder: Path) -> None:
    for each in (config, *(getattr(config, key) for key in config.sub_configs)):
        if each is not None:
            each.dtype = dtype
    if dtype == "float32":
        setattr(config, ROUNDING_KEY, "stochastic")
    config.save_pretrained(folder)
