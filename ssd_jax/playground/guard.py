"""Lets through only the requests that the page makes.

Gradio also has routes that serve, receive and fetch files, and it would open a file or an address
that came in place of a field's value. An allowlist stays safe when a release adds another route.
"""

import json
import re

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MOST_BYTES = 100_000
_READS = re.compile(
    r"/(|config|theme\.css|favicon\.ico|(assets|static|svelte)/.+"
    r"|gradio_api/(startup-events|queue/data|heartbeat/\w+))"
)
_WRITES = re.compile(r"/gradio_api/(queue/join|cancel|reset)")


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            app = await self._app_for(Request(scope, receive))
            await app(scope, receive, send)

    async def _app_for(self, request: Request) -> ASGIApp:
        routes = {"GET": _READS, "HEAD": _READS, "POST": _WRITES}.get(request.method)
        is_saved_state = "deep_link" in request.query_params  # which Gradio reads from a file
        if is_saved_state or not (routes and routes.fullmatch(request.scope["path"])):
            return _refusal(404, "The playground has no such page.")
        if routes is _READS:
            return self._app
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > MOST_BYTES:
                return _refusal(413, f"A request may have {MOST_BYTES:,} bytes.")
        if not _has_plain_values(body):
            return _refusal(400, "A field holds a text or a number.")

        async def again() -> Message:
            return {"type": "http.request", "body": body}

        return lambda scope, _, send: self._app(scope, again, send)


def _has_plain_values(body: bytes) -> bool:
    try:
        return not any(isinstance(x, dict | list) for x in json.loads(body).get("data", []))
    except (ValueError, TypeError, AttributeError, RecursionError):
        return False


def _refusal(status: int, reason: str) -> ASGIApp:
    return JSONResponse({"detail": reason}, status)
