"""What the three chat APIs have in common: a request, the fields that it may not use, a stream, and errors."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from rollwright.agents.messages import Ask, Refused, Reply
from rollwright.chat.streaming import Kind, Piece
from rollwright.core.requests import Sampling

Json = dict[str, Any]
Histories = dict[str, list[Any]]
"""Conversations, by the ids of the responses that ended them."""

POLICY = "policy"
"""The model name that the endpoint lists, and that a request without one stands for."""

_NEUTRAL = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "min_p": 0, "seed": None}
_HARMLESS = {
    "metadata",
    "user",
    "store",
    "service_tier",
    "prompt_cache_key",
    "safety_identifier",
    "cache_control",
    "thread",
}


class ApiError(Exception):
    """A request is answered with this HTTP status and code. `counts` is whether that is a mistake of the agent."""

    def __init__(self, status: int, code: str, message: str, *, counts: bool = True) -> None:
        super().__init__(message)
        self.status, self.code, self.counts = status, code, counts


class EventStream(ABC):
    """The server-sent events of one answer. Pieces of one kind that follow each other make up a block."""

    def __init__(self) -> None:
        self._kind: Kind | None = None
        self._has_content = False

    @abstractmethod
    def begin(self, prompt_tokens: int) -> Iterator[str]:
        """Yield the events that come before any text."""

    def add(self, piece: Piece) -> Iterator[str]:
        if piece.kind != self._kind:
            if self._kind is not None:
                yield from self._close(self._kind, is_cut=False)
            self._kind = piece.kind
            yield from self._open(piece.kind)
        self._has_content |= piece.kind == "content"
        yield from self._delta(piece)

    def end(self, reply: Reply, answer: Json) -> Iterator[str]:
        """Yield the tool calls and the ending. All of the reply's text must have been added."""
        if not self._has_content and not reply.tool_calls:
            yield from self.add(Piece("content", ""))
        if self._kind is not None:
            yield from self._close(self._kind, is_cut=reply.finish_reason == "length")
        yield from self._finish(answer)

    @abstractmethod
    def keep_alive(self) -> Iterator[str]:
        """Yield an event that says nothing. A comment would not do, since some clients' idle timers count events."""

    def _open(self, kind: Kind) -> Iterator[str]:
        yield from ()

    def _close(self, kind: Kind, *, is_cut: bool) -> Iterator[str]:
        yield from ()

    @abstractmethod
    def _delta(self, piece: Piece) -> Iterator[str]: ...

    @abstractmethod
    def _finish(self, answer: Json) -> Iterator[str]: ...


class ApiRequest(BaseModel):
    """A request. Each subclass is one API, and knows how to answer in it."""

    model_config = ConfigDict(extra="allow", strict=True, defer_build=True)
    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {}
    """Fields that cannot be honoured, with the values under which they ask for nothing."""

    model: str = POLICY
    stream: bool | None = None

    @abstractmethod
    def ask(self, histories: Histories) -> Ask:
        """Turn the request into a call of the model."""

    @abstractmethod
    def answer(self, reply: Reply, name: str, histories: Histories) -> Json:
        """Put the model's reply into the API's form, with `name` in its ids."""

    @abstractmethod
    def events(self, name: str) -> EventStream:
        """Begin the stream of the answer that has `name` in its ids."""

    @staticmethod
    def error(error: ApiError) -> Json:
        kind = "invalid_request_error" if error.status < 500 else "server_error"
        return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}

    @property
    def extra(self) -> Json:
        return {name: value for name, value in (self.model_extra or {}).items() if value is not None}

    def refuse_unsupported(self) -> None:
        for name, value in self.extra.items():
            if name in self.unsupported and value not in self.unsupported[name]:
                raise Refused(f"{name} is {value!r:.80}, which this endpoint cannot honour. Leave it out.")

    def overridden(self, sampling: Sampling) -> list[str]:
        """List the sampling settings in it that differ from the run's."""
        used = _NEUTRAL | {name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k", "min_p")}
        return [name for name, value in self.extra.items() if name in used and value != used[name]]

    def ignored(self) -> list[str]:
        known = {*_NEUTRAL, *_HARMLESS, *self.unsupported, "temperature", "top_p", "top_k"}
        return [name for name, value in self.extra.items() if name not in known and value not in ([], {})]


def schema_in(form: object, field: str) -> Json | None:
    """Return the JSON schema that an output format asks for. Chat Completions nests it one level deeper."""
    kind = form.get("type") if isinstance(form, dict) else form
    if form is None or form == {"type": "text"}:
        return None
    if not isinstance(form, dict) or kind not in ("json_object", "json_schema"):
        raise Refused(f"{field} is {form!r:.80}. It must be an object of the type text, json_object or json_schema.")
    if kind == "json_object":
        return {"type": "object"}
    described = form.get("json_schema", form)
    if not isinstance(described, dict) or not isinstance(schema := described.get("schema"), dict):
        raise Refused(f"{field} has the type json_schema, and needs a schema that is an object.")
    return schema


def functions_only(tools: Sequence[Json] | None, kinds: Sequence[str | None] = ("function",)) -> Sequence[Json]:
    for tool in tools or ():
        if tool.get("type") not in kinds:
            raise Refused(f"A tool has the type {tool.get('type')!r:.80}, and this endpoint has function tools only.")
    return tools or ()


def event(data: Json, *, named: bool = True) -> str:
    return (f"event: {data['type']}\n" if named else "") + f"data: {json.dumps(data)}\n\n"
