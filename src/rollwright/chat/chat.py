"""Turn a prompt into token ids, and token ids into text, with a model's template, tokenizer and image processor."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.chat.export import save_generation_config, save_processor_files
from rollwright.chat.images import ImageReader, sample_image
from rollwright.chat.rendered import RenderedText
from rollwright.chat.template import ChatTemplate, has_image, text_of
from rollwright.chat.thinking import REASONING_FIELDS
from rollwright.core.errors import InputError
from rollwright.core.prompts import Message, Picture, Prompt, Schemas, as_messages
from rollwright.core.reasoning import ReasoningFormat
from rollwright.core.requests import Ids
from rollwright.core.types import Segment

MAX_UNLIMITED_PROMPT = 1_000_000
"""The most tokens in a prompt where neither the model nor the config sets a limit."""
_PIECE_CHARS = 32_768
_TOKENS_PER_CUT = 128
"""Cutting a text splits one word or one special token, which adds far fewer tokens than this."""
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class AtLeast(int):
    """A lower bound on a count. It says so wherever it is formatted, so that a message stays true."""

    def __format__(self, spec: str) -> str:
        return f"at least {int(self):{spec}}"


@dataclass(frozen=True)
class Chat:
    """A model's tokenizer, chat template, stop tokens and image processor. `loading.load_chat` makes one."""

    tokenizer: Any
    template_kwargs: Mapping[str, Any]
    raw: bool
    """Plain text goes to the model as it is, even where there is a template."""
    stop_ids: frozenset[int]
    context: int | None
    """The most tokens that the model can hold, if it has a limit."""
    images: ImageReader | None = None
    processor_template: str | Mapping[str, str] | None = None
    """A vision model's processor may have a template of its own, which then counts and not the tokenizer's."""
    processor_files: Sequence[Path] = ()
    response_template: Mapping[str, Any] | None = None
    now: datetime = field(default_factory=datetime.now)
    """For templates that tell the model the date. It stands still, so that a resumed run reads the same prompts."""
    stop: tuple[str, ...] = ()
    """The text that ends the template's turns, where no token does."""
    generation: Mapping[str, Any] = field(default_factory=dict)
    """The model's generation_config.json."""

    def read(self, prompt: Prompt, rendered: str | None = None) -> Segment:
        """Return the prompt as the model's context, with its images' tokens and pixels. `rendered` is its text."""
        rendered = self.render(prompt) if rendered is None else rendered
        try:
            return self.read_text(rendered, prompt.images)
        except InputError as error:
            raise InputError(f"{prompt.id}: {error}") from error

    def read_text(self, rendered: str, images: Sequence[Picture] = ()) -> Segment:
        if not images:
            return Segment.of_context(self.encode(rendered))
        if self.images is None:
            raise InputError("The messages hold an image, but the model takes none.")
        try:
            return self.images.encode(rendered, [image.read() for image in images])
        except InputError:
            raise
        except Exception as error:  # from the file system, Pillow or the processor
            raise InputError(f"The model cannot take these images: {error!r}") from error

    def read_sample_image(self) -> Segment:
        turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}]
        return self.read(Prompt("a test image", turns, images=(sample_image(),)))

    def render(self, prompt: Prompt) -> str:
        """Return the text that the model reads, with one BOS token where the model wants one."""
        if prompt.images and self.images is None:
            raise InputError(
                f"{prompt.id} has an image, but the model takes none. Choose a vision model, or take the images out. "
                'data.image_key = "" ignores a column of them, though not those that stand in the messages.'
            )
        content = prompt.turns or prompt.content
        try:
            if isinstance(content, str) and self.raw:
                return self.with_bos(content)
            if self._rendered.is_in(prompt.content, content):
                return self._rendered.pass_on(prompt, raw=self.raw, adds_bos=bool(self._bos))
            if isinstance(content, str) and not self.template.source:
                return self.with_bos(content)
            messages = as_messages(content)
            if messages[-1]["role"] == "assistant":
                return self.continued(self.template.render(messages[:-1], prompt.tools), messages[-1])
            return self.template.render(messages, prompt.tools)
        except InputError as error:
            raise InputError(f"{prompt.id}: {error}") from error

    def render_messages(self, messages: Sequence[Message], tools: Schemas = (), *, opens: bool = True) -> str:
        """Render an agent's messages. With `opens`, the text ends where the assistant is to write."""
        if self.template.source and self._rendered.is_in(messages):
            raise InputError(
                "The user's message is already rendered by a chat template, and would be wrapped in a second turn. "
                "Give the prompts as plain questions or messages. An agent passes rendered text to policy.complete."
            )
        return self.template.render(messages, tools, opens=opens)

    def with_bos(self, text: str) -> str:
        return text if text.startswith(self._bos) else self._bos + text

    def encode(self, rendered: str) -> Ids:
        return np.array(self.tokenizer.encode(rendered, add_special_tokens=False, verbose=False), np.int32)

    def decode(self, ids: Sequence[int] | Ids) -> str:
        """Special tokens stay, since some models mark their reasoning with them. Unknown ids give no text.

        Any thread may call it.
        """
        given = np.asarray(ids, np.int64)  # the tokenizer would look at a list's items one by one
        known = given[given < self._vocabulary_size]
        return str(self.tokenizer.decode(known, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def decode_batch(self, batch: Sequence[Ids]) -> list[str]:
        """Do as `decode` does for each, and where the tokenizer can, let other threads run meanwhile."""
        if not self._decodes_in_rust:
            return [self.decode(ids) for ids in batch]
        lists = [ids.tolist() for ids in batch]  # it passes over unknown ids
        return list(self.tokenizer.backend_tokenizer.decode_batch(lists, skip_special_tokens=False))

    def describe(self, prompt: Prompt) -> Iterator[str]:
        """Yield lines for the start of a run, on what is unusual in how the model reads this prompt or ends a turn."""
        content = prompt.turns or prompt.content
        if self._rendered.is_in(prompt.content, content):
            yield "already rendered by a chat template, so it goes in as it is"
        elif as_messages(content)[-1]["role"] == "assistant":
            yield "the model goes on from the assistant's begun turn, whose tokens are not trained"
        for text in self.stop:
            yield f"a turn ends at the text {text!r}, which is no token: give it to `generate` in stop_strings"

    def reasoning_after(self, rendered: str) -> tuple[ReasoningFormat, bool]:
        """Return the format of the reasoning in a response to this text, and whether the text has opened it."""
        opened = self._rendered.open_reasoning(rendered)
        return opened or self.template.reasoning, opened is not None

    def lets_think(self, prompt: Prompt) -> bool:
        """Whether the prompt leaves room to think. Plain text does not, nor does a turn whose answer is begun."""
        rendered = self.render(prompt)
        turn = self.template.markers.last_turn(rendered)
        return self.reasoning_after(rendered)[1] or (turn is not None and not turn.strip())

    def stop_after(self, rendered: str) -> tuple[str, ...]:
        """Return the texts that end a response to this one. Plain text that opens no turn has none."""
        return self.stop if self.stop and self.template.markers.last_turn(rendered) is not None else ()

    def require_end_token(self) -> None:
        """An agent's next turn is joined to the last at the token that ended it, so there must be one."""
        if self.stop:
            raise InputError(
                f"The chat template ends the assistant's turn with {self.stop[0]!r}, which is not one of the model's "
                "tokens, and an agent needs one. Set model.chat_template to one that ends it with {{ eos_token }}."
            )

    def length_over(self, prompt: Prompt, limit: int | None) -> int | None:
        """Return the prompt's length in tokens if that is more than `limit`. A very long one gives an `AtLeast`."""
        most, rendered = MAX_UNLIMITED_PROMPT if limit is None else limit, self.render(prompt)
        in_images = self.images.most_tokens(prompt.images) if prompt.images and self.images else 0
        # A token covers at least a byte, bar a leading space that some tokenizers add, so most need no tokenizing.
        if in_images is not None and 2 * len(rendered.encode()) + in_images <= most:
            return None
        length = self.proven_over(rendered, most) or len(self.read(prompt, rendered).ids)
        if length > most and limit is None:
            raise InputError(
                f"The prompt at {prompt.id} has {length:,} tokens, and the limit is {most:,} where the model states "
                "none. Shorten it, or set data.max_prompt_tokens to leave long prompts out."
            )
        return length if length > most else None

    def proven_over(self, text: str, limit: int) -> AtLeast | None:
        """Tokenize a long text piece by piece, and stop as soon as it is sure to have more than `limit` tokens.

        None proves nothing: the text is short, or so near to the limit that tokenizing it whole is affordable.
        """
        if len(text) <= _PIECE_CHARS:
            return None
        fewest = 0
        for start in range(0, len(text), _PIECE_CHARS):
            fewest += max(0, len(self.encode(text[start : start + _PIECE_CHARS])) - _TOKENS_PER_CUT)
            if fewest > limit:
                return AtLeast(fewest)
        return None

    def tokenizer_json(self) -> str | None:
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        return None if backend is None else str(backend.to_str())

    def has_vocabulary_of(self, tokenizer_json: Path) -> bool:
        """Whether that file has this tokenizer's vocabulary. True also where either cannot be read."""
        try:
            own, other = json.loads(self.tokenizer_json() or ""), json.loads(tokenizer_json.read_bytes())
            return bool(own["model"]["vocab"] == other["model"]["vocab"])
        except (ValueError, KeyError, TypeError):
            return True

    def save(self, folder: Path, stop_ids: Collection[int] = ()) -> None:
        """Write its files beside saved weights. `generate` then stops at the turn's end, and at `stop_ids`."""
        self.tokenizer.save_pretrained(folder)
        save_generation_config(folder, self.generation, self.stop_ids.union(stop_ids))
        if self.images is not None:
            template = self.processor_template or self.tokenizer.chat_template
            save_processor_files(folder, self.processor_files, self.images.options, template)

    @cached_property
    def template(self) -> ChatTemplate:
        source = self.processor_template or self.tokenizer.chat_template
        if isinstance(source, str):  # transformers passes no function to a template, so the clock's answers go in
            source = _CLOCK.sub(lambda call: json.dumps(self.now.strftime(call[2])), source)
        responses = self.response_template or getattr(self.tokenizer, "response_template", None)
        ends = list(self.end_texts.values())
        return ChatTemplate(self.tokenizer, source, self.template_kwargs, self.images is not None, ends, responses)

    @property
    def template_fingerprint(self) -> str:
        """A hash of the template's text, which is the same wherever that came from."""
        source = json.dumps(self.tokenizer.chat_template, sort_keys=True)
        return f"the template with the hash {hashlib.sha256(source.encode()).hexdigest()[:12]}"

    @cached_property
    def end_texts(self) -> dict[int, str]:
        """The text of each stop token that has one."""
        return {token: text for token in self.stop_ids if (text := self.decode([token]))}

    @cached_property
    def added_tokens(self) -> Mapping[str, int]:
        return dict(self.tokenizer.get_added_vocab())

    def continued(self, prompt: str, last: Message) -> str:
        """Add a message that begins the assistant's turn to a text that ends in the generation prompt."""
        if has_image(last) or any(last.get(key) for key in ("tool_calls", *REASONING_FIELDS)):
            raise InputError(
                "The model can go on only from the text of the assistant's last message, but that has an image, a "
                "tool call or separate reasoning. Write reasoning into its content, after the model's own marker, "
                "such as <think>."
            )
        begun = text_of(last)
        if any(end in begun for end in (*self.stop, *self.end_texts.values())):
            raise InputError("The assistant's last message holds the end of its turn, so nothing is left to write.")
        return self.template.markers.continued(prompt, begun)

    @cached_property
    def _rendered(self) -> RenderedText:
        return RenderedText(self.template)

    @cached_property
    def _bos(self) -> str:
        """The BOS token if the tokenizer begins a text with it, and otherwise nothing."""
        adds_bos = self.tokenizer.encode("a")[:1] == [self.tokenizer.bos_token_id]
        return str(self.tokenizer.bos_token) if adds_bos else ""

    @cached_property
    def _decodes_in_rust(self) -> bool:
        """Whether `decode_batch` may call the Rust tokenizer directly, without the GIL.

        Not for a vision model: its processor may change the padding, which fails while another thread is decoding.
        """
        from transformers import TokenizersBackend

        own = type(self.tokenizer)
        is_plain = all(getattr(own, name, None) is getattr(TokenizersBackend, name) for name in ("decode", "_decode"))
        return is_plain and self.images is None

    @cached_property
    def _vocabulary_size(self) -> int:
        return int(max(self.tokenizer.get_vocab().values())) + 1
