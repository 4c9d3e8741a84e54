"""Answer conversations with a model, prompted as the run's evaluation prompts it."""

import secrets
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rollwright.agents.asking import callable_tools, check_limits, grammar_for, read_ask
from rollwright.agents.messages import Ask, LimitReached, Refused, Reply, digest
from rollwright.agents.parsing import Decoded, ReplyParser, calls_with_ids
from rollwright.agents.streaming import Send
from rollwright.chat.begun import ReplyStart
from rollwright.chat.dialogue import pictures_in
from rollwright.core.errors import InputError
from rollwright.core.prompts import Content, Message, Prompt, Schemas
from rollwright.core.protocols import Generate
from rollwright.core.requests import Request, Sampling
from rollwright.core.types import Segment, derive_seed
from rollwright.data.columns import fill
from rollwright.data.conversations import with_question, with_system_message

if TYPE_CHECKING:
    from rollwright.chat.chat import Chat


@dataclass(frozen=True)
class Question:
    """A conversation that has been checked and tokenized."""

    ask: Ask
    request: Request
    tools: Schemas
    """Those that the reply may call."""
    start: ReplyStart
    ends: tuple[str, ...]
    """The texts that end the model's turn, where no token does."""


@dataclass(frozen=True)
class Assistant:
    """A model on an engine, with the system prompt and the template that it is prompted with."""

    chat: "Chat"
    generate: Generate
    sampling: Sampling
    context: int
    """The most tokens of a prompt and its reply together."""
    system_prompt: str | None = None
    template: str | None = None
    """`data.template`, whose only placeholder is `{{prompt}}`."""

    @property
    def takes_plain_text(self) -> bool:
        """Whether a question goes to the model as it is, with no chat template around it."""
        return (self.chat.raw or not self.chat.template.source) and not self.system_prompt

    def read(self, ask: Ask, sampling: Sampling | None = None, seed: int | None = None) -> Question:
        """Raises `Refused` or `LimitReached` for a conversation that cannot be answered."""
        check_limits(ask)
        conversation = read_ask(ask, self.chat)
        begun = conversation.begun
        messages = [*self.chat.template.with_whole_replies(conversation.messages), *filter(None, [begun])]
        rendered, tokens = self._tokenize(messages, conversation.tools)

        sampling = sampling or self.sampling
        most = min(ask.max_tokens or sampling.max_new_tokens, self.context - len(tokens.ids))
        grammar = grammar_for(ask, conversation, self.chat, rendered)
        ends = () if grammar else self.chat.stop_after(rendered)  # a grammar's reply may spell them
        stop = (*sampling.stop, *ends, *ask.stop)
        # A cache sways the last bits, so a single question is read anew, and only a longer conversation is kept.
        goes_on = any(each["role"] == "assistant" for each in messages)
        request = Request(
            secrets.token_hex(12),
            tokens.ids,
            replace(sampling, max_new_tokens=most, stop=stop),
            secrets.randbits(63) if seed is None else derive_seed(seed),
            pixels=tokens.pixels,
            conversation_id=digest("", messages[0]) if goes_on else None,
            is_turn=goes_on,
            grammar=grammar,
        )
        start = ReplyStart.of(self.chat.template, rendered, begun)
        return Question(ask, request, callable_tools(ask, conversation), start, ends)

    async def reply(self, question: Question, send: Send | None = None) -> Reply:
        """`send` gets the reply's reasoning and content as they are sampled."""
        ask, request = question.ask, question.request
        hidden = (*ask.stop, *question.ends)  # rollout.stop is part of a response, as in training
        parser = ReplyParser(self.chat, ask, question.tools, question.start, hidden, send)
        try:
            generation = await parser.sample(self.generate, request)
        except InputError as error:  # as for a grammar that the engine cannot take
            raise Refused(str(error)) from None

        decoded = Decoded.of(self.chat, generation, request.sampling.stop_ids, hidden)
        whole = parser.parse(decoded)
        await parser.send_rest(whole)
        parsed = question.start.added_in(whole)
        return Reply(
            decoded.text,
            parsed.content,
            parsed.reasoning,
            calls_with_ids(parsed, derive_seed(request.id)),
            parsed.problem,
            generation.finish_reason,
            decoded.stop if decoded.stop in ask.stop else None,
            len(request.ids),
            len(generation.ids),
        )

    def _tokenize(self, messages: list[Message], tools: Schemas) -> tuple[str, Segment]:
        """Return the text and the tokens that the model reads. One bare question is read as a row of plain text."""
        first, content = messages[0], messages[0]["content"]
        is_text = len(messages) == 1 and first["role"] == "user" and isinstance(content, str) and not tools
        content = content if is_text else messages
        prompt = Prompt(
            "The prompt", content, None, {}, tuple(pictures_in(messages)), self._turns(content), None, tools
        )
        try:
            rendered = self.chat.render(prompt).encode(errors="replace").decode()  # a tokenizer refuses surrogates
            self._require_room(self.chat.proven_over(rendered, self.context) or 0)
            tokens = self.chat.read(prompt, rendered)
        except InputError as error:
            raise Refused(str(error)) from None
        if not len(tokens.ids):
            raise Refused("The prompt is empty.")
        self._require_room(len(tokens.ids))
        return rendered, tokens

    def _turns(self, content: Content) -> Content:
        """Apply the template and the system prompt, as the data's reader does to a row's prompt."""
        template = self.template
        if template and (isinstance(content, str) or any(each["role"] == "user" for each in content)):
            content = with_question(content, lambda question: fill(template, lambda _: question))
        return with_system_message(content, self.system_prompt) if self.system_prompt else content

    def _require_room(self, tokens: int) -> None:
        if tokens >= self.context:
            message = f"The prompt is too long: {tokens:,} tokens, for a context of {self.context:,} tokens."
            raise LimitReached(message, of_context=True)
