"""Reads a request's body within limits, and words the errors of what runs before any route."""

import asyncio
import collections

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.api.errors import status_of
from octavo.api.protocols.anthropic import response as anthropic_response
from octavo.api.protocols.openai import response as openai_response
from octavo.errors import OverloadedError, RequestError, TooLargeError

REQUEST_STATS = "octavo.account"  # in the scope of a POST
CALLER = "octavo.caller"  # in the scope of a request that needs a key and was let in
LARGEST_BODY = 16 << 20
_SMALL_BODY = 64 << 10  # is let in however much the others hold
_MAX_HELD = 32 * LARGEST_BODY
_MAX_DISCARDED = 4 * LARGEST_BODY


def error_response(scope: Scope, error: RequestError) -> Response:
    if request_stats := scope.get(REQUEST_STATS):
        request_stats.error = error
    protocol = anthropic_response if path_of(scope).startswith("/v1/messages") else openai_response
    headers = {"Retry-After": "1"} if status_of(error) in (429, 503) else {}
    headers |= {"WWW-Authenticate": "Bearer"} if status_of(error) == 401 else {}
    return JSONResponse(protocol.error_body(error), status_of(error), headers)


class ReadBody:
    """Reads a bounded body, then cancels the route if the client leaves. Serve may fail to."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        # Bytes, by tenant, in the bodies of all requests that are not over.
        self._held: collections.Counter[str] = collections.Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, parts, size, more = Headers(scope=scope), [], 0, True
        declared = headers.get("content-length", "")
        tenant = scope[CALLER].tenant if CALLER in scope else ""
        try:
            error = self._refusal(tenant, int(declared)) if declared.isdecimal() else None
            while more and not error:
                message = await receive()
                if message["type"] == "http.disconnect":
                    return None
                parts.append(message.get("body", b""))
                size, more = size + len(parts[-1]), message.get("more_body", False)
                self._held[tenant] += len(parts[-1])
                error = self._refusal(tenant, size)
            if not error:
                parts = [b"".join(parts)]
                return await self._run(scope, parts[0], receive, send)
        finally:
            self._held[tenant] -= size
        parts.clear()
        # Closing on a client that is still sending would lose it the answer.
        while more and size < _MAX_DISCARDED and headers.get("connection") == "close":
            message = await receive()
            size, more = size + len(message.get("body", b"")), message.get("more_body", False)
        return await error_response(scope, error)(scope, receive, send)

    def _refusal(self, tenant: str, size: int) -> RequestError | None:
        if size > LARGEST_BODY:
            return TooLargeError(f"The body is over {LARGEST_BODY >> 20} MiB.")
        is_over_share = size > _SMALL_BODY and self._held[tenant] > _MAX_HELD // 32
        if is_over_share and self._held.total() > _MAX_HELD:
            message = "Too many large requests are under way. Try again shortly."
            return OverloadedError(message, code="queue_full")
        return None

    async def _run(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, replay.get, send))
        departure = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            departure.cancel()
            route.cancel()
        return route.result() if route.done() else None


def wants_page(scope: Scope) -> bool:
    at_root = scope["method"] == "GET" and path_of(scope) in ("", "/")
    return at_root and "text/html" in Headers(scope=scope).get("accept", "").lower()


def path_of(scope: Scope) -> str:
    """Less the application's route prefix."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))
