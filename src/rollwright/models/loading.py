"""Read a model's weights from the hub or a folder: whole, or one rank's part of them."""

import re
from dataclasses import replace
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.distributed.configuration_utils import DistributedConfig

from rollwright.core.errors import InputError
from rollwright.core.types import Segment
from rollwright.models.config import LoraConfig, ModelConfig, Parallelism
from rollwright.models.device import Device
from rollwright.models.fast_path import wrap_model
from rollwright.models.image_cache import ImageCache
from rollwright.models.language_model import LanguageModel, PackedModel
from rollwright.models.lora import Adapter, choose_trained
from rollwright.models.parts import decoder_of, layers_in
from rollwright.models.pretrained import read_config, reading, takes_images
from rollwright.models.quantization import (
    check_quantization,
    loading_options,
    require_no_stray_scales,
    restore_layers,
)
from rollwright.models.views import for_learning


def load_policy(
    config: ModelConfig, lora: LoraConfig, device: Device, seed: int, with_image: Segment | None
) -> LanguageModel:
    """Load a model onto the device, on the fastest path that is right for it.

    Each weight goes from its file straight to the device, so the host never holds the model for a GPU.
    """
    model, adapter = load_model(config, lora, device, seed, onto=device.torch)
    policy = wrap_model(model.eval(), replay=config.routing_replay, with_image=with_image)
    if isinstance(policy, PackedModel) and with_image is not None and with_image.pixels is not None:
        encoder = for_learning(policy, recompute=False).model  # its products are fast, and copy no weight
        policy = replace(policy, image_cache=ImageCache.of(encoder, config.image_cache_bytes, with_image.pixels))
    return replace(policy, adapter=adapter)


def load_model(
    config: ModelConfig,
    lora: LoraConfig,
    device: Device,
    seed: int,
    sizes: Parallelism | None = None,
    *,
    onto: torch.device | None = None,
) -> tuple[Any, Adapter | None]:
    """Return transformers' model, and its adapter if it has one. With `sizes` it is sharded, in a collective."""
    skeleton, kind = _empty_model(config, device.dtype), model_class(config.name)
    options = loading_options(skeleton, config)
    if sizes is None:
        options["device_map"] = {"": str(onto or "cpu")}
    else:
        kind = _sharded_by_layer(kind)
        options["distributed_config"] = DistributedConfig(
            fsdp_size=sizes.ranks // sizes.tp,
            tp_size=sizes.tp,
            ep_size=sizes.ep,
            fsdp_mixed_precision=device.dtype == torch.bfloat16,  # it would cast float16 to bfloat16
        )
    with reading(config.name, "weights"):
        # The hub's kernels would be downloaded for the device, and chosen for inference and not for training.
        model, report = kind.from_pretrained(
            config.name, dtype=device.dtype, use_kernels=False, output_loading_info=True, **options
        )
        require_no_stray_scales(skeleton, config.name, report["unexpected_keys"])
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"The model {config.name!r} lacks {len(missing)} of its weights, such as {missing[0]}.")
        in_4_bits = restore_layers(model, skeleton, config)
    adapter = choose_trained(model, config, lora, seed)
    return model, adapter and replace(adapter, base_quantization=in_4_bits)


def load_skeleton(config: ModelConfig, lora: LoraConfig) -> Any:
    """Return the model with the shapes of its plain weights and no values. Only its config is downloaded."""
    model = _empty_model(config)
    with reading(config.name, "config"), torch.device("meta"):
        choose_trained(model, config, lora, 0)
    return model


def model_class(name: str) -> Any:
    shape = read_config(name)
    return (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if takes_images(shape) else MODEL_FOR_CAUSAL_LM_MAPPING)[type(shape)]


def _empty_model(config: ModelConfig, dtype: torch.dtype | None = None) -> Any:
    shape = read_config(config.name)
    kind: Any = AutoModelForImageTextToText if takes_images(shape) else AutoModelForCausalLM
    with reading(config.name, "config"), torch.device("meta"):
        model = kind.from_config(shape, dtype=dtype or shape.dtype)
    check_quantization(model, config)
    return model


def _sharded_by_layer(base: Any) -> Any:
    """Return a subclass of a model's class in which FSDP shards each decoder layer as a unit.

    Only the decoder's layers are gathered one by one. All else is gathered once for a micro-batch, because the output
    head and the vision tower run a different number of times on each rank.
    """

    def init_parallel_plans(model: Any) -> None:
        base.init_parallel_plans(model)
        layers = set(layers_in(decoder_of(model)))
        names = [re.sub(r"\.\d+$", ".*", name) for name, module in model.named_modules() if module in layers]
        model.fsdp_plan = dict.fromkeys(names, "free_full_weight")

    return type(base.__name__, (base,), {"init_parallel_plans": init_parallel_plans, "__module__": base.__module__})
