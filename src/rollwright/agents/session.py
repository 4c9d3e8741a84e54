"""One rollout's use of the model: it serves each call, within the limits on turns and tokens."""

import asyncio
import contextvars
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from rollwright.agents.asking import Conversation, callable_tools, check_limits, grammar_for, read_ask
from rollwright.agents.config import AgentConfig
from rollwright.agents.messages import Ask, LimitReached, Refused, Reply, as_stored, digest
from rollwright.agents.parsing import Decoded, ReplyParser, calls_with_ids
from rollwright.agents.streaming import Send
from rollwright.agents.turns import History, Turn, TurnInput, digests_of, forks, leaves, replies, segments
from rollwright.chat.begun import ReplyStart
from rollwright.chat.dialogue import Dialogue, TooLong
from rollwright.chat.template import text_of
from rollwright.chat.tool_use import Parsed
from rollwright.core.errors import InputError
from rollwright.core.protocols import Generate
from rollwright.core.requests import Generation, Request
from rollwright.core.types import Attempt, Episode, Rollout, derive_seed
from rollwright.runtime.executor import Limits


@dataclass(frozen=True)
class ChatCall:
    """A call that has been checked and tokenized."""

    ask: Ask
    conversation: Conversation
    digest: str
    """A hash of its tools and its messages."""
    input: TurnInput
    grammar: str | None


