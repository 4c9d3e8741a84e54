"""Find the parts of a transformers model: its decoder and layers, its output head and its vision part."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from rollwright.core.errors import InputError

ModelPart = Literal["decoder", "head", "projector", "tower"]
DELTA_RULE_CHUNK = 64
"""The tokens in a chunk of the gated delta rule's chunked form."""


def decoder_of(model: PreTrainedModel) -> Any:
    """Return the stack of text layers, without the output head."""
    return model.get_decoder() if hasattr(model.config, "vision_config") else model.base_model


def head_of(model: PreTrainedModel) -> Any:
    """Return the output head. Some vision models leave it to the language model inside them."""
    parts = (each.get_output_embeddings() for each in model.modules() if isinstance(each, PreTrainedModel))
    if (head := next((each for each in parts if each is not None), None)) is None:
        raise InputError(f"The model is a {model.config.model_type}, which has no output head for tokens.")
    return head


def layers_in(module: nn.Module) -> list[nn.Module]:
    """Return the transformer layers, each of which has its attention and its MLP."""
    return [each for each in module.modules() if isinstance(each, GradientCheckpointingLayer)]


def matrix_holders(layer: nn.Module) -> set[nn.Module]:
    """Return the modules that have a weight of more than one dimension."""
    return {each for each in layer.modules() if any(weight.ndim > 1 for weight in each.parameters(recurse=False))}


def expert_stacks(model: nn.Module) -> dict[str, Tensor]:
    """Return the routed experts' weights [experts, ...] by their names."""
    return {name: weight for name, weight in model.named_parameters() if ".experts." in name and weight.ndim == 3}


def layer_types(config: PreTrainedConfig) -> list[str]:
    """Return the kind of each layer of a text config, such as `full_attention` or `linear_attention`."""
    usual = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return getattr(config, "layer_types", None) or [usual] * getattr(config, "num_hidden_layers", 0)


@dataclass(frozen=True)
class HeadSize:
    """The heads of one attention layer."""

    queries: int
    keys: int
    key_dim: int
    value_dim: int


def head_size(config: Any) -> HeadSize:
    """Read the sizes of the heads from the config of a layer that has attention."""
    queries, keys = config.num_attention_heads, getattr(config, "num_key_value_heads", None)
    key_dim = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or config.hidden_size // queries
    return HeadSize(queries, keys or queries, key_dim, getattr(config, "v_head_dim", None) or key_dim)


def experts_per_token(config: PreTrainedConfig) -> int | None:
    """Return how many experts a token goes through in one layer, by a text config."""
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)


def parts_of(model: PreTrainedModel) -> dict[str, tuple[nn.Module, ModelPart]]:
    """Return every module by its name, with the part of the model that it is in."""
    decoder, head = set(decoder_of(model).modules()), set(head_of(model).modules())

    def part(name: str, module: nn.Module) -> ModelPart:
        if module in decoder:
            return "decoder"
        if module in head or not hasattr(model.config, "vision_config"):
            return "head"
        return "projector" if re.search("merger|connector|projector", name) else "tower"

    return {name: (module, part(name, module)) for name, module in model.named_modules()}
