"""Serve a model over the chat endpoint's routes."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rollwright.agents.endpoint import routes
from rollwright.agents.endpoint.answering import Answering
from rollwright.agents.endpoint.api import ApiError, ApiRequest, Histories, Json
from rollwright.agents.messages import Reply
from rollwright.core.errors import InputError, RunError
from rollwright.core.requests import Sampling
from rollwright.runtime.event_loop import settle
from rollwright.serving.assistant import Assistant, Question
from rollwright.viewer.access import Access

log = logging.getLogger(__name__)

KEY_VARIABLE = "ROLLWRIGHT_API_KEY"
_KEPT_RESPONSES = 1000
_MAX_WARNINGS = 20
_LEAST = 1e-5
"""A lower temperature or top-p means the likeliest token, and could overflow in the sampler."""


class _Choices(BaseModel):
    """A request's own sampling settings."""

    model_config = ConfigDict(strict=True, defer_build=True)

    temperature: float = Field(ge=0, le=100)
    top_p: float = Field(ge=0, le=1)
    top_k: int = Field(ge=-1, lt=2**31)
    """Both 0 and vLLM's -1 keep every token."""
    min_p: float = Field(ge=0, le=1)
    seed: int | None = None

    def over(self, sampling: Sampling) -> Sampling:
        if min(self.temperature, self.top_p) < _LEAST:
            return replace(sampling, temperature=0.0)
        top_k = max(0, self.top_k)
        return replace(sampling, temperature=self.temperature, top_p=self.top_p, top_k=top_k, min_p=self.min_p)


def key_for(host: str) -> str | None:
    """Return the key that requests need: the user's, or a new one where other machines can connect."""
    access = Access.when_listening_on(host)
    return os.environ.get(KEY_VARIABLE) or (None if access.is_local else f"sk-{access.token}")


class Server:
    def __init__(self, assistant: Assistant, name: str, key: str | None, max_request_mb: float) -> None:
        """`name` is what the model is listed as. Without a `key`, only requests for a loopback address are served."""
        self._assistant, self._name, self._max_request_mb = assistant, name, max_request_mb
        self._key, self._access = key, Access(frozenset({"localhost"}), is_local=True, token=key or "")
        self._histories: Histories = {}
        self._warned: set[str] = set()
        self.failure: asyncio.Future[RunError] = asyncio.get_running_loop().create_future()
        """Gets the error after which the engine answers no more requests."""

    @asynccontextmanager
    async def listening(self, host: str, port: int) -> AsyncIterator[str]:
        """Yield the origin."""
        runner = routes.app_runner(self._serve, self._max_request_mb)
        try:
            try:
                origin = await routes.listen(runner, host, port)
            except (OSError, UnicodeError, OverflowError) as error:
                raise InputError(f"Cannot listen on {host!r}, port {port}: {error}. See --host and --port.") from None
            yield origin
        finally:
            await runner.cleanup()

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        route = routes.route_of(request)
        try:
            self._admit(request)
            if (request.method, route) == ("GET", "models"):
                return web.json_response(routes.model_list(self._name))
            body = await routes.read_request(request)
            question = self._read(body)
            if route == routes.COUNT_TOKENS:
                return web.json_response({"input_tokens": len(question.request.ids)})
            if body.stream:
                return await self._stream(request, body, question)
            return web.json_response(self._answer(body, question, await self._assistant.reply(question)))
        except Exception as error:
            refusal = self._report(error)
            return web.json_response(routes.APIS.get(route, ApiRequest).error(refusal), status=refusal.status)

    def _admit(self, request: web.Request) -> None:
        """Browsers name a page's origin in every POST. A site that points its name at this machine shows in Host."""
        if "origin" in request.headers:
            raise ApiError(403, "forbidden", "This server takes no requests from web pages.")
        if self._key is None and not self._access.allows_host(request.headers.get("host", "")):
            raise ApiError(403, "forbidden", f"Call this server as localhost, or start it with {KEY_VARIABLE} set.")
        if self._key is not None and not any(map(self._access.allows_token, routes.keys_of(request))):
            raise ApiError(401, "invalid_api_key", "The key is not that of this server.")

    def _read(self, body: ApiRequest) -> Question:
        usual = self._assistant.sampling
        try:
            choices = _Choices.model_validate(vars(usual) | body.extra)
        except ValidationError as error:
            raise routes.refusal_of(error) from None
        for name in {*body.ignored(), *body.overridden(usual)} - _Choices.model_fields.keys() - self._warned:
            if len(self._warned) < _MAX_WARNINGS:
                self._warned.add(name)
                log.warning("A request has %.80r, which has no effect here.", name)
        return self._assistant.read(body.ask(self._histories), choices.over(usual), choices.seed)

    def _answer(self, body: ApiRequest, question: Question, reply: Reply) -> Json:
        answer = body.answer(reply, question.request.id, self._histories)
        while len(self._histories) > _KEPT_RESPONSES:
            del self._histories[next(iter(self._histories))]
        return answer

    async def _stream(self, request: web.Request, body: ApiRequest, question: Question) -> web.StreamResponse:
        sample, answer = partial(self._assistant.reply, question), partial(self._answer, body, question)
        answering = Answering(body, question.request.id, len(question.request.ids), sample, answer, self._report)
        return await answering.respond(request)

    def _report(self, error: Exception) -> ApiError:
        refusal = routes.as_api_error(error)
        if isinstance(error, RunError):
            settle(self.failure, error)
        elif refusal.status >= 500:
            log.warning("A request failed. %s", refusal)
        return refusal
