"""Turn messages into text with a model's chat template, in whichever form of messages that template takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any

from rollwright.chat.thinking import Thinking, reasoning_format
from rollwright.chat.tool_use import ToolUse, parts_of
from rollwright.chat.turn_markers import TurnMarkers
from rollwright.core.errors import InputError
from rollwright.core.prompts import Message, Schemas
from rollwright.core.reasoning import ReasoningFormat


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: Any
    source: str | Mapping[str, str] | None
    """Jinja text, several such texts by name, or None if the model has no template."""
    options: Mapping[str, Any]
    takes_images: bool
    end_texts: Sequence[str]
    """The texts of the stop tokens."""
    response_template: Mapping[str, Any] | None
    """How the model writes reasoning and tool calls, if the user or the tokenizer says so."""

    def render(self, messages: Sequence[Message], tools: Schemas = (), *, opens: bool = True) -> str:
        """With `opens`, the text ends in the generation prompt, where the assistant is to write."""
        if not self.source:
            raise InputError(
                "The model has no chat template, so it cannot take messages, images or tools. Supply one with "
                "model.chat_template: Jinja text, a file of it, or the name of a model that has one."
            )
        if self.takes_images and not self.takes_parts and any(map(has_image, messages)):
            raise InputError("The chat template has no place for an image. Set model.chat_template to one that has.")
        try:
            if tools or any(each["role"] == "tool" or each.get("tool_calls") for each in messages):
                messages, tools = self.tool_use.adapt(messages, tools)
            if any(each["role"] == "system" for each in messages[1:]) and not self.takes_later_system:
                messages = _without_later_system(messages)
            if messages[0]["role"] == "system" and not self.takes_system:
                messages = _with_system_in_question(messages)
            return self._apply(messages, tools, opens, self.takes_parts, self.options)
        except Exception as error:  # a template can raise anything
            raise InputError(f"The model's chat template refuses this prompt: {error}") from error

    def with_whole_replies(self, messages: Sequence[Message]) -> list[Message]:
        """Join a begun reply and the message that goes on from it, if the template would refuse the two."""
        whole: list[Message] = []
        for each in messages:
            goes_on = whole and whole[-1]["role"] == each["role"] == "assistant" and not whole[-1].get("tool_calls")
            if goes_on and not self.takes_two_replies:
                whole[-1] = {**each, "content": text_of(whole[-1]) + text_of(each)}
            else:
                whole.append(each)
        return whole

    @cached_property
    def markers(self) -> TurnMarkers:
        return TurnMarkers.of(self._probe, self.reasoning)

    @cached_property
    def tool_use(self) -> ToolUse:
        return ToolUse.of(self._probe, self.end_texts, self.response_template, self.reasoning)

    @cached_property
    def reasoning(self) -> ReasoningFormat:
        """How the model marks its reasoning. One with no template shows that by its added tokens."""
        return reasoning_format(self.response_template, str(self.source or " ".join(self.tokenizer.get_added_vocab())))

    @cached_property
    def thinking(self) -> Thinking | None:
        """None unless the model thinks under the run's options."""
        return Thinking.of(self._probe, self.options, str(self.source), self.reasoning) if self.source else None

    @cached_property
    def takes_system(self) -> bool:
        """Whether it shows a system message. Some templates refuse one, and some leave it out."""
        question = {"role": "user", "content": "probetext"}
        return "probesystem" in self._probe({"role": "system", "content": "probesystem"}, question)

    @cached_property
    def takes_later_system(self) -> bool:
        """Whether it shows a system message that is not the first message."""
        question, answer = {"role": "user", "content": "probetext"}, {"role": "assistant", "content": "probeanswer"}
        return "probesystem" in self._probe(question, answer, {"role": "system", "content": "probesystem"}, question)

    @cached_property
    def takes_two_replies(self) -> bool:
        """Whether one message of the assistant may follow another."""
        question, answer = {"role": "user", "content": "probetext"}, {"role": "assistant", "content": "probeanswer"}
        return bool(self._probe(question, answer, answer, question))

    @cached_property
    def takes_parts(self) -> bool:
        """A vision model's template takes content parts and a text model's plain text, unless it shows otherwise."""
        for as_parts in (self.takes_images, not self.takes_images):
            text = self._probe({"role": "user", "content": "probetext"}, as_parts=as_parts)
            if "probetext" in text and "'probetext'" not in text:
                return as_parts
        return self.takes_images

    def _probe(
        self,
        *messages: Message,
        tools: Schemas = (),
        opens: bool = True,
        as_parts: bool | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> str:
        """Render sample messages, to see what the template makes of them. The text is empty if it refuses them."""
        as_parts = self.takes_parts if as_parts is None else as_parts
        try:
            return self._apply(messages, tools, opens, as_parts, options or self.options)
        except Exception:  # a template can raise anything
            return ""

    def _apply(
        self, messages: Sequence[Message], tools: Schemas, opens: bool, as_parts: bool, options: Mapping[str, Any]
    ) -> str:
        text: str = self.tokenizer.apply_chat_template(
            [_with_content_as(_with_thinking(message), as_parts) for message in messages],
            chat_template=self.source if isinstance(self.source, str) else None,
            tokenize=False,
            add_generation_prompt=opens,
            **({**options, "tools": list(tools)} if tools else options),
        )
        return text


def text_of(message: Message) -> str:
    """Return a message's text, whether its content is a string or a list of parts."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def has_image(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any("text" not in part for part in content)


def _with_system_in_question(messages: Sequence[Message]) -> list[Message]:
    system, *rest = messages
    question = rest.pop(0) if rest and rest[0]["role"] == "user" else {}
    content = [*parts_of(system, "\n\n" if question else ""), *parts_of(question, "")]
    return [{**question, "role": "user", "content": content}, *rest]


def _without_later_system(messages: Sequence[Message]) -> list[Message]:
    """Join the system messages at the start. A later one stays in its place, as part of a message of the user's."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    plain = [_joined("system", leading)] if leading else []
    for _, run in groupby(messages[len(leading) :], key=lambda message: message["role"] in ("system", "user")):
        neighbours = list(run)  # they become one message, since some templates demand that the roles alternate
        plain += [_joined("user", neighbours)] if any(each["role"] == "system" for each in neighbours) else neighbours
    return plain


def _joined(role: str, messages: Sequence[Message]) -> Message:
    parts = [part for each in messages[:-1] for part in parts_of(each, "\n\n")]
    return {"role": role, "content": [*parts, *parts_of(messages[-1], "")]}


def _with_thinking(message: Message) -> Message:
    """Copy the reasoning to `thinking` for gpt-oss's template, which refuses it beside both text and calls."""
    if not message.get("reasoning_content") or (message.get("content") and message.get("tool_calls")):
        return message
    return {"thinking": message["reasoning_content"], **message}


def _with_content_as(message: Message, parts: bool) -> Message:
    """Some vision templates drop a content that is a string, and most others print a list of parts as Python code."""
    content = message.get("content")
    if parts and isinstance(content, str):
        return {**message, "content": [{"type": "text", "text": content}]}
    if not parts and isinstance(content, list):
        return {**message, "content": text_of(message)}
    return message
