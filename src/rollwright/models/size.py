"""A model's size, from its config alone."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.loading import load_skeleton
from rollwright.models.parts import layer_types, parts_of


@dataclass(frozen=True)
class ModelSize:
    """A model's size, in counts of numbers and not in bytes."""

    weights: int
    trained: int
    outer: int
    """The weights outside the decoder's layers: embeddings, output head and vision."""
    activations: int
    """What the layers' matrix products give for one token."""
    layers: int
    width: int
    cached: int
    """Keys and values for one token."""
    routes: int
    """The experts that one token goes through, in all layers."""


def measure(config: ModelConfig, lora: LoraConfig) -> ModelSize:
    """Work out a model's size from its config alone."""
    model = load_skeleton(config, lora)
    text = model.config.get_text_config()
    key_heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    caching_layers = sum("attention" in kind and "linear" not in kind for kind in layer_types(text))
    in_layers = met = 0
    for module, part in parts_of(model).values():
        if part == "decoder" and not isinstance(module, nn.Embedding):
            for weight in module.parameters(recurse=False):
                in_layers += weight.numel()
                met += _met_by_a_token(module, weight, text)
    weights = sum(weight.numel() for weight in model.parameters())
    return ModelSize(
        weights=weights,
        outer=weights - in_layers,
        trained=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        activations=met // text.hidden_size,
        layers=text.num_hidden_layers,
        width=text.hidden_size,
        cached=caching_layers * key_heads * _key_and_value_size(text),
        routes=text.num_hidden_layers * (getattr(text, "num_experts_per_tok", None) or 0),
    )


def _key_and_value_size(text: Any) -> int:
    """Return the size of one head's key plus that of its value, by a text config."""
    usual = text.hidden_size // (getattr(text, "num_attention_heads", 0) or 1)
    key = getattr(text, "qk_head_dim", None) or getattr(text, "head_dim", None) or usual
    return int(key + (getattr(text, "v_head_dim", None) or key))


def _met_by_a_token(module: nn.Module, weight: torch.Tensor, text: Any) -> int:
    """Count the entries of a weight that one token meets. In a stack of experts it meets only those that it chose."""
    if weight.ndim != 3 or isinstance(module, nn.Conv1d):
        return weight.numel()
    return (getattr(text, "num_experts_per_tok", None) or 1) * math.prod(weight.shape[1:])
