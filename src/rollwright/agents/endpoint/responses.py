"""Serve OpenAI's Responses API."""

import itertools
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
    schema_in,
)
from rollwright.agents.endpoint.responses_tools import ResponsesTools, call_of, full_name
from rollwright.agents.messages import Ask, Refused, Reply, read_content, read_tool_choice
from rollwright.chat.streaming import Kind, Piece

_PARTS = {"content": "output_text", "reasoning": "reasoning_text"}
_CALL_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}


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
        schema = schema_in((self.text or {}).get("format"), "text.format")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        name = full_name(self.tool_choice) if isinstance(self.tool_choice, dict) else None
        calls = read_tool_choice(self.tool_choice, name, parallel=self.parallel_tool_calls)
        messages = [*system, *_messages(self._items(histories))]
        return Ask(messages, self._tools(histories).functions, self.max_output_tokens, (), *calls, schema)

    def ignored(self) -> list[str]:
        return [*super().ignored(), *(f"a tool of the type {kind}" for kind in self._tools({}).left_out)]

    def answer(self, reply: Reply, name: str, histories: Histories) -> Json:
        is_cut = reply.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        output = [*_text_items(reply, name, status), *map(self._tools(histories).item_of, reply.tool_calls)]
        histories[f"resp_{name}"] = [*self._items(histories), *output]
        return _head(self, name) | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": output,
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

    def _tools(self, histories: Histories) -> ResponsesTools:
        return ResponsesTools(self.tools or [], [*histories.get(self.previous_response_id or "", ()), *self._input])

    @property
    def _input(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def _items(self, histories: Histories) -> list[Json]:
        """Return the conversation without the instructions, which are not handed on to a later response."""
        if self.previous_response_id is not None and self.previous_response_id not in histories:
            raise ApiError(404, "not_found", f"There is no response {self.previous_response_id!r:.80}.")
        return [*histories.get(self.previous_response_id or "", ()), *self._input]


class _Items(EventStream):
    def __init__(self, request: Responses, name: str) -> None:
        super().__init__()
        self._head, self._name, self._numbers = _head(request, name), name, itertools.count()
        self._in_progress: Json = self._head | {
            "status": "in_progress",
            "output": [],
            "usage": None,
            "incomplete_details": None,
        }
        self._done: list[Json] = []
        self._texts: list[str] = []
        self._place: Json = {}

    def begin(self, prompt_tokens: int) -> Iterator[str]:
        yield self._event("created", response=self._in_progress)
        yield from self.keep_alive()

    def keep_alive(self) -> Iterator[str]:
        yield self._event("in_progress", response=self._in_progress)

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
        for call in (item for item in answer["output"] if item["type"] in _CALL_FIELDS):
            place, field = {"output_index": len(self._done), "item_id": call["id"]}, _CALL_FIELDS[call["type"]]
            begun = call | {field: "", "status": "in_progress"}
            yield self._event("output_item.added", output_index=len(self._done), item=begun)
            yield self._event(f"{call['type']}_{field}.delta", **place, delta=call[field])
            yield self._event(f"{call['type']}_{field}.done", **place, **{field: call[field]}, name=call["name"])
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


def _text_items(reply: Reply, name: str, status: str) -> Iterator[Json]:
    if reply.reasoning:
        yield _text_item(Piece("reasoning", reply.reasoning), name, status)
    if reply.content or not reply.tool_calls:
        yield _text_item(Piece("content", reply.content), name, status)


def _messages(items: Sequence[Json]) -> list[Json]:
    """Turn items into chat messages. One reply is several items here: its reasoning, its text and each of its calls."""
    messages: list[Json] = []

    def reply() -> Json:
        if not messages or messages[-1].get("role") != "assistant":
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    for item in items:
        kind = item.get("type", "message")
        if kind == "message" and item.get("role") == "assistant":
            reply()["content"] += _text_of(item)
        elif kind == "message":
            messages.append({"role": item.get("role"), "content": item.get("content"), "tool_calls": []})
        elif kind == "reasoning":
            parts = item["content"] if isinstance(item.get("content"), list) else []
            texts = [str(each.get("text", "")) for each in parts if isinstance(each, dict)]
            reply()["reasoning_content"] = reply().get("reasoning_content", "") + "".join(texts)
        elif kind in tuple(_CALL_FIELDS):
            reply()["tool_calls"].append(call_of(item))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            messages.append({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
        elif kind != "additional_tools":
            raise Refused(f"An input item has the type {kind!r:.80}, which this endpoint cannot take.")
    return messages


def _text_of(item: Json) -> str:
    try:
        if isinstance(content := read_content(item.get("content")), str):
            return content
    except ValueError as error:
        raise Refused(f"A message of the assistant: {error}.") from None
    raise Refused("A message of the assistant holds an image.")
