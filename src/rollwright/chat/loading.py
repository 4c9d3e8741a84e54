"""Read a model's tokenizer, chat template and image processor."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.utils.hub import cached_file

from rollwright.chat.chat import Chat
from rollwright.chat.export import as_ids
from rollwright.chat.images import ImageReader
from rollwright.chat.processor import processor_template
from rollwright.chat.tool_use import check_response_template
from rollwright.chat.turn_markers import first_marker, has_tag
from rollwright.core.errors import InputError
from rollwright.core.text_files import read_text
from rollwright.models.config import TEMPLATE_SUFFIXES, ModelConfig, is_jinja
from rollwright.models.pretrained import OPTIONAL, quiet, read_config, reading, takes_images

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
"""These are exported as they came, so that the parts that training does not load, such as video's, are not lost."""
_USUAL_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>")
"""The ends of turn of ChatML, Llama 3 and Gemma, whose base models have these tokens and often no template."""

Template = str | dict[str, str]
"""Jinja text, or several by their names, such as `default` and `tool_use`."""


def load_chat(config: ModelConfig, *, raw: bool = False, defers_pixels: bool = False) -> Chat:
    """Load all of a model but its weights, so that bad input is found before the long download."""
    model_config = read_config(config.name)
    sees = takes_images(model_config)
    # BERT and its kin have a causal class too, which their published weights were not trained for.
    is_encoder = any(name.endswith("ForMaskedLM") for name in model_config.architectures or ())
    if is_encoder or not (sees or type(model_config) in MODEL_FOR_CAUSAL_LM_MAPPING):
        raise InputError(f"The model {config.name!r} is a {model_config.model_type}, not a causal language model.")
    home = _holder_of("tokenizer_config.json", config)
    with reading(home, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(home, config=model_config, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one without files
            raise ValueError("there are no tokenizer files")
    processor = home if any(Path(home, name).is_file() for name in _PROCESSOR_FILES) else config.name
    with reading(config.name, "image processor"):
        images = ImageReader(config.name, config.image_kwargs, defers_pixels) if sees else None
        if images is not None:
            images.check_options()
        template = processor_template(processor) if sees and config.chat_template is None else None
        names = _PROCESSOR_FILES if config.chat_template else (*_PROCESSOR_FILES, "chat_template.json")
        files = [cached_file(processor, name, **OPTIONAL) for name in names if sees]
    if config.response_template:
        check_response_template(config.response_template)
    if config.chat_template is not None:
        _replace_template(tokenizer, _read_template(config.chat_template))
    text_config = model_config.get_text_config()
    generation = _generation_settings(_holder_of("generation_config.json", config), model_config)
    ends = [tokenizer.eos_token_id, getattr(text_config, "eos_token_id", None), generation.get("eos_token_id")]
    context = getattr(text_config, "max_position_embeddings", None)
    chat = Chat(
        tokenizer,
        template_kwargs=config.chat_template_kwargs,
        raw=raw,
        stop_ids=frozenset(token for ids in ends for token in as_ids(ids)),
        context=context if context and context > 0 else None,  # XLNet says -1 for no limit
        images=images,
        processor_template=template,
        processor_files=[Path(file) for file in files if file],
        response_template=config.response_template,
        generation=generation,
    )
    if config.chat_template is not None:
        _require_working_template(chat)
    return _stopping_at_end_of_turn(chat)


def check_teacher(name: str, student: ModelConfig, chat: Chat, *, with_images: bool) -> None:
    """The teacher is given the student's ids and pixels, so both must mean the same to it."""
    own = load_chat(student.without_adapter(name))
    if clash := chat.tokenizer.get_vocab().items() - own.tokenizer.get_vocab().items():
        raise InputError(
            f"The teacher {name!r} has another vocabulary than the policy: {len(clash):,} tokens differ, such as "
            f"{min(clash)[0]!r}. Choose a teacher of the same family."
        )
    if with_images and not np.array_equal(own.read_sample_image().ids, chat.read_sample_image().ids):
        raise InputError(f"The teacher {name!r} reads images in another way than the policy.")


def _holder_of(file: str, config: ModelConfig) -> str:
    """Return the adapter's folder if that has the file, with which it was then trained, and else the model."""
    return config.adapter if config.adapter and Path(config.adapter, file).is_file() else config.name


def _replace_template(tokenizer: Any, template: Template) -> None:
    if template != tokenizer.chat_template:
        tokenizer.response_template = None  # it describes what the model's own template writes
    tokenizer.chat_template = template


def _require_working_template(chat: Chat) -> None:
    question = "What is the question?"
    try:
        text = chat.render_messages([{"role": "user", "content": question}])
    except InputError as error:
        if chat.template.markers.header:  # it demands a system message
            return
        raise InputError(f"model.chat_template cannot render a user's message: {error.__cause__}") from error
    if question not in text:
        raise InputError(f"model.chat_template leaves the user's message out. It gives only {text!r:.200}.")


def _stopping_at_end_of_turn(chat: Chat) -> Chat:
    """Add the template's end of turn to the stops. It is often not a base model's EOS, and may be no token."""
    added = chat.tokenizer.get_added_vocab().items()
    special = {token: text for text, token in added if text.strip() and token != chat.tokenizer.unk_token_id}
    if not chat.template.source:  # its prompts may be rendered ones
        return replace(chat, stop_ids=chat.stop_ids | {token for token in special if special[token] in _USUAL_ENDS})
    ending = chat.template.markers.end_of_turn
    ids = chat.encode(ending).tolist()
    if not ending.strip() or any(token in chat.stop_ids and chat.decode([token]) in ending for token in ids):
        return chat
    if closers := [token for token in ids if token in special]:
        return replace(chat, stop_ids=chat.stop_ids | {closers[0]})
    if has_tag(first_marker(ending)):
        return replace(chat, stop=(first_marker(ending),))
    # Plain words, such as "User:", end a turn only at the start of a line if that is where the template puts them.
    newline = "\n" if ending.startswith("\n") else ""
    return replace(chat, stop=(newline + ending.strip(),))


def _generation_settings(name: str, model_config: PreTrainedConfig) -> dict[str, Any]:
    """A run takes only the end ids from these, and never the sampling settings. The export keeps them all."""
    with quiet():
        try:
            return GenerationConfig.from_pretrained(name).to_diff_dict()
        except OSError:
            return GenerationConfig.from_model_config(model_config).to_diff_dict()


def _read_template(source: str) -> Template:
    """`source` is Jinja text, a file, or a model's name or folder."""
    if is_jinja(source):
        return source
    is_file = source.endswith(TEMPLATE_SUFFIXES) or (Path(source).is_absolute() and Path(source).is_file())
    template = _read_file(Path(source)) if is_file else _read_model(source)
    if not template:
        raise InputError(f"model.chat_template names {source}, but no chat template was found there.")
    return template


def _read_model(name: str) -> Template | None:
    for file_name in ("chat_template.jinja", "chat_template.json", "tokenizer_config.json"):
        try:
            with quiet():
                file = cached_file(name, file_name, _raise_exceptions_for_missing_entries=False)
        except Exception as error:  # the hub client has its own kinds
            raise InputError(
                f"model.chat_template is {name!r:.200}, which is no Jinja text, no file or folder here, and no model "
                f"that the Hugging Face hub gave. The cause: {' '.join(str(error).split())[:300]}"
            ) from error
        if file is not None and (template := _read_file(Path(file))):
            return template
    return None


def _read_file(file: Path) -> Template | None:
    """A JSON file holds the template under `chat_template`, as a tokenizer's config does."""
    try:
        text = read_text(file)
        if file.suffix != ".json":
            return text
        stored = json.loads(text).get("chat_template")
        return {each["name"]: each["template"] for each in stored} if isinstance(stored, list) else stored
    except InputError as error:
        raise InputError(f"model.chat_template: {error}") from None
    except (ValueError, AttributeError, LookupError, TypeError) as error:
        raise InputError(f"Cannot read model.chat_template from {file}: {error}.") from None
