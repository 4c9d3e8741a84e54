"""Between prompts and token ids: the chat template, the tokenizer and the image processor."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.chat.export import save_generation_config, save_processor_file
from rollwright.chat.images import ImageReader, sample_image
from rollwright.chat.message_content import first_question, has_image, text_of, with_parts, with_text
from rollwright.chat.rendered import RenderedText
from rollwright.chat.tool_use import ToolUse
from rollwright.chat.turn_markers import TurnMarkers
from rollwright.core.errors import InputError
from rollwright.core.types import Ids, Message, Picture, Prompt, Schemas, Segment, as_messages

MAX_UNLIMITED_PROMPT = 1_000_000
"""The most tokens in a prompt where neither the model nor the config sets a limit."""

_PIECE = 32_768
"""In characters."""
_SLACK = 128
"""Tokens that a cut is allowed to add. It splits one word or one special token, which adds a few dozen at most."""


class AtLeast(int):
    """A lower bound on a count. It says so wherever it is formatted, so that a message stays true."""

    def __format__(self, spec: str) -> str:
        return f"at least {int(self):{spec}}"


def proven_over(text: str, limit: int, count_tokens: Callable[[str], int]) -> AtLeast | None:
    """A lower bound on the text's tokens, if one above `limit` is found piece by piece.

    None says nothing: the text is short, or near enough to the limit that tokenizing it whole is affordable.
    """
    if len(text) <= _PIECE:
        return None
    fewest = 0
    for start in range(0, len(text), _PIECE):
        fewest += max(0, count_tokens(text[start : start + _PIECE]) - _SLACK)
        if fewest > limit:
            return AtLeast(fewest)
    return None


_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_IMAGE_MARK = re.compile("<image>|<IMG_CONTEXT>")
_BEFORE, _AFTER = "probebefore", "probeafter"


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
    stop: tuple[str, ...] = ()
    """The text that ends the template's turns, where no token does."""
    generation: Mapping[str, Any] = field(default_factory=dict)
    """The model's generation_config.json."""

    def render(self, prompt: Prompt) -> str:
        """The text that the model reads, with one BOS token where the model wants one."""
        if prompt.images and self.images is None:
            raise InputError(
                f"{prompt.id} has an image, but the model takes none. Choose a vision model, or take the images out. "
                'data.image_key = "" ignores a column of them, though not those that stand in the messages.'
            )
        content = prompt.turns or prompt.content
        try:
            if isinstance(content, str) and self.raw:
                return self.with_bos(content)
            if self.is_rendered(prompt):
                return self._as_it_is(prompt)
            if isinstance(content, str) and not self._template:
                return self.with_bos(content)
            messages = as_messages(content)
            if messages[-1]["role"] == "assistant":
                return self._continued(messages, prompt.tools)
            return self.render_messages(messages, prompt.tools)
        except InputError as error:
            raise InputError(f"{prompt.id}: {error}") from error

    def is_rendered(self, prompt: Prompt) -> bool:
        """Whether a chat template has already been applied to it. `render` passes such a prompt on, or refuses it."""
        forms = (prompt.content, prompt.turns) if prompt.turns else (prompt.content,)
        return any(self._rendered.matches(first_question(as_messages(form))) for form in forms)

    def describe(self, prompt: Prompt) -> Iterator[str]:
        """Lines for the start of a run, on what is unusual in how the model reads this prompt or ends its turn."""
        if self.is_rendered(prompt):
            yield "already rendered by a chat template, so it goes in as it is"
        elif as_messages(prompt.turns or prompt.content)[-1]["role"] == "assistant":
            yield "the model goes on from the assistant's begun turn, whose tokens are not trained"
        for text in self.stop:
            yield f"a turn ends at the text {text!r}, which is no token: give it to `generate` in stop_strings"

    def starts_in_reasoning(self, rendered: str) -> bool:
        """Whether what the model writes after this text is reasoning, up to a `</think>`."""
        return self._rendered.ends_in_reasoning(rendered)

    def stop_after(self, rendered: str) -> tuple[str, ...]:
        """The texts that end a response to this one. Plain text that opens no turn has none."""
        return self.stop if self.stop and self.markers.last_turn(rendered) is not None else ()

    def require_end_token(self) -> None:
        """An agent's next turn is joined to the last at the token that ended it, so there must be one."""
        if self.stop:
            raise InputError(
                f"The chat template ends the assistant's turn with {self.stop[0]!r}, which is not one of the model's "
                "tokens, and an agent needs one. Set model.chat_template to one that ends it with {{ eos_token }}."
            )

    def render_messages(self, messages: Sequence[Message], tools: Schemas = (), *, opens: bool = True) -> str:
        """`opens`: up to where the assistant is to write."""
        if not self._template:
            raise InputError(
                "The model has no chat template, so it cannot take messages, images or tools. Supply one with "
                "model.chat_template: Jinja text, a file of it, or the name of a model that has one."
            )
        if self._rendered.matches(first_question(messages)):
            raise InputError(
                "The user's message is already rendered by a chat template, and would be wrapped in a second turn. "
                "Give the prompts as plain questions or messages. An agent passes rendered text to policy.complete."
            )
        if self.images and not self._takes_parts and any(map(has_image, messages)):
            raise InputError("The chat template has no place for an image. Set model.chat_template to one that has.")
        try:
            if tools or any(each["role"] == "tool" or each.get("tool_calls") for each in messages):
                messages, tools = self.tool_use.adapt(messages, tools)
            return self._apply_template(messages, tools, opens)
        except Exception as error:  # a template can raise anything
            raise InputError(f"The model's chat template refuses this prompt: {error}") from error

    def with_bos(self, text: str) -> str:
        return text if text.startswith(self._bos) else self._bos + text

    @property
    def has_template(self) -> bool:
        return bool(self._template)

    @cached_property
    def markers(self) -> TurnMarkers:
        return TurnMarkers.of(lambda messages, opens: self._apply_template(messages, (), opens))

    @property
    def template_fingerprint(self) -> str:
        """The same wherever the template came from."""
        source = json.dumps(self.tokenizer.chat_template, sort_keys=True)
        return f"the template with the hash {hashlib.sha256(source.encode()).hexdigest()[:12]}"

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
        """The prompt's length in tokens if that is more than `limit`. For a very long one it is an `AtLeast`."""
        if limit is None:
            if length := self.length_over(prompt, MAX_UNLIMITED_PROMPT):
                raise InputError(
                    f"The prompt at {prompt.id} has {length:,} tokens, and the limit is {MAX_UNLIMITED_PROMPT:,} where "
                    "the model states none. Shorten it, or set data.max_prompt_tokens to leave long prompts out."
                )
            return None
        rendered = self.render(prompt)
        sizes = [image.size for image in prompt.images]
        in_images = self.images.most_tokens(sizes) if sizes and self.images else 0
        # A token covers at least a byte, bar a leading space that some tokenizers add, so most need no tokenizing.
        if in_images is not None and 2 * len(rendered.encode()) + in_images <= limit:
            return None
        length = self.proven_over(rendered, limit) or len(self.read(prompt).ids)
        return length if length > limit else None

    def proven_over(self, rendered: str, limit: int) -> AtLeast | None:
        """A lower bound on a long text's tokens that exceeds `limit`, found without tokenizing all of the text."""
        return proven_over(rendered, limit, lambda piece: len(self.encode(piece)))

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

    def save(self, folder: Path, stop_ids: Collection[int] = ()) -> None:
        """Call it after the weights are written. `generate` then stops at the turn's end, and at `stop_ids`."""
        self.tokenizer.save_pretrained(folder)
        save_generation_config(folder, self.generation, self.stop_ids.union(stop_ids))
        if self.images is not None:
            for file in self.processor_files:
                save_processor_file(folder, file, self.images)

    def _as_it_is(self, prompt: Prompt) -> str:
        """The text of a rendered prompt. Nothing can be added to it but its BOS and the marks of its images."""
        given, shown = as_messages(prompt.content), as_messages(prompt.turns or prompt.content)
        text = first_question(shown)
        is_templated = self._rendered.matches(original := first_question(given)) and _differ(original, text)
        if len(shown) > 1 or is_templated:
            added = "data.template" if is_templated else "data.system_prompt or another message"
            raise InputError(
                f"The prompt is already rendered by a chat template, so {added} has no place in it. "
                "Write that into the rendered text, or give the prompt as a plain question or as messages."
            )
        if not self.raw:
            self._rendered.require_usable(text)
        if unseen := [name for tool in prompt.tools if (name := tool["function"]["name"]) not in text]:
            raise InputError(
                f"The prompt is already rendered by a chat template, and does not show the tool {unseen[0]!r}. "
                "Give the prompt as a plain question or as messages."
            )
        return self._with_one_bos(self._with_image_marks(shown[0], len(prompt.images)) if prompt.images else text)

    def _with_one_bos(self, text: str) -> str:
        """The model wants one if its tokenizer or its template writes one."""
        if not (bos := self.tokenizer.bos_token):
            return text
        rest = re.sub(rf"\A(?:\s*{re.escape(bos)})+", "", text)
        is_wanted = rest != text or self._bos or self.markers.starts[0].startswith(bos)
        return f"{bos}{rest}" if is_wanted else text

    def _with_image_marks(self, message: Message, images: int) -> str:
        """A rendered text that lacks the template's own marks gets them where the row has placed its images."""
        sample = [{"type": "text", "text": _BEFORE}, {"type": "image"}, {"type": "text", "text": _AFTER}]
        rendered = self.render_messages([{"role": "user", "content": sample}])
        mark = rendered.partition(_BEFORE)[2].partition(_AFTER)[0].strip()
        for text in (text_of(message), "".join(part.get("text", mark) for part in message["content"])):
            if mark and text.count(mark) == images and self._rendered.matches(text):
                return text
        raise InputError(
            "The prompt is already rendered by a chat template, and does not mark the place of each of its images. "
            "Put <image> where each belongs, or give the prompt as messages."
        )

    def _continued(self, messages: Sequence[Message], tools: Schemas) -> str:
        """The text of messages whose last is the beginning of the assistant's turn."""
        *earlier, last = messages
        begun = text_of(last)
        if has_image(last) or any(last.get(key) for key in ("tool_calls", "reasoning_content", "thinking")):
            raise InputError(
                "The model can go on only from the text of the assistant's last message, but that has an image, a "
                "tool call or separate reasoning. Write reasoning into its content, after <think>."
            )
        prompt = self.render_messages(earlier, tools)
        if any(end in begun for end in (*self.stop, *(self.decode([token]) for token in self.stop_ids)) if end):
            raise InputError("The assistant's last message holds the end of its turn, so nothing is left to write.")
        return self.markers.continued(prompt, begun)

    def _apply_template(
        self, messages: Sequence[Message], tools: Schemas, opens: bool, *, as_parts: bool | None = None
    ) -> str:
        as_parts = self._takes_parts if as_parts is None else as_parts
        text: str = self.tokenizer.apply_chat_template(
            list(map(with_parts if as_parts else with_text, messages)),
            chat_template=self._template if isinstance(self._template, str) else None,
            tokenize=False,
            add_generation_prompt=opens,
            **({**self.template_kwargs, "tools": list(tools)} if tools else self.template_kwargs),
        )
        return text

    @cached_property
    def _takes_parts(self) -> bool:
        """A vision model's template takes content parts and a text model's plain text, unless it shows otherwise."""

        def shows_text(as_parts: bool) -> bool:
            try:
                text = self._apply_template([{"role": "user", "content": _BEFORE}], (), True, as_parts=as_parts)
            except Exception:  # a template can raise anything
                return False
            return _BEFORE in text and repr(_BEFORE) not in text

        usual = self.images is not None
        return usual if shows_text(usual) or not shows_text(not usual) else not usual

    @cached_property
    def _rendered(self) -> RenderedText:
        markers = self.markers if self._template else None
        bos = self.tokenizer.bos_token or ""
        return RenderedText(markers, bos, self.tokenizer.get_added_vocab(), str(self._template or ""))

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


def _differ(first: str, second: str) -> bool:
    """In more than the marks that a row's images have taken the place of."""
    return first != second and _IMAGE_MARK.sub("", first) != _IMAGE_MARK.sub("", second)
