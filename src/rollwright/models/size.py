"""A model's size, from its config alone."""

from dataclasses import dataclass

import torch

from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.loading import load_skeleton
from rollwright.models.vision import parts_of


@dataclass(frozen=True)
class ModelSize:
    """Each is a count of numbers, not of bytes."""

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
    model = load_skeleton(config, lora)
    text = model.config.get_text_config()
    heads = text.num_attention_heads
    key_dim = getattr(text, "qk_head_dim", None) or getattr(text, "head_dim", None) or text.hidden_size // heads
    per_layer = (getattr(text, "num_key_value_heads", None) or heads) * (key_dim + getattr(text, "v_head_dim", key_dim))
    kinds = getattr(text, "layer_types", None) or ["attention"] * text.num_hidden_layers
    decoder = [module for module, part in parts_of(model).values() if part == "decoder"]
    matrices = [
        weight
        for module in decoder
        if not isinstance(module, torch.nn.Embedding)
        for weight in module.parameters(recurse=False)
    ]
    # A token meets only its chosen ones of a stack of experts.
    met = sum(
        each[0].numel() * getattr(text, "num_experts_per_tok", 1) if each.ndim == 3 else each.numel()
        for each in matrices
    )
    weights = sum(weight.numel() for weight in model.parameters())
    return ModelSize(
        weights=weights,
        outer=weights - sum(each.numel() for each in matrices),
        trained=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        activations=met // text.hidden_size,
        layers=text.num_hidden_layers,
        width=text.hidden_size,
        cached=per_layer * sum("attention" in kind and "linear" not in kind for kind in kinds),
        routes=text.num_hidden_layers * (getattr(text, "num_experts_per_tok", None) or 0),
    )
