"""Serve OpenAI's Responses API."""

import itertools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from rollwright.agents.endpoint.api import (
    ApiError,
    ApiRequest,
    EventStream,
    Histories,
    Json,
    event,
    functions_only,
    max_tool_calls,
)
from rollwright.agents.messages import Ask, Refused, Reply
from rollwright.chat.streaming import Kind, Piece

_PARTS = {"content": "output_text", "reasoning": "reasoning_text"}


class Responses(ApiRequest):
    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {
        "background": [False],
        "top_logprobs": [0],
        "truncation": ["disabled"],
        **dict.fromkeys(("conversation", "prompt"), ()),
    }

    input: str | list[Json]
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = None
    text: Json | None = None

    def ask(self, histories: Histories) -> Ask:
        form = (self.text or {}).get("format")
        if form not in (None, {"type": "text"}):
            raise Refused(f"text.format is {form!r:.80}, which this endpoint cannot honour. Leave it out.")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        calls = max_tool_calls(self.tool_choice, parallel=self.parallel_tool_calls)
        return Ask([*system, *self._history(histories)], functions_only(self.tools), self.max_output_tokens, (), calls)

    def answer(self, reply: Reply, name: str, histories: Histories) -> Json:
        histories[f"resp_{name}"] = [*self._history(histories), reply.message]
        is_cut = reply.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        return _head(self, name) | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(_output(reply, name, status)),
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.tokens,
            },
        }

    def events(self, name: str) -> EventStream:
        return _Items(self, name)

    def _history(self, histories: Histories) -> list[Json]:
        """Return the conversation without the instructions, which are not handed on to a later response."""
        if self.previous_response_id is not None and self.previous_response_id not in histories:
            raise ApiError(404, "not_found", f"There is no response {self.previous_response_id!r:.80}.")
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        return [*histories.get(self.previous_response_id or "", ()), *_messages(items)]


class _Items(EventStream):
    def __init__(self, request: Responses, name: str) -> None:
        super().__init__()
        self._head, self._name, self._numbers = _head(request, name), name, itertools.count()
        self._done: list[Json] = []
        self._texts: list[str] = []
        self._place: Json = {}

    def begin(self, prompt_tokens: int) -> Iterator[str]:
        begun: Json = self._head | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        yield self._event("created", response=begun)
        yield self._event("in_progress", response=begun)

    def _open(self, kind: Kind) -> Iterator[str]:
        self._texts = []
        item = self._item(kind, "in_progress")
        self._place = {"output_index": len(self._done), "item_id": item["id"], "content_index": 0}
        yield self._event("output_item.added", output_index=len(self._done), item=item | {"content": []})
        yield self._event("content_part.added", **self._place, part=item["content"][0])

    def _delta(self, piece: Piece) -> Iterator[str]:
        self._texts.append(piece.text)
        yield self._event(f"{_PARTS[piece.kind]}.delta", **self._place, delta=piece.text, logprobs=[])

    def _close(self, kind: Kind, *, is_cut: bool) -> Iterator[str]:
        item = self._item(kind, "incomplete" if is_cut else "completed")
        (part,) = item["content"]
        yield self._event(f"{_PARTS[kind]}.done", **self._place, text=part["text"], logprobs=[])
        yield self._event("content_part.done", **self._place, part=part)
        yield self._item_done(item)

    def _finish(self, answer: Json) -> Iterator[str]:
        for call in (item for item in answer["output"] if item["type"] == "function_call"):
            place = {"output_index": len(self._done), "item_id": call["id"]}
            begun = call | {"arguments": "", "status": "in_progress"}
            yield self._event("output_item.added", output_index=len(self._done), item=begun)
            yield self._event("function_call_arguments.delta", **place, delta=call["arguments"])
            yield self._event("function_call_arguments.done", **place, arguments=call["arguments"], name=call["name"])
            yield self._item_done(call)
        yield self._event(answer["status"], response=answer | self._head | {"output": self._done})

    def _item(self, kind: Kind, status: str) -> Json:
        return _text_item(Piece(kind, "".join(self._texts)), f"{self._name}_{len(self._done)}", status)

    def _item_done(self, item: Json) -> str:
        self._done.append(item)
        return self._event("output_item.done", output_index=len(self._done) - 1, item=item)

    def _event(self, what: str, **fields: object) -> str:
        return event({"type": f"response.{what}", "sequence_number": next(self._numbers), **fields})


def _head(request: Responses, name: str) -> Json:
    return {
        "id": f"resp_{name}",
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model,
        "previous_response_id": request.previous_response_id,
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "tool_choice": request.tool_choice or "auto",
        "tools": request.tools or [],
    }


def _text_item(piece: Piece, name: str, status: str) -> Json:
    part: Json = {"type": _PARTS[piece.kind], "text": piece.text}
    if piece.kind == "reasoning":
        return {"type": "reasoning", "id": f"rs_{name}", "summary": [], "content": [part]}
    content: list[Json] = [part | {"annotations": []}]
    return {"type": "message", "id": f"msg_{name}", "role": "assistant", "status": status, "content": content}


def _output(reply: Reply, name: str, status: str) -> Iterator[Json]:
    if reply.reasoning:
        yield _text_item(Piece("reasoning", reply.reasoning), name, status)
    if reply.content or not reply.tool_calls:
        yield _text_item(Piece("content", reply.content), name, status)
    for call in reply.tool_calls:
        called = {"call_id": call.id, "name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        yield {"type": "function_call", "id": f"fc_{call.id}", "status": "completed", **called}


def _messages(items: Sequence[Json]) -> list[Json]:
    """Turn items into chat messages. One reply is several items here: its reasoning, its text and each of its calls."""
    messages: list[Json] = []

    def reply() -> Json:
        if not messages or messages[-1].get("role") != "assistant":
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    for item in items:
        kind = item.get("type", "message")
        if kind == "message" and item.get("role") == "assistant" and not reply()["content"]:
            reply()["content"] = item.get("content")
        elif kind == "message":
            messages.append({"role": item.get("role"), "content": item.get("content"), "tool_calls": []})
        elif kind == "reasoning":
            parts = item["content"] if isinstance(item.get("content"), list) else []
            texts = [str(each.get("text", "")) for each in parts if isinstance(each, dict)]
            reply()["reasoning_content"] = "".join(texts)
        elif kind == "function_call":
            reply()["tool_calls"].append({"id": item.get("call_id"), "function": item})
        elif kind == "function_call_output":
            messages.append({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
        else:
            raise Refused(f"An input item has the type {kind!r:.80}, which this endpoint cannot take.")
    return messages
