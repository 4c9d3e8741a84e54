"""Check what a call asks of the model. A rollout's session and `rollwright serve` do so alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollwright.agents.messages import Ask, Refused, read_messages, read_tools
from rollwright.chat.chat import Chat
from rollwright.chat.grammars import reply_grammar
from rollwright.core.errors import InputError
from rollwright.core.prompts import Message, Schemas

UNKNOWN_FORMAT = (
    "The model's chat template writes tool calls in a form that is not known, and its tokenizer has no response "
    "template. Describe the form in model.response_template."
)


@dataclass(frozen=True)
class Conversation:
    """A call's messages and tools, checked and in the form that chat templates take."""

    messages: Sequence[Message]
    tools: Schemas
    begun: Message | None
    """The beginning of the reply, which is not among the messages."""


def read_ask(ask: Ask, chat: Chat) -> Conversation:
    (messages, begun), tools = read_messages(ask.messages), read_tools(ask.tools)
    if tools and chat.template.tool_use.format is None:
        raise Refused(UNKNOWN_FORMAT)
    return Conversation(messages, tools, begun)


def check_limits(ask: Ask) -> None:
    if isinstance(ask.stop, str) or not all(isinstance(each, str) and each for each in ask.stop):
        raise Refused(f"The stop strings must be a list of texts that are not empty, but are {ask.stop!r:.80}.")
    if ask.max_tokens is not None and (not isinstance(ask.max_tokens, int) or ask.max_tokens < 1):
        raise Refused(f"The most tokens must be a whole number above 0, but is {ask.max_tokens!r:.80}.")


def callable_tools(ask: Ask, conversation: Conversation) -> Schemas:
    """Return those of the tools that the reply may call."""
    if isinstance(ask.must_call, str):
        return [tool for tool in conversation.tools if tool["function"]["name"] == ask.must_call]
    return () if ask.max_calls == 0 else conversation.tools


def grammar_for(ask: Ask, conversation: Conversation, chat: Chat, before: str) -> str | None:
    """Return the grammar of the reply, if it is bound to one. `before` is the text that the model goes on from."""
    is_forced, tools = ask.must_call is not False, callable_tools(ask, conversation)
    if ask.schema is None and not is_forced:
        return None
    if conversation.begun and conversation.begun["content"]:
        raise Refused("A begun reply cannot be combined with a JSON schema or a forced tool call. Leave one out.")
    if is_forced and not tools:
        wanted = "a tool" if ask.must_call is True else f"the tool {ask.must_call!r:.80}"
        offered = ", ".join(tool["function"]["name"] for tool in conversation.tools) or "none"
        raise Refused(f"tool_choice asks for {wanted}, and the request's tools are: {offered:.300}.")
    try:
        return reply_grammar(chat, before, None if is_forced else ask.schema, tools, one_call=ask.max_calls == 1)
    except InputError as error:
        raise Refused(str(error)) from None
