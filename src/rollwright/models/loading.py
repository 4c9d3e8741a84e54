"""Read a model's weights from the hub or a folder."""

from dataclasses import replace
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from rollwright.core.errors import InputError
from rollwright.core.types import Segment
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.device import Device
from rollwright.models.fast_path import wrap_model
from rollwright.models.language_model import LanguageModel
from rollwright.models.lora import Adapter, add_adapter, freeze_all_but
from rollwright.models.pretrained import reading, takes_images
from rollwright.models.vision import Part


def load_policy(
    config: ModelConfig, lora: LoraConfig, device: Device, seed: int, with_image: Segment | None
) -> LanguageModel:
    model, adapter = load_model(config, lora, device, seed, model_class(config.name))
    policy = wrap_model(model.to(device.torch).eval(), replay=config.routing_replay, with_image=with_image)
    return replace(policy, adapter=adapter)


def load_model(
    config: ModelConfig, lora: LoraConfig, device: Device, seed: int, kind: Any, **options: Any
) -> tuple[Any, Adapter | None]:
    with reading(config.name, "weights"):
        model, report = kind.from_pretrained(config.name, dtype=device.dtype, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"The model {config.name!r} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return model, _choose_trained(model, config, lora, seed)


def model_class(name: str) -> Any:
    with reading(name, "config"):
        shape = AutoConfig.from_pretrained(name, trust_remote_code=False)
    return (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if takes_images(shape) else MODEL_FOR_CAUSAL_LM_MAPPING)[type(shape)]


def load_skeleton(config: ModelConfig, lora: LoraConfig) -> Any:
    """The model with the shapes of its weights and no values. Only its config is downloaded."""
    with reading(config.name, "config"), torch.device("meta"):
        shape = AutoConfig.from_pretrained(config.name, trust_remote_code=False)
        kind: Any = AutoModelForImageTextToText if takes_images(shape) else AutoModelForCausalLM
        model = kind.from_config(shape)
        _choose_trained(model, config, lora, 0)
    return model


def load_teacher(name: str, student: ModelConfig, device: Device, with_image: Segment | None) -> LanguageModel:
    teacher = load_policy(student.model_copy(update={"name": name}), LoraConfig(), device, 0, with_image)
    teacher.model.requires_grad_(False)
    return teacher


def _choose_trained(model: Any, config: ModelConfig, lora: LoraConfig, seed: int) -> Adapter | None:
    wanted: dict[Part, bool] = {"tower": config.train_vision_tower, "projector": config.train_projector}
    trained: list[Part] = ["decoder", "head", *(part for part in wanted if wanted[part])]
    freeze_all_but(model, trained)
    return None if lora.rank is None else add_adapter(model, lora, trained, seed)
