"""Carry how a model was prompted into its chat template and stop tokens, which are all that other programs read."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollwright.core.errors import InputError
from rollwright.inputs.prompt_setup import Setup, recorded_settings
from rollwright.models.config import ModelConfig

if TYPE_CHECKING:
    from rollwright.chat.chat import Chat

_QUESTION = {"role": "user", "content": "What is the question?"}
_SYSTEM_INTO_QUESTION = r"""{%- set system_text = messages[0]["content"] %}
{%- if system_text is not string %}{% set system_text = system_text | map(attribute="text") | join("") %}{% endif %}
{%- if messages | length < 2 or messages[1]["role"] != "user" %}
    {%- set messages = [{"role": "user", "content": messages[0]["content"]}] + messages[1:] %}
{%- elif messages[1]["content"] is string %}
    {%- set messages = [{"role": "user", "content": system_text + "\n\n" + messages[1]["content"]}] + messages[2:] %}
{%- else %}
    {%- set question_parts = [{"type": "text", "text": system_text + "\n\n"}] + messages[1]["content"] %}
    {%- set messages = [{"role": "user", "content": question_parts}] + messages[2:] %}
{%- endif %}
"""
"""For a template that takes no system message, this does what `ChatTemplate.render` did in the run."""


@dataclass(frozen=True)
class Prompting:
    """How a model was prompted and stopped in its run."""

    chat: "Chat"
    settings: Mapping[str, Any]
    """The recorded settings by their dotted names, without those in which the run's sources differed."""
    setup: Setup

    @classmethod
    def of(cls, model: ModelConfig, setup: Setup) -> "Prompting":
        from rollwright.chat.loading import load_chat  # imports transformers

        varying = {f"data.{key}" for key in setup.get("by_source", ())}
        settings = {name: value for name, value in recorded_settings(setup).items() if name not in varying}
        own = {name.removeprefix("model."): value for name, value in settings.items() if name.startswith("model.")}
        return cls(load_chat(model.model_copy(update=own)), settings, setup)

    @property
    def system(self) -> str | None:
        return self.settings.get("data.system_prompt") or None

    @property
    def is_plain_text(self) -> bool:
        """Whether the prompts went to the model with no chat template."""
        return not self.chat.template.source or (bool(self.settings.get("data.raw")) and self.system is None)

    @property
    def stop_ids(self) -> frozenset[int]:
        return self.chat.stop_ids.union(self.settings.get("rollout.stop_ids", ()))

    @property
    def stop_texts(self) -> list[str]:
        return [*self.settings.get("rollout.stop", ()), *(() if self.is_plain_text else self.chat.stop)]

    def message(self, role: str, text: str) -> dict[str, Any]:
        """Return a message in the form that the template takes."""
        return {"role": role, "content": [{"type": "text", "text": text}] if self.chat.template.takes_parts else text}

    def save(self, folder: Path, *, fixed: tuple[str, ...] = ()) -> None:
        """Write the tokenizer, the template and the generation config. No caller can change the `fixed` arguments."""
        tokenizer, own = self.chat.tokenizer, self.chat.tokenizer.chat_template
        try:
            self._carrying(fixed).save(folder, self.stop_ids)
        finally:
            tokenizer.chat_template = own
        # The run used none of the base model's sampling settings, and a repetition penalty changes greedy answers.
        file = folder / "generation_config.json"
        kept = {key: value for key, value in json.loads(file.read_bytes()).items() if key.endswith("_token_id")}
        if length := self.settings.get("rollout.max_new_tokens"):
            kept["max_new_tokens"] = length
        file.write_text(json.dumps(kept, indent=2), encoding="utf-8")

    def _carrying(self, fixed: tuple[str, ...]) -> "Chat":
        """Give the tokenizer a template under which a lone question reads as it did in the run."""
        chat = self.chat
        source = chat.processor_template or chat.tokenizer.chat_template
        if not source or not (preamble := "".join(self._preamble(fixed))):
            return chat
        system = [{"role": "system", "content": self.system}] if self.system else []
        trained = chat.template.render([*system, _QUESTION])

        def extended(text: str) -> str:
            return text if text.startswith(preamble) else preamble + text

        template = extended(source) if isinstance(source, str) else {key: extended(source[key]) for key in source}
        chat.tokenizer.chat_template = template
        chat = replace(chat, template_kwargs={}, processor_template=chat.processor_template and template)
        if (exported := chat.template.render([_QUESTION])) != trained:
            raise InputError(f"The exported chat template would give {exported!r}, where the run had {trained!r}.")
        return chat

    def _preamble(self, fixed: tuple[str, ...]) -> Iterator[str]:
        """Yield Jinja that writes nothing, since the newline after a tag is trimmed."""
        for name, value in self.chat.template_kwargs.items():
            if name.isidentifier():  # no template can read another
                assignment = f"{{%- set {name} = {jinja_literal(value)} %}}"
                default = f"{{%- if {name} is not defined or {name} is none %}}{assignment}{{%- endif %}}"
                yield f"{assignment if name in fixed else default}\n"
        if self.system:
            yield '{%- if messages[0]["role"] != "system" %}\n'
            yield f"    {{%- set messages = {jinja_literal([self.message('system', self.system)])} + messages %}}\n"
            yield "{%- endif %}\n"
            if not self.chat.template.takes_system:
                yield _SYSTEM_INTO_QUESTION


def jinja_literal(value: Any) -> str:
    """Write a value of JSON's in the Jinja that both transformers and llama.cpp read, which has no `\\u`.

    Text is cut at each opening bracket, because programs search a template for such as `<think>` and `strftime_now(`.
    """
    if isinstance(value, str):
        escaped = value.translate({ord("\\"): r"\\", ord('"'): r"\"", ord("\n"): r"\n", ord("\r"): r"\r"})
        pieces = [f'"{piece}"' for piece in re.split(r"(?<=[<\[{])|(?=\()", escaped)]
        return pieces[0] if len(pieces) == 1 else f'([{", ".join(pieces)}] | join(""))'
    if isinstance(value, Mapping):
        pairs = ", ".join(f"{jinja_literal(key)}: {jinja_literal(each)}" for key, each in value.items())
        return f"{{ {pairs} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(jinja_literal, value))}]"
    return "none" if value is None else json.dumps(value)
