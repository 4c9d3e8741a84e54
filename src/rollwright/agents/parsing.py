"""Turn the tokens of a reply into its text, reasoning and tool calls, for a session and for `rollwright serve`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from rollwright.agents.messages import Ask, ToolCall
from rollwright.agents.streaming import Send, generate_streaming
from rollwright.chat.begun import ReplyStart
from rollwright.chat.chat import Chat
from rollwright.chat.streaming import ReplyStream, decode_as_streamed
from rollwright.chat.tool_use import Parsed
from rollwright.core.prompts import Schemas
from rollwright.core.protocols import Generate
from rollwright.core.requests import Generation, Request
from rollwright.core.types import derive_seed


@dataclass(frozen=True)
class Decoded:
    """The text of a reply without its stop tokens, and the first stop string in it."""

    text: str
    stop: str | None

    @classmethod
    def of(cls, chat: Chat, generation: Generation, stop_ids: Collection[int], stop: Sequence[str]) -> Self:
        text = decode_as_streamed(chat.decode, [token for token in generation.ids if token not in stop_ids])
        return cls(text, min((each for each in stop if each in text), key=text.index, default=None))

    @property
    def before_stop(self) -> str:
        return self.text.partition(self.stop)[0] if self.stop else self.text


class ReplyParser:
    """Parses one reply. If it has a `send`, that gets the reasoning and the content as they are sampled."""

    def __init__(
        self, chat: Chat, ask: Ask, tools: Schemas, start: ReplyStart, stop: Sequence[str], send: Send | None
    ) -> None:
        """`tools` are those that the reply may call. No text from one of the `stop` strings on is sent."""
        self._tool_use, self._ask, self._tools, self._start = chat.template.tool_use, ask, tools, start
        self._streaming: tuple[ReplyStream, Send] | None = None
        if send is not None:
            stream = ReplyStream(
                chat.decode, self._tool_use, start, stop, has_tools=bool(tools), is_json=ask.wants_json
            )
            self._streaming = stream, send

    async def sample(self, generate: Generate, request: Request) -> Generation:
        if self._streaming is None:
            return await generate(request)
        return await generate_streaming(generate, request, *self._streaming)

    def parse(self, decoded: Decoded) -> Parsed:
        """Return the whole reply, with any beginning that the client gave, and no more calls than it allows."""
        text = self._start.text + decoded.before_stop
        whole = self._tool_use.parse(text, self._start.before, self._tools, is_json=self._ask.wants_json)
        return replace(whole, calls=whole.calls[: self._ask.max_calls])

    async def send_rest(self, whole: Parsed) -> None:
        """Send the text that was held back until the reply had ended."""
        if self._streaming is not None:
            stream, send = self._streaming
            for piece in stream.rest(whole):
                await send(piece)


def calls_with_ids(parsed: Parsed, seed: int) -> tuple[ToolCall, ...]:
    """Give each of a reply's calls an id. It has nine characters, as Mistral's templates demand."""
    return tuple(ToolCall(f"{derive_seed(seed, at):016x}"[-9:], *call) for at, call in enumerate(parsed.calls))
