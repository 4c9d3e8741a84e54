"""A model's size, and what it holds for each token, from its config alone."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.kernels.matmul import weight_matrix
from rollwright.models.loading import load_skeleton
from rollwright.models.lora import adapted_weights, base_name, lora_layers
from rollwright.models.parts import (
    DELTA_RULE_CHUNK,
    HeadSize,
    decoder_of,
    experts_per_token,
    head_of,
    head_size,
    layer_types,
    layers_in,
    matrix_holders,
    parts_of,
)
from rollwright.models.quantization import stored_bytes


@dataclass(frozen=True)
class LayerSize:
    """The numbers that one decoder layer computes for one token."""

    products: int
    """The outputs of its matrix products."""
    others: int
    """What else autograd saves in the compute type: of attention, activation functions and norms."""
    in_float32: int
    """What autograd saves in float32 whatever the compute type: of norms and linear attention."""
    is_dense: bool
    """All its matrices are those of `nn.Linear` layers."""

    def saved_bytes(self, itemsize: int) -> int:
        return (self.products + self.others) * itemsize + 4 * self.in_float32


@dataclass(frozen=True)
class ModelSize:
    """A model's size, in counts of numbers unless a name says bytes."""

    weights: int
    """All of them, with any adapter's."""
    trained: int
    adapter: int
    adapted: tuple[int, ...]
    """The size of each weight that has an adapter."""
    quantized: int
    quantized_bytes: int
    outer: int
    """The weights outside the decoder's layers: embeddings, output head and vision."""
    experts: int
    """The weights of the routed experts."""
    largest_part: int
    """The weights of the largest layer, or of the embeddings."""
    width: int
    vocabulary: int
    layers: tuple[LayerSize, ...]
    attention: tuple[HeadSize, ...]
    state: int
    """What the recurrent layers keep for one sequence, in float32."""
    routes: int
    """The experts that one token goes through, in all layers."""
    family: str
    """The config's `model_type`."""
    targets: frozenset[str]
    """The last part of each adapted module's name, or `vision` for one outside the decoder."""

    def weight_bytes(self, itemsize: int) -> int:
        return (self.weights - self.adapter - self.quantized) * itemsize + 4 * self.adapter + self.quantized_bytes

    @property
    def cached(self) -> int:
        """Keys and values for one token."""
        return sum(each.keys * (each.key_dim + each.value_dim) for each in self.attention)


def measure(config: ModelConfig, lora: LoraConfig) -> ModelSize:
    model = load_skeleton(config, lora)
    text, weights = model.config.get_text_config(), dict(model.named_parameters())
    vocabulary, width = head_of(model).weight.shape[:2]
    kinds, in_4_bits = layer_types(text), stored_bytes(model, config)
    configs = text.per_layer_config if text.is_heterogeneous else [text] * len(kinds)
    heads = [head_size(each) for each, kind in zip(configs, kinds, strict=False) if _is_attention(each, kind)]
    layers = layers_in(decoder_of(model)) or [decoder_of(model)]
    parts = parts_of(model)
    in_layers = sum(
        weight.numel()
        for module, part in parts.values()
        if part == "decoder" and not isinstance(module, nn.Embedding)
        for weight in module.parameters(recurse=False)
    )
    total, adapted = sum(weight.numel() for weight in weights.values()), adapted_weights(model)
    return ModelSize(
        weights=total,
        trained=sum(weight.numel() for weight in weights.values() if weight.requires_grad),
        adapter=sum(weight.numel() for name, weight in weights.items() if ".lora_" in name),
        adapted=tuple(weight.numel() for name, weight in weights.items() if base_name(name) in adapted),
        quantized=sum(weights[name].numel() for name in in_4_bits),
        quantized_bytes=sum(in_4_bits.values()),
        outer=total - in_layers,
        experts=sum(each.numel() for layer in layers for each in _expert_stacks(layer)),
        largest_part=max(vocabulary * width, *(sum(map(torch.numel, layer.parameters())) for layer in layers)),
        width=width,
        vocabulary=vocabulary,
        layers=tuple(_layer_size(layer, width, experts_per_token(text) or 1) for layer in layers),
        attention=tuple(heads),
        state=sum(map(_state_size, model.modules())),
        routes=len(kinds) * (experts_per_token(text) or 0),
        family=model.config.model_type,
        targets=frozenset(
            base_name(name).rpartition(".")[2] if parts[name][1] == "decoder" else "vision"
            for name in lora_layers(model)
        ),
    )


def _expert_stacks(layer: nn.Module) -> list[torch.Tensor]:
    return [each for name, each in layer.named_parameters() if each.ndim == 3 and "expert" in name]


def _is_attention(config: Any, kind: str) -> bool:
    return (
        "attention" in kind and "linear" not in kind and isinstance(getattr(config, "num_attention_heads", None), int)
    )


def _layer_size(layer: nn.Module, width: int, experts: int) -> LayerSize:
    """Walk a layer's modules, and count what each keeps as transformers' usual code for it does."""
    products = others = in_float32 = 0
    modules = {base_name(name): each for name, each in layer.named_modules() if ".lora_" not in name}
    for name, module in modules.items():
        in_float32 += _recurrence_size(module)
        if (matrix := weight_matrix(module)) is not None:
            outputs, inputs = matrix.shape
            products += outputs
            if outputs == width and name.endswith(("o_proj", "out_proj")):
                others += inputs  # attention's output
            elif outputs == width != inputs:
                others += 2 * inputs  # an MLP's activation, and its product with the gate
            continue
        for key, weight in module.named_parameters(recurse=False):
            if weight.ndim == 3 and not isinstance(module, nn.Conv1d):  # a stack of experts
                products += experts * sum(weight.shape[1:])
            elif weight.ndim == 1 and "norm" in name and key == "weight":
                # A norm of queries or keys has one head's weights, and runs on all the heads.
                source = weight_matrix(modules.get(name.replace("_norm", "_proj"), module))
                normed = len(weight if source is None else source)
                in_float32 += normed
                others += normed * weight.requires_grad
    return LayerSize(products, others, in_float32, all(type(each) is nn.Linear for each in matrix_holders(layer)))


def _state_size(module: Any) -> int:
    """Count the state of a gated delta rule. Any other module has none."""
    return math.prod(getattr(module, name, 0) for name in ("num_v_heads", "head_k_dim", "head_v_dim"))


def _recurrence_size(module: Any) -> int:
    """transformers' gated delta rule keeps some tensors like its keys and values, its chunks' scores, and states."""
    if not (state := _state_size(module)):
        return 0
    per_head = 4 * (module.head_k_dim + module.head_v_dim + DELTA_RULE_CHUNK)
    return int(module.num_v_heads * per_head + state // DELTA_RULE_CHUNK)
