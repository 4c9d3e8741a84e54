"""Read a model from the hub or a folder, and write it back."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import logging as transformers_logging

from rollwright.errors import InputError
from rollwright.models.chat import Chat
from rollwright.models.config import ModelConfig
from rollwright.models.device import Device
from rollwright.models.fast_path import choose_policy
from rollwright.models.policy import Policy


def load_chat(config: ModelConfig, *, raw: bool = False) -> Chat:
    """All of a model but its weights, so that bad input is found before the long download."""
    with _reading(config.name, "config"):
        model_config = AutoConfig.from_pretrained(config.name, trust_remote_code=False)
    if type(model_config) not in MODEL_FOR_CAUSAL_LM_MAPPING or _is_encoder(model_config.architectures):
        raise InputError(f"The model {config.name!r} is a {model_config.model_type}, not a causal language model.")
    with _reading(config.name, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(config.name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one without files
            raise ValueError("there are no tokenizer files")
    text_config = model_config.get_text_config()
    ends = [tokenizer.eos_token_id, getattr(text_config, "eos_token_id", None), _generation_eos(config.name)]
    return Chat(
        tokenizer,
        template_kwargs=config.chat_template_kwargs,
        raw=raw,
        stop_ids=frozenset(i for ids in ends if ids is not None for i in (ids if isinstance(ids, list) else [ids])),
        context=getattr(text_config, "max_position_embeddings", None),
    )


def load_policy(config: ModelConfig, device: Device) -> Policy:
    with _reading(config.name, "weights"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            config.name, dtype=device.dtype, trust_remote_code=False, output_loading_info=True
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"The model {config.name!r} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return choose_policy(model.to(device.torch).eval())


def export_policy(policy: Policy, folder: Path) -> None:
    generation = policy.model.generation_config
    try:
        generation.validate(strict=True)
    except ValueError:
        # Published models often set top_k or a temperature and not do_sample, which loads but cannot be saved.
        generation.do_sample = True
    with _quiet():
        policy.model.save_pretrained(folder)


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
    except Exception as error:  # the hub client, transformers, tokenizers and safetensors each have their own kinds
        cause = " ".join(str(error).split())[:300]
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
