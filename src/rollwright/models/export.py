"""Write a model for `from_pretrained`."""

import shutil
from pathlib import Path

from transformers import (
    AutoConfig,
)
from transformers.utils.hub import cached_file

from rollwright.models.policy import Policy
from rollwright.models.pretrained import OPTIONAL, quiet


def export_policy(policy: Policy, folder: Path) -> None:
    generation = (policy.model if policy.adapter is None else policy.adapter.wrapped).generation_config
    try:
        generation.validate(strict=True)
    except ValueError:
        # Published models often set top_k or a temperature and not do_sample, which loads but cannot be saved.
        generation.do_sample = True
    with quiet():
        if policy.adapter is None:
            policy.model.save_pretrained(folder)
        else:
            policy.adapter.export(folder)


def export_description(name: str, dtype: str, folder: Path) -> None:
    """The config files, for weights that are written apart."""
    with quiet():
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        for each in (config, *(getattr(config, key) for key in config.sub_configs)):
            if each is not None:
                each.dtype = dtype
        config.save_pretrained(folder)
        if (file := cached_file(name, "generation_config.json", **OPTIONAL)) is not None:
            shutil.copyfile(file, folder / "generation_config.json")
