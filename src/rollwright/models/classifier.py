"""A sequence-classification model of transformers, which gives each text one logit."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rollwright.core.errors import InputError, suggest
from rollwright.core.prompts import Content
from rollwright.models.device import pick_device
from rollwright.models.pretrained import read_config, reading

_BATCH_TOKENS = 16_384
"""The most tokens in one forward pass, padding included, unless one text alone has more."""
_SAMPLED_VALUES = 16
"""So many values of each weight go into the fingerprint."""
_NO_LIMIT = 10**9
"""A tokenizer that knows no limit states a larger one than this."""


class Classifier:
    """A reward model. It starts with only the config and the tokenizer, and `load` adds the weights."""

    def __init__(self, name: str, label: int | str | None, max_tokens: int | None, special_tokens: bool | None) -> None:
        self._name, self._config = name, _read_classifier_config(name)
        self._label = _label_index(name, self._config.id2label, label)
        with reading(name, "tokenizer"):
            tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False, truncation_side="left")
            if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one without files
                raise ValueError("there are no tokenizer files")
        self._tokenizer = tokenizer
        # A decoder is read at its last token that is not padding, so the two must agree on which that is.
        if tokenizer.pad_token_id is None:
            tokenizer.pad_token = tokenizer.eos_token
        text_config = self._config.get_text_config()
        text_config.pad_token_id, text_config.use_cache = tokenizer.pad_token_id, False
        self.has_template = bool(tokenizer.chat_template)
        self.max_tokens = _token_limit(name, text_config, tokenizer, max_tokens)
        # An encoder's head reads [CLS] or the closing token, and gives a wrong score without it.
        reads_special_token = tokenizer.cls_token is not None or self._config.is_encoder_decoder
        self._adds_special_tokens = reads_special_token if special_tokens is None else special_tokens
        self._model: Any = None
        self._can_pad = False

    def verify(self, device: str) -> str:
        """Refuse a device that is not there, or weights with no trained head. Return the model's fingerprint."""
        pick_device(device, "reward.options.device")
        digest = hashlib.sha256(repr((self._tokenizer.chat_template, self._label)).encode())
        # In their own type on the CPU, the weights are only mapped into memory, and little of them is read.
        for _, weight in sorted(self._read_weights("cpu", "auto").named_parameters()):
            stride = max(1, weight.numel() // _SAMPLED_VALUES)
            digest.update(repr(weight.flatten()[::stride].tolist()).encode())
        return digest.hexdigest()[:12]

    def load(self, device: str, dtype: str) -> None:
        self._model = self._read_weights(device, "float32" if (device, dtype) == ("cpu", "auto") else dtype)
        self._can_pad = self._ignores_padding()

    def encode(self, content: Content, *, truncate: bool = False) -> list[int]:
        """Messages go through the chat template, which writes its own special tokens. `truncate` cuts the start."""
        is_text = isinstance(content, str)
        text = content if is_text else self._tokenizer.apply_chat_template(content, tokenize=False)
        encoded = self._tokenizer(
            text,
            add_special_tokens=is_text and self._adds_special_tokens,
            truncation=truncate,
            max_length=self.max_tokens if truncate else None,
            verbose=False,
        )
        return list(encoded["input_ids"])

    def score(self, texts: Sequence[list[int]]) -> list[float]:
        """Return the logit of each encoded text."""
        logits: dict[int, float] = {}
        for batch in _batches(list(map(len, texts)), _BATCH_TOKENS if self._can_pad else 0):
            logits.update(zip(batch, self._forward([texts[index] for index in batch]), strict=True))
        return [logits[index] for index in range(len(texts))]

    def _forward(self, texts: Sequence[list[int]]) -> list[float]:
        width, device = max(map(len, texts)), self._model.device
        ids = [text + [self._tokenizer.pad_token_id] * (width - len(text)) for text in texts]
        mask = [[1] * len(text) + [0] * (width - len(text)) for text in texts]
        with torch.inference_mode():
            output = self._model(
                input_ids=torch.tensor(ids, device=device), attention_mask=torch.tensor(mask, device=device)
            )
        return list(output.logits[:, self._label].tolist())

    def _ignores_padding(self) -> bool:
        """Whether a text gets the same score beside a longer one. If not, each is scored alone."""
        # LongRoPE chooses its frequencies by the longest text. BART and T5 need as many closing tokens in each.
        has_longrope = "longrope" in str(getattr(self._config.get_text_config(), "rope_parameters", ""))
        if has_longrope or self._config.is_encoder_decoder or self._tokenizer.pad_token_id is None:
            return False
        short, long = (self.encode("a short text " * count, truncate=True) for count in (1, 3))
        (alone,), (padded, _) = self._forward([short]), self._forward([short, long])
        rounding = 1e-4 if self._model.dtype == torch.float32 else 0.05
        return abs(alone - padded) <= rounding * max(1.0, abs(alone))

    def _read_weights(self, device: str, dtype: str) -> Any:
        with reading(self._name, "weights"):
            model, report = AutoModelForSequenceClassification.from_pretrained(
                self._name,
                config=self._config,
                dtype=dtype,
                device_map={"": device},
                trust_remote_code=False,
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"The reward model {self._name!r} lacks {len(missing)} of a classifier's weights, such as "
                f"{missing[0]}, so its scores would be random. Name a trained reward model."
            )
        return model.eval()


def _read_classifier_config(name: str) -> Any:
    try:
        config = read_config(name)
    except InputError as error:
        problem = str(error).replace("model.name", "reward.name")
        raise InputError(f"{problem}\nIf the reward is a function, name it as 'file.py:function'.") from error
    kinds = config.architectures or []
    if kinds and not any(kind.endswith("ForSequenceClassification") for kind in kinds):
        raise InputError(
            f"The reward model {name!r} is a {kinds[0]}, and not a sequence classifier, so its scores would be random. "
            "Name a trained reward model. A chat model can grade through the rewards `judge` and `rank`."
        )
    return config


def _label_index(name: str, labels: dict[int, str], label: int | str | None) -> int:
    if label is None and len(labels) == 1:
        return 0
    for index, text in labels.items():
        if label in (index, text):
            return index
    problem = "several labels" if label is None else f"no label {label!r}"
    raise InputError(
        f"The reward model {name!r} has {problem}. Set reward.options.label to the one whose logit is the score: "
        f"{', '.join(labels.values()):.300}.{suggest(str(label), labels.values())}"
    )


def _token_limit(name: str, text_config: Any, tokenizer: Any, chosen: int | None) -> int:
    positions = getattr(text_config, "max_position_embeddings", None) or 0
    context = positions if positions > 0 else _NO_LIMIT  # XLNet says -1 for no limit
    if chosen is not None and chosen > context:
        raise InputError(
            f"reward.options.max_tokens is {chosen:,}, but the reward model {name!r} has a context of {context:,}."
        )
    return chosen or int(min(context, tokenizer.model_max_length))


def _batches(lengths: Sequence[int], most_tokens: int) -> Iterator[list[int]]:
    """Yield the indices of each batch. The longest texts come first, so that texts of like length share one."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    while waiting:
        size = max(1, most_tokens // lengths[waiting[0]])
        yield waiting[:size]
        del waiting[:size]
