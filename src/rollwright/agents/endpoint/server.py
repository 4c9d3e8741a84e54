"""The HTTP server. A request's key says which rollout it belongs to, and reaches nothing else."""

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
from rollwright.agents.endpoint.completions import Completions
from rollwright.agents.endpoint.model_names import ModelNames, UnknownModel
from rollwright.agents.endpoint.responses import Responses
from rollwright.agents.endpoint.wire import POLICY, Body, Json, Kept, NotFound, NoThreads, event
from rollwright.agents.messages import LimitReached, Refused, Reply
from rollwright.agents.session import Session
from rollwright.core.errors import InputError

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0
_COUNTING = "messages/count_tokens"
_APIS: dict[str, type[Body]] = {
    "chat/completions": Completions,
    "responses": Responses,
    "messages": Messages,
    _COUNTING: Messages,
}
_MODELS = {"object": "list", "data": [{"id": POLICY, "object": "model", "created": 0, "owned_by": "rollwright"}]}
_MOST_WARNINGS = 20


@dataclass(frozen=True)
class _Guest:
    session: Session
    kept: Kept = field(default_factory=dict)


class Endpoint:
    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        app = web.Application(client_max_size=int(config.max_request_mb * 1e6))
        app.router.add_route("*", "/{path:.*}", self._serve)
        # A request whose client has gone is cancelled, so that no reply is trained that nobody saw.
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        self._guests: dict[str, _Guest] = {}
        self._warned: set[str] = set()
        self.origin, self.unknown_keys = "", 0
        self.names = ModelNames(config.policy_names)

    async def start(self) -> None:
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, self._config.listen, 0, backlog=4096).start()
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"The chat endpoint cannot listen on {self._config.listen!r} (agent.listen): {error}"
            ) from None
        host, port = self._runner.addresses[0][:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.origin = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def close(self) -> None:
        await self._runner.cleanup()

    @contextmanager
    def serving(self, session: Session) -> Iterator[str]:
        self._guests[key := f"sk-{secrets.token_hex(24)}"] = _Guest(session)
        try:
            yield key
        finally:
            del self._guests[key]

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        route = "/".join(part for part in request.path.split("/") if part not in ("", "v1"))
        api = _APIS.get(route, Body)
        keys = request.headers.get("x-api-key", ""), request.headers.get("authorization", "").removeprefix("Bearer ")
        if (guest := next((self._guests[key] for key in keys if key in self._guests), None)) is None:
            self.unknown_keys += 1
            self._warn_once("key", "The chat endpoint had a request without the key of a running rollout.")
            return web.json_response(
                api.error(401, "invalid_api_key", "The key is not that of a running rollout."), status=401
            )
        if (request.method, route) == ("GET", "models"):
            return web.json_response(_MODELS)
        try:
            if api is Body or request.method != "POST":
                raise NotFound(
                    f"There is no {request.method} {request.path:.80}, only POST to /v1/{', /v1/'.join(_APIS)}."
                )
            body = await self._read(request, api, guest.session)
            if route == _COUNTING:
                return web.json_response({"input_tokens": guest.session.count_tokens(body.ask(guest.kept))})
            self.names.require_policy(body.model)
            return await self._answer(request, body, guest)
        except Exception as error:
            status, described = self._describe(error, api, guest.session)
            return web.json_response(described, status=status, headers={"x-should-retry": "false"})

    async def _read(self, request: web.Request, api: type[Body], session: Session) -> Body:
        try:
            body = api.model_validate_json(await request.read())
        except ValidationError as error:
            first = error.errors()[0]
            raise Refused(f"{first['loc'][0] if first['loc'] else 'The request'}: {first['msg']}.") from None
        body.refuse_the_impossible()
        if names := ", ".join(body.overridden(session.attempt.sampling)):
            self._warn_once("sampling", f"The agent sets {names}. The run's sampling settings are used instead.")
        for name in body.ignored():
            self._warn_once(f"field {name}", f"The agent's requests have {name!r:.80}, which has no effect here.")
        return body

    async def _answer(self, request: web.Request, body: Body, guest: _Guest) -> web.StreamResponse:
        """Through a pause it sends what clients pass over, so that none times out and asks again."""
        response = web.StreamResponse(
            headers={"content-type": "text/event-stream" if body.stream else "application/json"}
        )
        replying: asyncio.Task[Reply] = asyncio.create_task(guest.session.chat(body.ask(guest.kept)))
        try:
            while not (await asyncio.wait([replying], timeout=KEEP_ALIVE_SECONDS))[0]:
                await response.prepare(request)
                await response.write(b": waiting\n\n" if body.stream else b" ")
            if replying.cancelled():
                raise Refused("The rollout has ended.")
            answer = body.answer(replying.result(), secrets.token_hex(12), guest.kept)
            await response.prepare(request)
            await response.write(("".join(body.events(answer)) if body.stream else json.dumps(answer)).encode())
        except Exception as error:
            if not response.prepared:
                raise
            if isinstance(error, ConnectionResetError):
                return response
            # The status has been sent. A client whose connection breaks asks again, and is then refused at once.
            described = self._describe(error, type(body), guest.session)[1]
            if body.stream:
                await response.write(event({"type": "error", **described}).encode())
            elif request.transport is not None:
                request.transport.abort()
        finally:
            replying.cancel()
        return response

    def _describe(self, error: Exception, api: type[Body], session: Session) -> tuple[int, Json]:
        if isinstance(error, LimitReached):
            return 400, api.error(400, "context_length_exceeded" if error.of_context else "rollout_limit", str(error))
        if isinstance(error, NoThreads):
            return 400, api.error(400, "thread_unsupported_request", str(error))
        status, code, message = 500, "server_error", f"{type(error).__name__}: {error}"
        if isinstance(error, web.HTTPRequestEntityTooLarge):
            limit = f"{self._config.max_request_mb:g} MB (agent.max_request_mb)"
            status, code, message = 413, "request_too_large", f"The request is larger than {limit}."
        elif isinstance(error, UnknownModel):
            status, code, message = 404, "model_not_found", str(error)
        elif isinstance(error, NotFound):
            status, code, message = 404, "not_found", str(error)
        elif isinstance(error, Refused | web.RequestPayloadError):
            status, code, message = 400, "invalid_request", str(error)
        if session.is_open and not self.names.conflict.done():  # which the run reports as it stops
            session.counts["refused_requests"] += 1
            self._warn_once(code, f"The chat endpoint refused a request. {message}")
        return status, api.error(status, code, message)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(topic)
            log.warning("%s", message)
