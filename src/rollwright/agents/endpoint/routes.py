"""Read HTTP requests for the chat APIs. The training endpoint and `rollwright serve` have these routes in common."""

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from rollwright.agents.endpoint.anthropic import Messages
from rollwright.agents.endpoint.api import ApiError, ApiRequest, Json
from rollwright.agents.endpoint.completions import Completions
from rollwright.agents.endpoint.responses import Responses
from rollwright.agents.messages import LimitReached, Refused

COUNT_TOKENS = "messages/count_tokens"
APIS: dict[str, type[ApiRequest]] = {
    "chat/completions": Completions,
    "responses": Responses,
    "messages": Messages,
    COUNT_TOKENS: Messages,
}
_DO_NOT_RETRY = "Calls that exceed context limits or a rollout's limits fail on every try."
"""LiteLLM reads "exceed context limit" as a full context, the only status 400 that mini-swe-agent does not retry."""


def app_runner(handler: Handler, max_request_mb: float) -> web.AppRunner:
    """Make a server that gives every request to `handler`, and cancels one whose client has gone.

    That frees the request's place in the engine, and in training it keeps out a reply that nobody saw.
    """
    app = web.Application(client_max_size=int(max_request_mb * 1e6))
    app.router.add_route("*", "/{path:.*}", handler)
    return web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)


async def listen(runner: web.AppRunner, host: str, port: int) -> str:
    """Start the server, and return the origin at which this machine reaches it."""
    await runner.setup()
    await web.TCPSite(runner, host, port, backlog=4096).start()
    host, port = runner.addresses[0][:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def route_of(request: web.Request) -> str:
    """Return the path without `/v1`, since clients differ in whether they add that to the base URL."""
    return "/".join(part for part in request.path.split("/") if part not in ("", "v1"))


def keys_of(request: web.Request) -> tuple[str, str]:
    """Return the keys in Anthropic's header and in OpenAI's."""
    return request.headers.get("x-api-key", ""), request.headers.get("authorization", "").removeprefix("Bearer ")


def model_list(name: str) -> Json:
    """Return the answer to `GET /v1/models`, with the fields of both OpenAI's list and Anthropic's."""
    for_openai = {"object": "model", "created": 0, "owned_by": "rollwright"}
    for_anthropic = {"type": "model", "created_at": "1970-01-01T00:00:00Z", "display_name": name, "lifecycle": "active"}
    return {"object": "list", "data": [{"id": name, **for_openai, **for_anthropic}], "has_more": False}


async def read_request(request: web.Request) -> ApiRequest:
    api = APIS.get(route_of(request))
    if api is None or request.method != "POST":
        only = f"only POST to /v1/{', /v1/'.join(APIS)}"
        raise ApiError(404, "not_found", f"There is no {request.method} {request.path:.80}, {only}.")
    try:
        body = api.model_validate_json(await request.read())
    except web.HTTPRequestEntityTooLarge:
        limit = f"{request.client_max_size / 1e6:g} MB (agent.max_request_mb)"
        raise ApiError(413, "request_too_large", f"The request is larger than {limit}.") from None
    except ValidationError as error:
        raise refusal_of(error) from None
    body.refuse_unsupported()
    return body


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, LimitReached):
        code = "context_length_exceeded" if error.of_context else "rollout_limit"
        return ApiError(400, code, f"{error} {_DO_NOT_RETRY}", counts=False)
    if isinstance(error, Refused | web.RequestPayloadError):
        return ApiError(400, "invalid_request", str(error))
    return ApiError(500, "server_error", f"{type(error).__name__}: {error}")


def refusal_of(error: ValidationError) -> Refused:
    first = error.errors()[0]
    return Refused(f"{first['loc'][0] if first['loc'] else 'The request'}: {first['msg']}.")
