"""Write a folder that every loader takes, from an adapter, a checkpoint's weights or a model in memory."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoTokenizer, PreTrainedModel

from rollwright.core.errors import InputError
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.device import Device
from rollwright.models.export import export_policy
from rollwright.models.language_model import PlainModel
from rollwright.models.loading import load_model, load_skeleton
from rollwright.models.lora import attach_adapter, base_name, plain_rank
from rollwright.models.parts import head_of
from rollwright.models.pretrained import quiet, read_config, reading
from rollwright.models.weights import StoredWeights, round_stochastically
from rollwright.runtime.event_loop import run_blocking


def adapter_rank(config: ModelConfig) -> int | None:
    """Return the rank of `config.adapter`, or None if it is no plain LoRA, and so can only be merged."""
    assert config.adapter is not None
    model = load_skeleton(config.without_adapter(), LoraConfig())
    with reading(config.adapter, "adapter"), torch.device("meta"):
        return plain_rank(attach_adapter(model, config.adapter))


def write_merged(config: ModelConfig, folder: Path) -> None:
    """Write the base model with `config.adapter` added in."""
    is_plain = adapter_rank(config) is not None

    def write(device: Device) -> None:
        if is_plain:
            model, adapter = load_model(config, LoraConfig(), device, 0)
        else:
            model, adapter = load_model(ModelConfig(name=config.name), LoraConfig(), device, 0)
            model = _merged_by_peft(model, str(config.adapter))
        export_policy(PlainModel(model, adapter=adapter), folder)

    stored = read_config(config.name).dtype
    _on_cpu(write, "bfloat16" if is_plain and stored == torch.bfloat16 else "float32")


def write_checkpoint(config: ModelConfig, lora: LoraConfig, dtype: str, checkpoint: Path, folder: Path) -> None:
    """Write what a run with these settings would have exported at a checkpoint: its adapter, or else its model."""

    @torch.no_grad()
    def write(device: Device) -> None:
        model, adapter = load_model(config, lora, device, 0)
        try:
            stored = StoredWeights(checkpoint)
            for name, weight in model.named_parameters():
                if weight.requires_grad:
                    master = stored[f"weight/{name}"]
                    is_exact = weight.dtype == torch.float32
                    weight.copy_(master if is_exact else round_stochastically(master, name, weight.dtype))
        except (SafetensorError, OSError, RuntimeError, KeyError) as error:
            raise InputError(f"{checkpoint} is damaged, or is not of the model {config.name!r}: {error!r}") from error
        if adapter is None:
            export_policy(PlainModel(model), folder)
        else:
            adapter.export(folder)

    _on_cpu(write, dtype)


def write_loaded(model: Any, tokenizer: Any, folder: Path) -> None:
    """Write a model that a caller holds. Of a peft model only the base is written, without its adapter."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(base, PreTrainedModel):
        raise InputError(f"model.name must be a name, a folder or a model of transformers, not a {type(model)}.")
    if base is model and getattr(model, "_hf_peft_config_loaded", False):
        raise InputError("model.name is a model with an adapter inside it. Give the adapter's folder, or a PeftModel.")
    if tokenizer is None and not base.name_or_path:
        raise InputError("model.name is a model that came from no folder, so give model=(model, tokenizer).")
    if tokenizer is None:
        with reading(str(base.name_or_path), "tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(base.name_or_path, trust_remote_code=False)
    with quiet():
        base.save_pretrained(folder, state_dict=_base_weights(base))
        tokenizer.save_pretrained(folder)


def _merged_by_peft(model: Any, adapter: str) -> Any:
    """An adapter on the embeddings or the head changes only that one, so the two may stay tied no longer."""
    head = head_of(model)
    with reading(adapter, "adapter"), warnings.catch_warnings(action="ignore"):
        wrapped = attach_adapter(model, adapter)
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model = wrapped.merge_and_unload()
    is_tied = torch.equal(head_of(model).weight, model.get_input_embeddings().weight)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
    if not is_tied:
        model.all_tied_weights_keys = {}
    return model


def _base_weights(model: Any) -> dict[str, torch.Tensor]:
    """peft keeps a wrapped layer's own weights under one of two names, and its additions under the adapter's."""
    added = tuple(f".{name}." for name in getattr(model, "peft_config", ()))
    own = {name: each for name, each in model.state_dict().items() if not any(map(f"{name}.".__contains__, added))}
    return {base_name(name).replace(".original_module", ""): each for name, each in own.items()}


def _on_cpu(work: Callable[[Device], None], dtype: str) -> None:
    """It gets a thread that ends with it, since one that stayed would slow a later run's operators down."""
    device = Device(ModelConfig.model_validate({"name": "-", "device": "cpu", "dtype": dtype}))
    try:
        run_blocking(device.prepare(partial(work, device)))
    finally:
        device.close()
