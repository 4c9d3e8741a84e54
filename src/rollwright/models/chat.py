"""Between prompts and token ids: the chat template, the tokenizer and the image processor."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.errors import InputError
from rollwright.models.images import ImageReader, sample_image
from rollwright.models.tool_use import ToolUse
from rollwright.types import Ids, Message, Picture, Prompt, Schemas, Segment, as_messages

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    template_kwargs: Mapping[str, Any]
    raw: bool
    """Plain text goes to the model as it is, even where there is a template."""
    stop_ids: frozenset[int]
    context: int | None
    """The most tokens that the model can hold, if it has a limit."""
    images: ImageReader | None = None
    processor_files: Sequence[Path] = ()
    response_template: Mapping[str, Any] | None = None
    """The user's, which goes before the tokenizer's own."""
    now: datetime = field(default_factory=datetime.now)
    """For templates that tell the model the date. It stands still, so that a resumed run reads the same prompts."""

    def render(self, prompt: Prompt) -> str:
        """The text that the model reads, with one BOS token where the model wants one."""
        if prompt.images and self.images is None:
            raise InputError(
                f"{prompt.id} has an image, but the model takes none. Choose a vision model, or take the images out. "
                'data.image_key = "" ignores a column of them, though not those that stand in the messages.'
            )
        content = prompt.turns or prompt.content
        if isinstance(content, str) and (self.raw or not self._template):
            return self.with_bos(content)
        try:
            return self.render_messages(as_messages(content), prompt.tools)
        except InputError as error:
            raise InputError(f"{prompt.id}: {error}") from error

    def render_messages(self, messages: Sequence[Message], tools: Schemas = (), *, opens: bool = True) -> str:
        """`opens`: up to where the assistant is to write."""
        if not self._template:
            raise InputError(
                "The model has no chat template, so it cannot take messages, images or tools. "
                "Give the prompts as plain text, or choose an instruction-tuned model."
            )
        try:
            if tools or any(each["role"] == "tool" or each.get("tool_calls") for each in messages):
                messages, tools = self.tool_use.adapt(messages, tools)
            return self._apply_template(messages, tools, opens)
        except Exception as error:  # a template can raise anything
            raise InputError(f"The model's chat template refuses this prompt: {error}") from error

    def with_bos(self, text: str) -> str:
        return text if text.startswith(self._bos) else self._bos + text

    @cached_property
    def tool_use(self) -> ToolUse:
        ends = [text for token in self.stop_ids if (text := self.decode([token]))]
        return ToolUse.of(
            self._apply_template, ends, self.response_template, getattr(self.tokenizer, "response_template", None)
        )

    def read(self, prompt: Prompt) -> Segment:
        """The prompt as the model's context, with its images' tokens and pixels."""
        rendered = self.render(prompt)
        if not prompt.images or self.images is None:
            return Segment.of_context(self.encode(rendered))
        try:
            return self.images.encode(rendered, [image.read() for image in prompt.images])
        except Exception as error:  # from the file system, Pillow or the processor
            raise InputError(f"{prompt.id}: the model cannot take this row's images: {error!r}") from error

    def read_sample_image(self) -> Segment:
        turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}]
        return self.read(Prompt("a test image", turns, images=(Picture(sample_image(), (32, 160)),), turns=turns))

    def encode(self, rendered: str) -> Ids:
        return np.array(self.tokenizer.encode(rendered, add_special_tokens=False, verbose=False), np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens stay, since some models mark their reasoning with them. Unknown ids give no text."""
        given = np.asarray(ids, np.int64)  # the tokenizer would look at a list's items one by one
        text: str = self.tokenizer.decode(
            given[given < self._size], skip_special_tokens=False, clean_up_tokenization_spaces=False
        )
        return text

    def length_over(self, prompt: Prompt, limit: int | None) -> int | None:
        """The prompt's length in tokens if that is more than `limit`."""
        rendered = self.render(prompt)
        sizes = [image.size for image in prompt.images]
        in_images = self.images.most_tokens(sizes) if sizes and self.images else 0
        # A token covers at least a byte, bar a leading space that some tokenizers add, so most need no tokenizing.
        if limit is None or (in_images is not None and 2 * len(rendered.encode()) + in_images <= limit):
            return None
        length = len(self.read(prompt).ids)
        return length if length > limit else None

    def tokenizer_json(self) -> str | None:
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        return None if backend is None else str(backend.to_str())

    def has_vocabulary_of(self, tokenizer_json: Path) -> bool:
        """True where that cannot be told."""
        try:
            own, other = (
                json.loads(text)["model"]["vocab"]
                for text in (self.tokenizer_json() or "", tokenizer_json.read_bytes())
            )
        except (ValueError, KeyError, TypeError):
            return True
        return bool(own == other)

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        for file in self.processor_files:
            shutil.copyfile(file, folder / file.name)
            if (
                self.images
                and self.images.options
                and file.name in ("preprocessor_config.json", "processor_config.json")
            ):
                # The model is to see images as it did in training.
                stored = json.loads(file.read_text(encoding="utf-8"))
                (stored if file.name.startswith("pre") else stored.get("image_processor", {})).update(
                    self.images.options
                )
                (folder / file.name).write_text(json.dumps(stored, indent=2), encoding="utf-8")

    def _apply_template(self, messages: Sequence[Message], tools: Schemas, opens: bool) -> str:
        text: str = self.tokenizer.apply_chat_template(
            list(map(_as_text if self.images is None else _as_parts, messages)),
            chat_template=self._template if isinstance(self._template, str) else None,
            tokenize=False,
            add_generation_prompt=opens,
            **({**self.template_kwargs, "tools": list(tools)} if tools else self.template_kwargs),
        )
        return text

    @cached_property
    def _template(self) -> Any:
        template = (self.images and self.images.processor.chat_template) or self.tokenizer.chat_template
        if not isinstance(template, str):
            return template
        # transformers passes no function to a template, so each call of the clock is replaced by its answer.
        return _CLOCK.sub(lambda call: json.dumps(self.now.strftime(call[2])), template)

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
        return {**message, "content": "".join(part.get("text", "") for part in parts)}
    return message


def _as_parts(message: Message) -> Message:
    """Some vision templates would drop a content that is plain text."""
    if isinstance(text := message.get("content"), str):
        return {**message, "content": [{"type": "text", "text": text}]}
    return message
