"""A token for all of vLLM's routes. Its own --api-key leaves open those that load weights and call the workers."""

import hmac
import os
from typing import Any

_OPEN = ("/health",)


class RequireToken:
    def __init__(self, app: Any) -> None:
        self._app, self._expected = app, f"Bearer {os.environ['ROLLWRIGHT_ENGINE_TOKEN']}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or scope["path"] in _OPEN or hmac.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b""})
