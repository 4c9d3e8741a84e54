"""Serve the page, and what it asks about the runs, over HTTP."""

import asyncio
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from rollwright.core.errors import InputError
from rollwright.runs.files import to_json
from rollwright.runs.logs import KINDS
from rollwright.viewer import groups, ledger
from rollwright.viewer.access import Access
from rollwright.viewer.curves import read_curves
from rollwright.viewer.images import read_image
from rollwright.viewer.page import build_page
from rollwright.viewer.run import Run
from rollwright.viewer.timeline import read_timeline

Query = Mapping[str, str]

_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@asynccontextmanager
async def serving(runs: Sequence[Run], host: str, port: int, access: Access) -> AsyncIterator[str]:
    """Serve the runs, and yield the address to open."""
    runner = web.AppRunner(_application(runs, access), access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await _listen(runner, host, port)
        name = socket.gethostname() if host in ("", "0.0.0.0", "::") else host
        name = f"[{name}]" if ":" in name else name
        yield f"http://{name}:{runner.addresses[0][1]}/?token={access.token}"
    finally:
        await runner.cleanup()


async def _listen(runner: web.AppRunner, host: str, port: int) -> None:
    if not 0 <= port < 2**16:
        raise InputError(f"--port is {port}, and must be from 0 to 65535.")
    try:
        await web.TCPSite(runner, host, port).start()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error}. "
            "Choose another --host or --port; with --port 0 any free one is taken."
        ) from error


def _application(runs: Sequence[Run], access: Access) -> web.Application:
    html, policy = build_page()

    @web.middleware
    async def authorize(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not access.allows_host(request.headers.get("Host", "")):
            raise web.HTTPForbidden(text="The viewer does not answer to that host name. Use the address it printed.")
        if not access.allows_token(request.query.get("token", "")):
            raise web.HTTPUnauthorized(text="The token is missing or wrong. Use the address that the viewer printed.")
        return await handler(request)

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS | {"Content-Security-Policy": f"{policy}; frame-ancestors 'none'"})

    async def page(_: web.Request) -> web.Response:
        return web.Response(text=html, content_type="text/html")

    async def api(request: web.Request) -> web.Response:
        try:
            return await asyncio.to_thread(_respond, runs, request.match_info["route"], request.query)
        except (InputError, OSError) as error:
            raise web.HTTPInternalServerError(text=str(error)) from error

    application = web.Application(middlewares=[authorize])
    application.on_response_prepare.append(add_headers)
    application.add_routes([web.get("/", page), web.get("/api/{route}", api)])
    return application


def _respond(runs: Sequence[Run], route: str, query: Query) -> web.Response:
    if route == "runs":
        return web.json_response([run.status() for run in runs], dumps=to_json)
    index = _integer(query, "run")
    if index >= len(runs):
        raise web.HTTPNotFound(text="There is no such run.")
    if route != "image":
        return web.json_response(_read(runs[index], route, query), dumps=to_json)
    image = read_image(runs[index], query.get("name", ""))
    if image is None:
        raise web.HTTPNotFound(text="The run has no such image.")
    return web.Response(body=image[0], content_type=image[1])


def _read(run: Run, route: str, query: Query) -> object:
    match route:
        case "curves":
            return read_curves(run)
        case "steps":
            return run.stored_steps()
        case "groups":
            stored = groups.read_groups(run, _kind(query), _integer(query, "step"))
            search, only_written = query.get("search", ""), query.get("scope") == "model"
            return [groups.summarize(group, search, only_written=only_written) for group in stored]
        case "group":
            rows = groups.find_group(run, _kind(query), _integer(query, "step"), query.get("key", ""))
            return [groups.with_tokens(run, row) if "tokens" in query else groups.without_tokens(row) for row in rows]
        case "follow":
            return groups.follow_prompt(run, query.get("prompt", ""), query.get("dataset", ""))
        case "reasons":
            return ledger.drop_reasons(run)
        case "fates":
            return ledger.recent_fates(run, _integer(query, "step"))
        case "place":
            return ledger.find_rollout_file(run, _integer(query, "group"), _integer(query, "step"))
        case "timeline":
            return read_timeline(run, _integer(query, "step"))
    raise web.HTTPNotFound


def _integer(query: Query, name: str) -> int:
    text = query.get(name, "")
    if not text.isdecimal() or len(text) > 15:
        raise web.HTTPBadRequest(text=f"{name} must be a whole number.")
    return int(text)


def _kind(query: Query) -> str:
    if query.get("kind") not in KINDS:
        raise web.HTTPBadRequest(text=f"kind must be one of {', '.join(KINDS)}.")
    return query["kind"]
