"""Graceful shutdown: refuses new requests, and lets the open ones finish for a while."""

import asyncio
import contextlib
import json
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.api.middleware.body_limit import error_response, path_of
from octavo.api.protocols.openai import response as openai_response
from octavo.errors import RequestError, UnavailableError

_ERROR_SECONDS = 1  # for the requests that are failed to write their error


def shutting_down() -> RequestError:
    return UnavailableError("The server is shutting down. Try again.", code="shutting_down")


class Drain:
    """Tracks an ingress's open POST requests, so that it can wait for them and then end them."""

    def __init__(self, fail_all: Callable[[RequestError], None] = lambda error: None) -> None:
        """`fail_all` ends each generation with the error, which its protocol then words."""
        self.begun, self._fail_all = False, fail_all
        self._open: set[asyncio.Timeout] = set()
        self._idle = asyncio.Event()

    async def __call__(self, grace_seconds: float) -> int:
        """Returns once no request is open, with how many there were."""
        self.begun, count = True, len(self._open)
        await self._wait(grace_seconds)
        self._fail_all(shutting_down())
        await self._wait(_ERROR_SECONDS)
        for limit in self._open:
            limit.reschedule(0)
        await self._wait(_ERROR_SECONDS)
        return count

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def tracked(scope: Scope, receive: Receive, send: Send) -> None:
            is_work = scope.get("method") == "POST" and not path_of(scope).startswith("/abort/")
            if not is_work:
                await app(scope, receive, send)
            elif self.begun:
                await error_response(scope, shutting_down())(scope, receive, send)
            else:
                await self._run(app, scope, receive, send)

        return tracked

    async def _wait(self, seconds: float) -> None:
        if self._open:
            self._idle.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), seconds)

    async def _run(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        content_type: bytes | None = None  # until the response has begun

        async def noting(message: Message) -> None:
            nonlocal content_type
            if message["type"] == "http.response.start":
                content_type = dict(message["headers"]).get(b"content-type", b"")
            await send(message)

        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._open.add(limit)
                await app(scope, receive, noting)
        except TimeoutError:
            if limit.expired() and content_type is None:
                await error_response(scope, shutting_down())(scope, receive, send)
            elif limit.expired() and content_type and b"text/event-stream" in content_type:
                error = json.dumps(openai_response.error_body(shutting_down()))
                await send(
                    {"type": "http.response.body", "body": f"\n\ndata: {error}\n\n".encode()}
                )
            else:
                raise
        finally:
            self._open.discard(limit)
            if not self._open:
                self._idle.set()
