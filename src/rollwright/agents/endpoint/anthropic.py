"""Serve Anthropic's Messages API."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from rollwright.agents.endpoint.api import (
    ApiError,
    ApiRequest,
    EventStream,
    Histories,
    Json,
    event,
    functions_only,
    schema_in,
)
from rollwright.agents.messages import Ask, Reply, read_tool_choice
from rollwright.chat.streaming import Kind, Piece

_ERRORS = {400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
_BLOCKS = {"content": "text", "reasoning": "thinking"}
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
"""Claude Code's system prompt begins with it. It is meant for Anthropic's server, and can change at each request."""


class Messages(ApiRequest):
    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {"mcp_servers": [[]], "container": ()}

    messages: list[Json]
    system: str | list[Json] | None = None
    tools: list[Json] | None = None
    tool_choice: Json | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    output_config: Json | None = None
    output_format: Json | None = None

    def ask(self, histories: Histories) -> Ask:
        if "thread" in self.extra:
            message = "This endpoint holds no threads. Send the whole conversation each time."
            raise ApiError(400, "thread_unsupported_request", message, counts=False)  # the client then resends it all
        schema = schema_in((self.output_config or {}).get("format") or self.output_format, "output_config.format")
        system = _BILLING_LINE.sub("", text) if isinstance(text := _content(self.system), str) else text
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        messages += [each for given in self.messages for each in _messages(given)]
        tools = list(functions_only(self.tools, (None, "custom")))
        choice = self.tool_choice or {}
        mode = "required" if choice.get("type") == "any" else choice.get("type")
        calls = read_tool_choice(mode, choice.get("name"), parallel=not choice.get("disable_parallel_tool_use"))
        return Ask(messages, tools, self.max_tokens, self.stop_sequences or (), *calls, schema)

    def answer(self, reply: Reply, name: str, histories: Histories) -> Json:
        blocks: list[Json] = []
        if reply.reasoning:
            blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": name})
        if reply.content or not reply.tool_calls:
            blocks.append({"type": "text", "text": reply.content})
        for call in reply.tool_calls:
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
        reason = "stop_sequence" if reply.stop else "end_turn"
        if reply.finish_reason == "length":
            reason = "max_tokens"
        return _head(self, name) | {
            "content": blocks,
            "stop_reason": "tool_use" if reply.tool_calls else reason,
            "stop_sequence": reply.stop,
            "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.tokens},
        }

    def events(self, name: str) -> EventStream:
        return _Blocks(self, name)

    @staticmethod
    def error(error: ApiError) -> Json:
        kind = _ERRORS.get(error.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": str(error), "details": {"error_code": error.code}}}


class _Blocks(EventStream):
    def __init__(self, request: Messages, name: str) -> None:
        super().__init__()
        self._head, self._name, self._index = _head(request, name), name, -1

    def begin(self, prompt_tokens: int) -> Iterator[str]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        begun: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield event({"type": "message_start", "message": begun})

    def keep_alive(self) -> Iterator[str]:
        yield event({"type": "ping"})

    def _open(self, kind: Kind) -> Iterator[str]:
        signature = {"signature": ""} if kind == "reasoning" else {}
        yield self._start({"type": _BLOCKS[kind], _BLOCKS[kind]: "", **signature})

    def _delta(self, piece: Piece) -> Iterator[str]:
        yield self._event("delta", delta={"type": f"{_BLOCKS[piece.kind]}_delta", _BLOCKS[piece.kind]: piece.text})

    def _close(self, kind: Kind, *, is_cut: bool) -> Iterator[str]:
        if kind == "reasoning":
            yield self._event("delta", delta={"type": "signature_delta", "signature": self._name})
        yield self._event("stop")

    def _finish(self, answer: Json) -> Iterator[str]:
        for block in answer["content"]:
            if block["type"] == "tool_use":
                yield self._start(block | {"input": {}})
                yield self._event(
                    "delta", delta={"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
                )
                yield self._event("stop")
        ending = {"stop_reason": answer["stop_reason"], "stop_sequence": answer["stop_sequence"]}
        yield event({"type": "message_delta", "delta": ending, "usage": answer["usage"]})
        yield event({"type": "message_stop"})

    def _start(self, block: Json) -> str:
        self._index += 1
        return self._event("start", content_block=block)

    def _event(self, what: str, **fields: Json) -> str:
        return event({"type": f"content_block_{what}", "index": self._index, **fields})


def _head(request: Messages, name: str) -> Json:
    return {"id": f"msg_{name}", "type": "message", "role": "assistant", "model": request.model}


def _messages(message: Json) -> Iterator[Json]:
    """Turn a message into a chat template's. Tools' results are blocks here, and messages of their own there."""
    role, blocks = message.get("role"), message.get("content")
    if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
        yield {"role": role, "content": blocks}
        return

    def of_type(*kinds: str) -> list[Json]:
        return [block for block in blocks if block.get("type") in kinds]

    for result in of_type("tool_result"):
        content = result.get("content")
        parts = list(map(_part, content)) if isinstance(content, list) else content
        yield {"role": "tool", "content": parts, "tool_call_id": result.get("tool_use_id")}
    non_content = of_type("tool_result", "tool_use", "thinking", "redacted_thinking")
    content = [_part(block) for block in blocks if block not in non_content]
    if content or not of_type("tool_result"):
        uses = of_type("tool_use")
        calls = [{"id": use.get("id"), "function": use | {"arguments": use.get("input")}} for use in uses]
        reasoning = "".join(str(each.get("thinking", "")) for each in of_type("thinking"))
        said = _content(content, "") if role == "assistant" else content  # a stream may have cut its text into blocks
        yield {"role": role, "content": said, "tool_calls": calls, "reasoning_content": reasoning}


def _content(blocks: Any, separator: str = "\n") -> Any:
    """Join blocks that are all text, and leave anything else as it is."""
    if isinstance(blocks, list) and all(isinstance(block.get("text"), str) for block in blocks):
        return separator.join(block["text"] for block in blocks)
    return blocks


def _part(block: Any) -> Any:
    if isinstance(block, dict) and block.get("type") == "image" and isinstance(source := block.get("source"), dict):
        return {"image": f"data:,{source.get('data')}" if source.get("type") == "base64" else source.get("url")}
    return block
