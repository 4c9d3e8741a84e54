"""Serve the chat endpoint over HTTP. A request's key says which rollout it belongs to, and reaches nothing else."""

import asyncio
import json
import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web
from pydantic import ValidationError

from rollwright.agents.config import AgentConfig
from rollwright.agents.endpoint.anthropic import Messages
from rollwright.agents.endpoint.api import POLICY, ApiError, ApiRequest, Histories, event
from rollwright.agents.endpoint.completions import Completions
from rollwright.agents.endpoint.model_names import ModelNames
from rollwright.agents.endpoint.responses import Responses
from rollwright.agents.messages import LimitReached, Refused, Reply
from rollwright.agents.session import Session
from rollwright.core.errors import InputError

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0
_COUNT_TOKENS = "messages/count_tokens"
_APIS: dict[str, type[ApiRequest]] = {
    "chat/completions": Completions,
    "responses": Responses,
    "messages": Messages,
    _COUNT_TOKENS: Messages,
}
_MODELS = {"object": "list", "data": [{"id": POLICY, "object": "model", "created": 0, "owned_by": "rollwright"}]}
_MAX_WARNINGS = 20


@dataclass(frozen=True)
class _Caller:
    session: Session
    histories: Histories = field(default_factory=dict)


class Endpoint:
    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        app = web.Application(client_max_size=int(config.max_request_mb * 1e6))
        app.router.add_route("*", "/{path:.*}", self._serve)
        # A request whose client has gone is cancelled, so that no reply is trained that nobody saw.
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        self._callers: dict[str, _Caller] = {}
        self._warned: set[str] = set()
        self.origin, self.unknown_keys = "", 0
        self.names = ModelNames(config.policy_names)

    async def start(self) -> None:
        listen = self._config.listen
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, listen, 0, backlog=4096).start()
        except (OSError, UnicodeError) as error:
            raise InputError(f"The chat endpoint cannot listen on {listen!r} (agent.listen): {error}") from None
        host, port = self._runner.addresses[0][:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.origin = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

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
        route = "/".join(part for part in request.path.split("/") if part not in ("", "v1"))
        api = _APIS.get(route, ApiRequest)
        keys = request.headers.get("x-api-key", ""), request.headers.get("authorization", "").removeprefix("Bearer ")
        caller = next((self._callers[key] for key in keys if key in self._callers), None)
        if caller is None:
            self.unknown_keys += 1
            self._warn_once("key", "The chat endpoint had a request without the key of a running rollout.")
            refusal = ApiError(401, "invalid_api_key", "The key is not that of a running rollout.")
            return web.json_response(api.error(refusal), status=refusal.status)
        if (request.method, route) == ("GET", "models"):
            return web.json_response(_MODELS)
        try:
            if api is ApiRequest or request.method != "POST":
                only = f"only POST to /v1/{', /v1/'.join(_APIS)}"
                raise ApiError(404, "not_found", f"There is no {request.method} {request.path:.80}, {only}.")
            body = await self._read(request, api, caller.session)
            if route == _COUNT_TOKENS:
                return web.json_response({"input_tokens": caller.session.count_tokens(body.ask(caller.histories))})
            self.names.require_policy(body.model)
            return await self._answer(request, body, caller)
        except Exception as error:
            refusal = self._report(error, caller.session)
            return web.json_response(api.error(refusal), status=refusal.status, headers={"x-should-retry": "false"})

    async def _read(self, request: web.Request, api: type[ApiRequest], session: Session) -> ApiRequest:
        try:
            body = api.model_validate_json(await request.read())
        except web.HTTPRequestEntityTooLarge:
            limit = f"{self._config.max_request_mb:g} MB (agent.max_request_mb)"
            raise ApiError(413, "request_too_large", f"The request is larger than {limit}.") from None
        except ValidationError as error:
            first = error.errors()[0]
            raise Refused(f"{first['loc'][0] if first['loc'] else 'The request'}: {first['msg']}.") from None
        body.refuse_unsupported()
        if names := ", ".join(body.overridden(session.attempt.sampling)):
            self._warn_once("sampling", f"The agent sets {names}. The run's sampling settings are used instead.")
        for name in body.ignored():
            self._warn_once(f"field {name}", f"The agent's requests have {name!r:.80}, which has no effect here.")
        return body

    async def _answer(self, request: web.Request, body: ApiRequest, caller: _Caller) -> web.StreamResponse:
        """Ask the model. While it waits, send keep-alive bytes, so that no client times out and asks again."""
        content_type = "text/event-stream" if body.stream else "application/json"
        response = web.StreamResponse(headers={"content-type": content_type})
        replying: asyncio.Task[Reply] = asyncio.create_task(caller.session.chat(body.ask(caller.histories)))
        try:
            while not (await asyncio.wait([replying], timeout=KEEP_ALIVE_SECONDS))[0]:
                await response.prepare(request)
                await response.write(b": waiting\n\n" if body.stream else b" ")
            if replying.cancelled():
                raise Refused("The rollout has ended.")
            answer = body.answer(replying.result(), secrets.token_hex(12), caller.histories)
            await response.prepare(request)
            text = "".join(body.events(answer)) if body.stream else json.dumps(answer)
            await response.write(text.encode())
        except Exception as error:
            if not response.prepared:
                raise
            if isinstance(error, ConnectionResetError):
                return response
            # The status has been sent. A client whose connection breaks asks again, and is then refused at once.
            described = body.error(self._report(error, caller.session))
            if body.stream:
                await response.write(event({"type": "error", **described}).encode())
            elif request.transport is not None:
                request.transport.abort()
        finally:
            replying.cancel()
        return response

    def _report(self, error: Exception, session: Session) -> ApiError:
        refusal = _as_api_error(error)
        if refusal.counts and session.is_open and not self.names.conflict.done():  # the run reports a conflict itself
            session.counts["refused_requests"] += 1
            self._warn_once(refusal.code, f"The chat endpoint refused a request. {refusal}")
        return refusal

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(topic)
            log.warning("%s", message)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, LimitReached):
        code = "context_length_exceeded" if error.of_context else "rollout_limit"
        return ApiError(400, code, str(error), counts=False)
    if isinstance(error, Refused | web.RequestPayloadError):
        return ApiError(400, "invalid_request", str(error))
    return ApiError(500, "server_error", f"{type(error).__name__}: {error}")