class Session:
    """Serves one rollout's calls of the model and records them. Call its methods on the run's event loop."""

    def __init__(
        self, config: AgentConfig, dialogue: Dialogue, attempt: Attempt, generate: Generate, warned: set[str]
    ) -> None:
        """`warned` has the warnings that the run's rollouts have given."""
        self.attempt, self.config, self._dialogue, self._generate = attempt, config, dialogue, generate
        self._history = History(dialogue, as_sampled=config.history == "sampled")
        self._asked: Counter[str] = Counter()
        self._last: Reply | None = None
        self._tokens_left, self._reserved_tokens = attempt.sampling.max_new_tokens, 0
        self._tokens_released = asyncio.Event()
        self._calls: set[asyncio.Future[Generation]] = set()
        self._context = contextvars.copy_context()  # or a call through the endpoint would leave the rollout's trace
        self.is_open = True
        self.warned = warned
        self.tool_limits = Limits(config.tool_timeout, "agent.tool_timeout", is_paused=lambda: bool(self._calls))
        """A tool's deadline, which stands still while the model samples for this rollout."""
        self.counts: Counter[str] = Counter()
        self.limit: LimitReached | None = None
        """The limit that the latest call ran into. An earlier call that ends well afterwards does not undo it."""

    @property
    def has_replies(self) -> bool:
        return bool(self._history.turns)

    async def chat(self, ask: Ask) -> Reply:
        return await self.reply(self.read(ask))

    def read(self, ask: Ask) -> ChatCall:
        chat = self._dialogue.chat
        conversation = read_ask(ask, chat)
        digests = digests_of(conversation.messages, conversation.tools)
        with self._refusing():
            given = self._history.chat_input(conversation.messages, conversation.tools, digests, conversation.begun)
        return ChatCall(ask, conversation, digests[-1], given, grammar_for(ask, conversation, chat, given.passage.text))

    async def reply(self, call: ChatCall, send: Send | None = None) -> Reply:
        """`send` gets the reply's reasoning and content as they are sampled."""
        chat, ask, given, begun = self._dialogue.chat, call.ask, call.input, call.conversation.begun
        tools, start = callable_tools(ask, call.conversation), ReplyStart.of(chat.template, given.passage.text, begun)
        parser = ReplyParser(chat, ask, tools, start, ask.stop, send)
        generate = partial(parser.sample, self._generate)
        generation, seed = await self._sample(generate, given, ask, call.digest, call.grammar)
        decoded = Decoded.of(chat, generation, self.attempt.sampling.stop_ids, ask.stop)
        whole = parser.parse(decoded)
        reply = self._record_reply(given, generation, decoded, start.added_in(whole), seed)
        offered = {tool["function"]["name"] for tool in tools}
        self.counts["malformed_calls"] += sum(each.name not in offered for each in reply.tool_calls)
        turn = Turn(given, generation, replace(reply, content=whole.content, reasoning=whole.reasoning).message)
        self._history.add_chat(turn, call.digest, text_of(begun) + decoded.text if begun else decoded.text)
        if begun:  # the client may also send its beginning and the model's part back as two messages
            self._history.add_alias(turn, digest(digest(call.digest, begun), reply.message))
        await parser.send_rest(whole)
        return reply

    async def complete(self, text: str, max_tokens: int | None, stop: Sequence[str]) -> Reply:
        if not isinstance(text, str) or not text:
            raise Refused(f"The text to complete must be a string that is not empty, but is {text!r:.80}.")
        ask = Ask(text, (), max_tokens, stop)
        with self._refusing():
            given = self._history.plain_input(text)
        generation, seed = await self._sample(self._generate, given, ask, text)
        decoded = Decoded.of(self._dialogue.chat, generation, self.attempt.sampling.stop_ids, stop)
        self._history.add_plain(Turn(given, generation, {"role": "assistant", "content": decoded.text}), text)
        return self._record_reply(given, generation, decoded, Parsed(decoded.before_stop, ""), seed)

    def count_tokens(self, ask: Ask) -> int:
        asked = read_ask(ask, self._dialogue.chat)
        digests = digests_of(asked.messages, asked.tools)
        try:
            return len(self._history.chat_input(asked.messages, asked.tools, digests, asked.begun).ids)
        except (TooLong, InputError) as error:
            raise Refused(f"The tokens cannot be counted: {error}") from None

    def close(self) -> None:
        """End the session. Replies that are still being sampled are dropped, since the agent never saw them."""
        self.is_open = False
        for call in self._calls:
            call.cancel()

    def rollout(self) -> Rollout:
        ends, last = leaves(self._history.turns), self._last
        counts = self.counts + Counter(turns=len(self._history.turns), limited=self.limit is not None)
        counts.update(f"forks/{cause}" for cause in forks(self._history.turns))
        conversations = [list(map(as_stored, end.conversation)) for end in ends]
        episode = Episode(conversations, replies(ends), dict(counts))
        if last is None:
            return Rollout(self.attempt.id, (), "", "abort", episode=episode)
        form, opened = self._dialogue.chat.reasoning_after(ends[-1].input.passage.text)
        return Rollout(
            self.attempt.id,
            segments(ends),
            last.text,
            last.finish_reason if self.limit is None else "length",
            opened,
            max_length=self.attempt.sampling.max_new_tokens,
            episode=episode,
            reasoning_format=form,
        )

    async def _sample(
        self, generate: Generate, given: TurnInput, ask: Ask, name: str, grammar: str | None = None
    ) -> tuple[Generation, int]:
        """Return a turn's tokens and seed. The seed derives from `name`, so subagents may call in any order."""
        check_limits(ask)
        attempt, ids, context = self.attempt, given.ids, self._dialogue.chat.context
        if context is not None and len(ids) >= context:
            raise self._too_long(f"{len(ids):,} tokens")
        caps = ask.max_tokens, self.config.max_turn_tokens, context and context - len(ids)
        async with self._budget(min(each for each in (*caps, self._tokens_left or 1) if each)) as tokens:
            seed, number = derive_seed(attempt.seed, name, self._asked[name]), self._asked.total()
            self._asked[name] += 1
            sampling = replace(attempt.sampling, max_new_tokens=tokens, stop=(*attempt.sampling.stop, *ask.stop))
            request = Request(
                f"{attempt.id}/{number}",
                ids,
                sampling,
                seed,
                prompt_length=len(given.root.ids),
                pixels=given.root.pixels,
                routes=given.routes,
                conversation_id=attempt.conversation_id,
                reply_start=len(ids),
                is_turn=True,
                grammar=grammar,
            )
            self._calls.add(call := self._context.run(asyncio.ensure_future, generate(request)))
            try:
                generation = await call
            except InputError as error:  # as from an engine that takes no grammar
                raise Refused(str(error)) from None
            finally:
                self._calls.remove(call)
            self._tokens_left -= len(generation.ids)
        if not generation.ids:
            raise self._limited("The engine cannot go on from these tokens.")
        return generation, seed

    @asynccontextmanager
    async def _budget(self, wanted: int) -> AsyncIterator[int]:
        """Reserve tokens for a call. It waits for others that might leave it too few, so the limit always holds."""
        while self._reserved_tokens and self._reserved_tokens + wanted > self._tokens_left:
            self._tokens_released.clear()
            await self._tokens_released.wait()
        if not self.is_open:
            raise Refused("The rollout has ended.")
        if len(self._history.turns) + len(self._calls) >= self.config.max_turns:
            raise self._limited(f"The rollout has had its {self.config.max_turns} turns (agent.max_turns).")
        if not (granted := min(wanted, self._tokens_left)):
            tokens = self.attempt.sampling.max_new_tokens
            raise self._limited(f"The rollout has had its {tokens:,} tokens (rollout.max_new_tokens).")
        self.limit = None
        self._reserved_tokens += granted
        try:
            yield granted
        finally:
            self._reserved_tokens -= granted
            self._tokens_released.set()

    def _record_reply(
        self, given: TurnInput, generation: Generation, decoded: Decoded, parsed: Parsed, seed: int
    ) -> Reply:
        """Count the reply's tool calls, and keep it as the rollout's latest."""
        calls = calls_with_ids(parsed, seed)
        malformed = parsed.problem if generation.finish_reason != "length" else None
        self.counts.update(tool_calls=len(calls), malformed_calls=malformed is not None)
        self._last = Reply(
            decoded.text,
            parsed.content,
            parsed.reasoning,
            calls,
            malformed,
            generation.finish_reason,
            decoded.stop,
            len(given.ids),
            len(generation.ids),
        )
        return self._last

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except TooLong as error:
            raise self._too_long(str(error)) from None
        except InputError as error:
            raise Refused(str(error)) from None

    def _too_long(self, size: str) -> LimitReached:
        context = self._dialogue.chat.context
        return self._limited(f"The prompt is too long: {size}, for a context of {context:,} tokens.", of_context=True)

    def _limited(self, message: str, *, of_context: bool = False) -> LimitReached:
        self.limit = LimitReached(message, of_context=of_context)
        return self.limit
