"""HTTP plumbing that no dialect has a say in."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.api.openai_responses import error_body
from octavo.errors import RequestError

LARGEST_BODY = 16 << 20


def error_response(error: RequestError) -> Response:
    headers = {"Retry-After": "1"} if error.status in (429, 503) else None
    return JSONResponse(error_body(error), error.status, headers)


class ScopedResponse(Response):
    """A response that holds something for exactly as long as it is being made and sent."""

    def __init__(self, scoped: Callable[[], AbstractAsyncContextManager[Response]]) -> None:
        super().__init__()
        self._scoped = scoped

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._scoped() as response:
            await response(scope, receive, send)


class CancelOnDisconnect:
    """Reads the body, then cancels the route if the client leaves. Serve sometimes fails to."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        body, more = bytearray(), True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > LARGEST_BODY:
                error = RequestError(f"The body is over {LARGEST_BODY >> 20} MiB.", status=413)
                return await error_response(error)(scope, receive, send)

        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": bytes(body)})
        route = asyncio.ensure_future(self._app(scope, replay.get, send))
        departure = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            departure.cancel()
            route.cancel()
        return route.result() if route.done() else None
