"""Read a model from the hub or a folder, and write it back."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.utils import logging as transformers_logging
from transformers.utils.hub import cached_file

from rollwright.errors import InputError
from rollwright.models.chat import Chat
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.deferred import deferred
from rollwright.models.device import Device
from rollwright.models.fast_path import choose_policy
from rollwright.models.images import ImageReader
from rollwright.models.lora import Adapter, add_adapter, freeze_all_but
from rollwright.models.policy import Policy
from rollwright.models.tool_use import check_response_template
from rollwright.models.vision import Part
from rollwright.types import Segment

# Exported as they came, so that the parts that training does not load, such as video's, are not lost.
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
_OPTIONAL = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}


def load_chat(config: ModelConfig, *, raw: bool = False, defers_pixels: bool = False) -> Chat:
    """All of a model but its weights, so that bad input is found before the long download."""
    if (Path(config.name) / "adapter_config.json").exists() and not (Path(config.name) / "config.json").exists():
        raise InputError(
            f"{config.name} holds an adapter, and not a whole model. Run its training command again with "
            "--lora.export merged."
        )
    with _reading(config.name, "config"):
        model_config = AutoConfig.from_pretrained(config.name, trust_remote_code=False)
    sees = _takes_images(model_config)
    if not (sees or type(model_config) in MODEL_FOR_CAUSAL_LM_MAPPING) or _is_encoder(model_config.architectures):
        raise InputError(f"The model {config.name!r} is a {model_config.model_type}, not a causal language model.")
    with _reading(config.name, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(config.name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one without files
            raise ValueError("there are no tokenizer files")
    with _reading(config.name, "image processor"):
        images = ImageReader.load(config.name, model_config, config.image_kwargs) if sees else None
        files = [cached_file(config.name, name, **_OPTIONAL) for name in _PROCESSOR_FILES if sees]
    if config.response_template:
        check_response_template(config.response_template)
    if images is not None and defers_pixels:
        images = replace(images, defer=partial(deferred, config.name, config.image_kwargs))
    text_config = model_config.get_text_config()
    ends = [tokenizer.eos_token_id, getattr(text_config, "eos_token_id", None), _generation_eos(config.name)]
    return Chat(
        tokenizer,
        template_kwargs=config.chat_template_kwargs,
        raw=raw,
        stop_ids=frozenset(i for ids in ends if ids is not None for i in (ids if isinstance(ids, list) else [ids])),
        context=getattr(text_config, "max_position_embeddings", None),
        images=images,
        processor_files=[Path(file) for file in files if file],
        response_template=config.response_template,
    )


def load_policy(config: ModelConfig, lora: LoraConfig, device: Device, seed: int, with_image: Segment | None) -> Policy:
    model, adapter = load_model(config, lora, device, seed, model_class(config.name))
    policy = choose_policy(model.to(device.torch).eval(), replay=config.routing_replay, with_image=with_image)
    return replace(policy, adapter=adapter)


def load_model(
    config: ModelConfig, lora: LoraConfig, device: Device, seed: int, kind: Any, **options: Any
) -> tuple[Any, Adapter | None]:
    with _reading(config.name, "weights"):
        model, report = kind.from_pretrained(config.name, dtype=device.dtype, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"The model {config.name!r} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return model, _choose_trained(model, config, lora, seed)


def model_class(name: str) -> Any:
    with _reading(name, "config"):
        shape = AutoConfig.from_pretrained(name, trust_remote_code=False)
    return (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if _takes_images(shape) else MODEL_FOR_CAUSAL_LM_MAPPING)[type(shape)]


def load_skeleton(config: ModelConfig, lora: LoraConfig) -> Any:
    """The model with the shapes of its weights and no values. Only its config is downloaded."""
    with _reading(config.name, "config"), torch.device("meta"):
        shape = AutoConfig.from_pretrained(config.name, trust_remote_code=False)
        kind: Any = AutoModelForImageTextToText if _takes_images(shape) else AutoModelForCausalLM
        model = kind.from_config(shape)
        _choose_trained(model, config, lora, 0)
    return model


def load_teacher(name: str, student: ModelConfig, device: Device, with_image: Segment | None) -> Policy:
    teacher = load_policy(student.model_copy(update={"name": name}), LoraConfig(), device, 0, with_image)
    teacher.model.requires_grad_(False)
    return teacher


def check_teacher(name: str, student: ModelConfig, chat: Chat, *, with_images: bool) -> None:
    """It is given the student's ids and pixels, so both must mean the same to it."""
    own = load_chat(student.model_copy(update={"name": name}))
    if clash := chat.tokenizer.get_vocab().items() - own.tokenizer.get_vocab().items():
        raise InputError(
            f"The teacher {name!r} has another vocabulary than the policy: {len(clash):,} tokens differ, such as "
            f"{min(clash)[0]!r}. Choose a teacher of the same family."
        )
    if with_images and not np.array_equal(own.read_sample_image().ids, chat.read_sample_image().ids):
        raise InputError(f"The teacher {name!r} reads images in another way than the policy.")


