"""Graceful shutdown: refuses new requests, and gives the open ones a grace period to finish."""

import asyncio
import contextlib
import json
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.api.errors import error_response, openai_error
from octavo.api.scope import path_of
from octavo.errors import RequestError, UnavailableError

_ERROR_SECONDS = 1  # how long a request that was failed gets to send its error


def _shutting_down() -> RequestError:
    return UnavailableError("The server is shutting down. Try again.", code="shutting_down")


class Drain:
    """Tracks an ingress's open POST requests. Calling it drains them; `begun` is then true."""

    def __init__(self, fail_all: Callable[[RequestError], None] = lambda error: None) -> None:
        """`fail_all` ends every generation with an error, which each protocol then writes."""
        self.begun, self._fail_all = False, fail_all
        self._open: set[asyncio.Timeout] = set()  # one for each open request, to cancel it by
        self._idle = asyncio.Event()

    async def __call__(self, grace_seconds: float) -> int:
        """Waits for the open requests, fails those that are left, and returns how many it found."""
        self.begun, count = True, len(self._open)
        await self._wait(grace_seconds)
        self._fail_all(_shutting_down())
        await self._wait(_ERROR_SECONDS)
        for timeout in self._open:  # requests that `fail_all` does not reach, and stuck ones
            timeout.reschedule(0)
        await self._wait(_ERROR_SECONDS)
        return count

    def middleware(self, app: ASGIApp) -> ASGIApp:
        """Wraps `app` so that each POST but an abort is tracked, or refused during a drain."""

        async def tracked(scope: Scope, receive: Receive, send: Send) -> None:
            is_tracked = scope.get("method") == "POST" and not path_of(scope).startswith("/abort/")
            if not is_tracked:
                await app(scope, receive, send)
            elif self.begun:
                await error_response(scope, _shutting_down())(scope, receive, send)
            else:
                await self._run(app, scope, receive, send)

        return tracked

    async def _wait(self, seconds: float) -> None:
        """Waits until no request is open, but no longer than `seconds`."""
        if self._open:
            self._idle.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), seconds)

    async def _run(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs one request. If the drain cancels it, sends a 503 or ends its stream in an error."""
        content_type: bytes | None = None  # until the response has begun

        async def send_and_note_start(message: Message) -> None:
            nonlocal content_type
            if message["type"] == "http.response.start":
                content_type = dict(message["headers"]).get(b"content-type", b"")
            await send(message)

        timeout = asyncio.timeout(None)
        try:
            async with timeout:
                self._open.add(timeout)
                await app(scope, receive, send_and_note_start)
        except TimeoutError:
            if timeout.expired() and content_type is None:
                await error_response(scope, _shutting_down())(scope, receive, send)
            elif timeout.expired() and content_type and b"text/event-stream" in content_type:
                event = f"\n\ndata: {json.dumps(openai_error(_shutting_down()))}\n\n"
                await send({"type": "http.response.body", "body": event.encode()})
            else:
                raise
        finally:
            self._open.discard(timeout)
            if not self._open:
                self._idle.set()
