"""Spell a given reply as the model would have to write it, from the end of the prompt to the end of its turn."""

from collections.abc import Sequence

import numpy as np

from rollwright.chat.chat import Chat
from rollwright.chat.template import text_of
from rollwright.core.errors import InputError
from rollwright.core.prompts import Message, Schemas
from rollwright.core.reasoning import THINK_TAGS
from rollwright.core.requests import Ids

_ANCHOR_CHARS = 32
_PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}response"


def reply_text(chat: Chat, prompt: str, before: Sequence[Message], reply: Message, tools: Schemas) -> str:
    """`prompt` is the text that the template made of the messages `before`."""
    form, is_open = chat.reasoning_after(prompt)
    text = _without_end(chat, text_of(reply))
    if form != THINK_TAGS and THINK_TAGS.has_reasoning(text):  # the model has markers of its own
        reasoning, text = THINK_TAGS.split(text)
        reply = {**reply, "reasoning_content": reasoning}
    if form.closes_in(text) and not form.has_reasoning(text):  # JSON, which a template would cut at the marker
        return reply_text(chat, prompt, before, {**reply, "content": _PLACEHOLDER}, tools).replace(_PLACEHOLDER, text)
    if not reply.get("tool_calls") and form.closes_in(text):  # templates drop or refuse reasoning within the content
        written = text
    else:
        written = _as_template_writes(chat, prompt, [*before, {**reply, "content": text}], tools)
    if form.closes_in(written) and form.closes_in(chat.template.markers.generation_prefix):
        if form.split(written)[0]:
            raise InputError("The response has reasoning, but thinking is off. See model.chat_template_kwargs.")
        written = form.split(written)[1]
    if is_open and form.closes_in(written):
        written = _after_opening(written, form.opening_at_end(prompt).strip())
    elif is_open and form == THINK_TAGS:
        written = f"{reply.get('reasoning_content', '').strip()}\n</think>\n\n{written.lstrip()}"
    elif is_open:
        raise InputError("The chat template opens the model's reasoning, and the response does not close it.")
    return _with_end(chat, written, end_of_turn(chat))


def continuation_text(chat: Chat, prompt: str, reply: Message) -> str:
    """Spell the reply to a prompt that the template did not end: plain text, a rendered one, or a begun turn."""
    if reply.get("tool_calls"):
        raise InputError("A tool call can follow only a prompt that the chat template renders.")
    is_turn = chat.template.markers.last_turn(prompt) is not None
    return _without_end(chat, text_of(reply)) + (end_of_turn(chat) if is_turn else _end_of_text(chat))


def end_of_turn(chat: Chat) -> str:
    return _with_end(chat, chat.template.markers.end_of_turn, None) or _end_of_text(chat)


def encode_after(chat: Chat, prompt: str, text: str) -> Ids:
    """Some tokenizers put a space before a text that stands alone, so it is read after the prompt's end."""
    tail = prompt[-_ANCHOR_CHARS:]
    lead, joined = chat.encode(tail), chat.encode(tail + text)
    return joined[len(lead) :] if np.array_equal(joined[: len(lead)], lead) else chat.encode(text)


def _as_template_writes(chat: Chat, prompt: str, messages: Sequence[Message], tools: Schemas) -> str:
    """A template may rewrite the earlier messages once there is a reply. The turn is then found by its header."""
    prefix = chat.template.markers.generation_prefix
    header, finished = prompt.removesuffix(prefix), chat.render_messages(messages, tools, opens=False)
    if finished.startswith(header):
        turn = finished[len(header) :]
    elif (anchor := header[-_ANCHOR_CHARS:]) in finished:
        turn = finished.rpartition(anchor)[2]
    else:
        raise InputError("The chat template writes the assistant's turn in another way than it prompts for one.")
    return turn.removeprefix(prefix) if prompt.endswith(prefix) else turn


def _after_opening(written: str, marker: str) -> str:
    stripped = written.lstrip()
    return stripped.removeprefix(marker).lstrip("\n") if marker and stripped.startswith(marker) else written


def _ends(chat: Chat) -> list[str]:
    return [*chat.end_texts.values(), *chat.stop]


def _without_end(chat: Chat, text: str) -> str:
    """Data that was prepared for another trainer may have the end of turn in it already."""
    for end in _ends(chat):
        text = text.rstrip().removesuffix(end) if text.rstrip().endswith(end) else text
    if inside := next((end for end in _ends(chat) if end in text), None):
        raise InputError(f"The response holds {inside!r}, at which the model would stop.")
    return text


def _with_end(chat: Chat, text: str, otherwise: str | None) -> str:
    """Cut the text after the first thing that stops the model. If it has none, add `otherwise`, or give nothing."""
    places = [text.index(end) + len(end) for end in _ends(chat) if end in text]
    if places:
        return text[: min(places)]
    return "" if otherwise is None else text + otherwise


def _end_of_text(chat: Chat) -> str:
    if not chat.end_texts:
        raise InputError("The model has no token that ends a text, so it could not learn to stop.")
    return chat.end_texts.get(chat.tokenizer.eos_token_id) or chat.end_texts[min(chat.end_texts)]
