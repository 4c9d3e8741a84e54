"""Between prompts and token ids: the chat template and the tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.errors import InputError
from rollwright.types import Ids, Message, Prompt


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    template_kwargs: Mapping[str, Any]
    raw: bool
    """Plain text goes to the model as it is, even where there is a template."""
    stop_ids: frozenset[int]
    context: int | None
    """The most tokens that the model can hold, if it has a limit."""

    def render(self, prompt: Prompt) -> str:
        """The text that the model reads, with one BOS token where the model wants one."""
        content = prompt.content
        if isinstance(content, str):
            if self.raw or not self.tokenizer.chat_template:
                return content if content.startswith(self._bos) else self._bos + content
            content = [{"role": "user", "content": content}]
        if not self.tokenizer.chat_template:
            raise InputError(
                f"{prompt.id} holds chat messages, but the model has no chat template. "
                "Give the prompts as plain text, or choose an instruction-tuned model."
            )
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(map(_as_text, content)), tokenize=False, add_generation_prompt=True, **self.template_kwargs
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"{prompt.id}: the model's chat template refuses this prompt: {error}") from error
        return text

    def encode(self, rendered: str) -> Ids:
        return np.array(self.tokenizer.encode(rendered, add_special_tokens=False, verbose=False), np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens stay, since some models mark their reasoning with them. Unknown ids give no text."""
        known = [token for token in ids if token < self._size]
        text: str = self.tokenizer.decode(known, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return text

    def length_over(self, prompt: Prompt, limit: int | None) -> int | None:
        """The prompt's length in tokens if that is more than `limit`."""
        rendered = self.render(prompt)
        # A token covers at least a byte, bar a leading space that some tokenizers add, so most need no tokenizing.
        if limit is None or 2 * len(rendered.encode()) <= limit:
            return None
        length = len(self.encode(rendered))
        return length if length > limit else None

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)

    @cached_property
    def _bos(self) -> str:
        adds_bos = self.tokenizer.encode("a")[:1] == [self.tokenizer.bos_token_id]
        return str(self.tokenizer.bos_token) if adds_bos else ""

    @cached_property
    def _size(self) -> int:
        return int(max(self.tokenizer.get_vocab().values())) + 1


def _as_text(message: Message) -> Message:
    """Most text-only templates would print a list of content parts as Python code."""
    if isinstance(parts := message.get("content"), list):
        return {**message, "content": "".join(part["text"] for part in parts)}
    return message
