"""Serve the page and its answers over HTTP."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from rollwright.core.errors import InputError
from rollwright.runs.files import to_json
from rollwright.viewer.access import Access
from rollwright.viewer.answers import ANSWERS, BadQuery, number, status
from rollwright.viewer.images import read_image
from rollwright.viewer.page import build_page
from rollwright.viewer.run import Run

_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@asynccontextmanager
async def serving(runs: Sequence[Run], host: str, port: int, access: Access) -> AsyncIterator[str]:
    """Serve the runs, and give the address to open."""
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
        code = getattr(error, "errno", None) or 0
        raise InputError(
            f"Cannot listen on {host}, port {port}: {os.strerror(code) if code > 0 else error}. "
            "Choose another --host or --port; with --port 0 any free one is taken."
        ) from error


def _application(runs: Sequence[Run], access: Access) -> web.Application:
    html, policy = build_page()

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not access.knows_host(request.headers.get("Host", "")):
            raise web.HTTPForbidden(text="The viewer does not answer to that host name. Use the address it printed.")
        if not access.takes_token(request.query.get("token", "")):
            raise web.HTTPUnauthorized(text="The token is missing or wrong. Use the address that the viewer printed.")
        try:
            return await handler(request)
        except BadQuery as error:
            raise web.HTTPBadRequest(text=str(error)) from error
        except (InputError, OSError) as error:
            raise web.HTTPInternalServerError(text=str(error)) from error

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS | {"Content-Security-Policy": f"{policy}; frame-ancestors 'none'"})

    def run_of(request: web.Request) -> Run:
        index = number(request.query, "run")
        if index >= len(runs):
            raise web.HTTPNotFound(text="There is no such run.")
        return runs[index]

    async def front(_: web.Request) -> web.Response:
        return web.Response(text=html, content_type="text/html")

    def read(request: web.Request) -> str:
        question = request.match_info["question"]
        if question == "runs":
            return to_json([status(run) for run in runs])
        if question not in ANSWERS:
            raise web.HTTPNotFound
        return to_json(ANSWERS[question](run_of(request), request.query))

    async def answer(request: web.Request) -> web.Response:
        return web.json_response(text=await asyncio.to_thread(read, request))

    async def image(request: web.Request) -> web.Response:
        found = await asyncio.to_thread(read_image, run_of(request), request.query.get("name", ""))
        if found is None:
            raise web.HTTPNotFound(text="The run has no such image.")
        return web.Response(body=found[0], content_type=found[1])

    application = web.Application(middlewares=[guard])
    application.on_response_prepare.append(add_headers)
    application.add_routes([web.get("/", front), web.get("/api/image", image), web.get("/api/{question}", answer)])
    return application
