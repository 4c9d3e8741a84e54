"""Serve OpenAI's Responses API."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from rollwright.agents.endpoint.api import ApiError, ApiRequest, Histories, Json, event, functions_only, max_tool_calls
from rollwright.agents.messages import Ask, Refused, Reply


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
        return {
            "id": f"resp_{name}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(_output(reply, name, status)),
            "previous_response_id": self.previous_response_id,
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "tool_choice": self.tool_choice or "auto",
            "tools": self.tools or [],
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.tokens,
            },
        }

    def events(self, answer: Json) -> Iterator[str]:
        begun: Json = answer | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        steps: list[tuple[str, Json]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, item in enumerate(answer["output"]):
            steps += _item_events(index, item)
        steps.append((answer["status"], {"response": answer}))
        for number, (kind, data) in enumerate(steps):
            yield event({"type": f"response.{kind}", "sequence_number": number, **data})

    def _history(self, histories: Histories) -> list[Json]:
        """Return the conversation without the instructions, which are not handed on to a later response."""
        if self.previous_response_id is not None and self.previous_response_id not in histories:
            raise ApiError(404, "not_found", f"This rollout has no response {self.previous_response_id!r:.80}.")
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        return [*histories.get(self.previous_response_id or "", ()), *_messages(items)]


def _output(reply: Reply, name: str, status: str) -> Iterator[Json]:
    if reply.reasoning:
        thought = {"type": "reasoning_text", "text": reply.reasoning}
        yield {"type": "reasoning", "id": f"rs_{name}", "summary": [], "content": [thought]}
    if reply.content or not reply.tool_calls:
        text = {"type": "output_text", "text": reply.content, "annotations": []}
        yield {"type": "message", "id": f"msg_{name}", "role": "assistant", "status": status, "content": [text]}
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


def _item_events(index: int, item: Json) -> Iterator[tuple[str, Json]]:
    place = {"output_index": index, "item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"output_index": index, "item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"arguments": item["arguments"], "name": item["name"]}
    else:
        (part,) = item["content"]
        place["content_index"] = 0
        yield "output_item.added", {"output_index": index, "item": item | {"content": []}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"output_index": index, "item": item}
