"""Serve the chat endpoint over HTTP. A request's key says which rollout it belongs to, and reaches nothing else."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from aiohttp import web

from rollwright.agents.config import AgentConfig
from rollwright.agents.endpoint.answering import Answering
from rollwright.agents.endpoint.api import POLICY, ApiError, ApiRequest, Histories
from rollwright.agents.endpoint.model_names import ModelNames
from rollwright.agents.endpoint.routes import (
    APIS,
    COUNT_TOKENS,
    app_runner,
    as_api_error,
    keys_of,
    listen,
    model_list,
    read_request,
    route_of,
)
from rollwright.agents.session import Session
from rollwright.core.errors import InputError

log = logging.getLogger(__name__)

_MAX_WARNINGS = 20


@dataclass(frozen=True)
class _Caller:
    session: Session
    histories: Histories = field(default_factory=dict)


class Endpoint:
    """The HTTP server through which agents call the policy. All the rollouts of a process share it."""

    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self._runner = app_runner(self._serve, config.max_request_mb)
        self._callers: dict[str, _Caller] = {}
        self._warned: set[str] = set()
        self.origin, self.unknown_keys = "", 0
        self.names = ModelNames(config.policy_names)

    async def start(self) -> None:
        host = self._config.listen
        try:
            self.origin = await listen(self._runner, host, 0)
        except (OSError, UnicodeError) as error:
            raise InputError(f"The chat endpoint cannot listen on {host!r} (agent.listen): {error}") from None

    async def close(self) -> None:
        await self._runner.cleanup()

    @contextmanager
    def serving(self, session: Session) -> Iterator[str]:
        """Yield the key by which requests reach this rollout's session."""
        key = f"sk-{secrets.token_hex(24)}"
        self._callers[key] = _Caller(session)
        try:
            yield key
        finally:
            del self._callers[key]

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        route = route_of(request)
        api = APIS.get(route, ApiRequest)
        caller = next((self._callers[key] for key in keys_of(request) if key in self._callers), None)
        if caller is None:
            self.unknown_keys += 1
            self._warn_once("key", "The chat endpoint had a request without the key of a running rollout.")
            refusal = ApiError(401, "invalid_api_key", "The key is not that of a running rollout.")
            return web.json_response(api.error(refusal), status=refusal.status)
        if (request.method, route) == ("GET", "models"):
            return web.json_response(model_list(POLICY))
        try:
            body = await self._read(request, caller.session)
            if route == COUNT_TOKENS:
                return web.json_response({"input_tokens": caller.session.count_tokens(body.ask(caller.histories))})
            self.names.require_policy(body.model)
            return await self._answer(request, body, caller)
        except Exception as error:
            refusal = self._report(error, caller.session)
            return web.json_response(api.error(refusal), status=refusal.status, headers={"x-should-retry": "false"})

    async def _read(self, request: web.Request, session: Session) -> ApiRequest:
        body = await read_request(request)
        if names := ", ".join(body.overridden(session.attempt.sampling)):
            self._warn_once("sampling", f"The agent sets {names}. The run's sampling settings are used instead.")
        for name in body.ignored():
            self._warn_once(f"field {name}", f"The agent's requests have {name!r:.80}, which has no effect here.")
        return body

    async def _answer(self, request: web.Request, body: ApiRequest, caller: _Caller) -> web.StreamResponse:
        session, name = caller.session, secrets.token_hex(12)
        call = session.read(body.ask(caller.histories))
        answer = partial(body.answer, name=name, histories=caller.histories)
        report = partial(self._report, session=session)
        answering = Answering(body, name, len(call.input.ids), partial(session.reply, call), answer, report)
        return await answering.respond(request)

    def _report(self, error: Exception, session: Session) -> ApiError:
        refusal = as_api_error(error)
        if refusal.counts and session.is_open and not self.names.conflict.done():  # the run reports a conflict itself
            session.counts["refused_requests"] += 1
            self._warn_once(refusal.code, f"The chat endpoint refused a request. {refusal}")
        return refusal

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(topic)
            log.warning("%s", message)
