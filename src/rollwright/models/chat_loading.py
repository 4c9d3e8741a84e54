"""Read a model's tokenizer, chat template and image processor."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.utils.hub import cached_file

from rollwright.errors import InputError
from rollwright.models.chat import Chat
from rollwright.models.config import ModelConfig
from rollwright.models.deferred import deferred
from rollwright.models.images import ImageReader
from rollwright.models.pretrained import OPTIONAL, quiet, reading, takes_images
from rollwright.models.tool_use import check_response_template

# Exported as they came, so that the parts that training does not load, such as video's, are not lost.
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)


def load_chat(config: ModelConfig, *, raw: bool = False, defers_pixels: bool = False) -> Chat:
    """All of a model but its weights, so that bad input is found before the long download."""
    if (Path(config.name) / "adapter_config.json").exists() and not (Path(config.name) / "config.json").exists():
        raise InputError(
            f"{config.name} holds an adapter, and not a whole model. Run its training command again with "
            "--lora.export merged."
        )
    with reading(config.name, "config"):
        model_config = AutoConfig.from_pretrained(config.name, trust_remote_code=False)
    sees = takes_images(model_config)
    if not (sees or type(model_config) in MODEL_FOR_CAUSAL_LM_MAPPING) or _is_encoder(model_config.architectures):
        raise InputError(f"The model {config.name!r} is a {model_config.model_type}, not a causal language model.")
    with reading(config.name, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(config.name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one without files
            raise ValueError("there are no tokenizer files")
    with reading(config.name, "image processor"):
        images = ImageReader.load(config.name, model_config, config.image_kwargs) if sees else None
        files = [cached_file(config.name, name, **OPTIONAL) for name in _PROCESSOR_FILES if sees]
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


def _is_encoder(architectures: list[str] | None) -> bool:
    """BERT and its kin have a causal class too, which their published weights were not trained for."""
    return any(name.endswith("ForMaskedLM") for name in architectures or ())


def _generation_eos(name: str) -> int | list[int] | None:
    """The one thing taken from generation_config.json. Its sampling settings never override the run's."""
    try:
        with quiet():
            eos: int | list[int] | None = GenerationConfig.from_pretrained(name).eos_token_id
    except OSError:
        return None
    return eos