def export_policy(policy: Policy, folder: Path) -> None:
    generation = (policy.model if policy.adapter is None else policy.adapter.wrapped).generation_config
    try:
        generation.validate(strict=True)
    except ValueError:
        # Published models often set top_k or a temperature and not do_sample, which loads but cannot be saved.
        generation.do_sample = True
    with _quiet():
        if policy.adapter is None:
            policy.model.save_pretrained(folder)
        else:
            policy.adapter.export(folder)


def export_description(name: str, dtype: str, folder: Path) -> None:
    """The config files, for weights that are written apart."""
    with _quiet():
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        for each in (config, *(getattr(config, key) for key in config.sub_configs)):
            if each is not None:
                each.dtype = dtype
        config.save_pretrained(folder)
        if (file := cached_file(name, "generation_config.json", **_OPTIONAL)) is not None:
            shutil.copyfile(file, folder / "generation_config.json")


def _choose_trained(model: Any, config: ModelConfig, lora: LoraConfig, seed: int) -> Adapter | None:
    wanted: dict[Part, bool] = {"tower": config.train_vision_tower, "projector": config.train_projector}
    trained: list[Part] = ["decoder", "head", *(part for part in wanted if wanted[part])]
    freeze_all_but(model, trained)
    return None if lora.rank is None else add_adapter(model, lora, trained, seed)


def _takes_images(config: PreTrainedConfig) -> bool:
    listed = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return listed and hasattr(config, "vision_config") and not config.is_encoder_decoder


def _is_encoder(architectures: list[str] | None) -> bool:
    """BERT and its kin have a causal class too, which their published weights were not trained for."""
    return any(name.endswith("ForMaskedLM") for name in architectures or ())


def _generation_eos(name: str) -> int | list[int] | None:
    """The one thing taken from generation_config.json. Its sampling settings never override the run's."""
    try:
        with _quiet():
            eos: int | list[int] | None = GenerationConfig.from_pretrained(name).eos_token_id
    except OSError:
        return None
    return eos


@contextmanager
def _reading(name: str, part: str) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except InputError:
        raise
    except Exception as error:  # the hub client, transformers, tokenizers and safetensors each have their own kinds
        cause = " ".join(str(error).split())[:300]
        if part == "config" and name.startswith((".", "/", "~")) and not Path(name).exists():
            raise InputError(f"The model {name!r} is not a folder here. Check model.name.") from error
        if part == "config" and isinstance(error, OSError) and not Path(name).exists():
            raise InputError(
                f"The model {name!r} is not a folder here, and the Hugging Face hub did not give it. Check model.name, "
                f"and for a private or gated model log in with `hf auth login`. The cause: {cause}"
            ) from error
        raise InputError(f"Cannot load the {part} of the model {name!r}: {cause}") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep transformers' bars and advice out of the run's own lines."""
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()
