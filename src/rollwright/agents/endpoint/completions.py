"""Serve OpenAI's Chat Completions API."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from rollwright.agents.endpoint.api import (
    ApiRequest,
    EventStream,
    Histories,
    Json,
    event,
    functions_only,
    schema_in,
)
from rollwright.agents.messages import Ask, Reply, read_tool_choice
from rollwright.chat.streaming import Piece


class Completions(ApiRequest):
    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {
        "n": [1],
        "logprobs": [False],
        "top_logprobs": [0],
        "logit_bias": [{}],
        "modalities": [["text"]],
        **dict.fromkeys(("audio", "functions", "function_call", "web_search_options"), ()),
    }

    messages: list[Json]
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | list[str] | None = None
    stream_options: Json | None = None
    response_format: Json | None = None

    def ask(self, histories: Histories) -> Ask:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        function = self.tool_choice.get("function") if isinstance(self.tool_choice, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        calls = read_tool_choice(self.tool_choice, name, parallel=self.parallel_tool_calls)
        schema = schema_in(self.response_format, "response_format")
        return Ask(self.messages, functions_only(self.tools), tokens, stop, *calls, schema)

    def answer(self, reply: Reply, name: str, histories: Histories) -> Json:
        message: Json = reply.message | {"content": reply.content or (None if reply.tool_calls else "")}
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        reason = "tool_calls" if reply.tool_calls else reply.finish_reason
        total = reply.prompt_tokens + reply.tokens
        return {
            "id": f"chatcmpl-{name}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.model,
            "choices": [{"index": 0, "message": message, "finish_reason": reason, "logprobs": None}],
            "usage": {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.tokens, "total_tokens": total},
        }

    def events(self, name: str) -> EventStream:
        return _Chunks(self, name)


class _Chunks(EventStream):
    def __init__(self, request: Completions, name: str) -> None:
        super().__init__()
        self._has_usage = (request.stream_options or {}).get("include_usage")
        self._head = {
            "id": f"chatcmpl-{name}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": request.model,
        }

    def begin(self, prompt_tokens: int) -> Iterator[str]:
        yield self._chunk({"role": "assistant"})

    def keep_alive(self) -> Iterator[str]:
        yield self._chunk({})

    def _delta(self, piece: Piece) -> Iterator[str]:
        yield self._chunk({"content" if piece.kind == "content" else "reasoning_content": piece.text})

    def _finish(self, answer: Json) -> Iterator[str]:
        (choice,) = answer["choices"]
        for index, call in enumerate(choice["message"].get("tool_calls", ())):
            yield self._chunk({"tool_calls": [{"index": index, **call}]})
        yield self._chunk({}, choice["finish_reason"])
        if self._has_usage:
            yield event(self._head | {"choices": [], "usage": answer["usage"]}, named=False)
        yield "data: [DONE]\n\n"

    def _chunk(self, delta: Json, reason: str | None = None) -> str:
        return event(self._head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}, named=False)
