"""HTTP plumbing that no dialect has a say in."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

_KEEP_ALIVE_SECONDS = 5
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ScopedResponse(Response):
    """A response that holds something for exactly as long as it is being made and sent."""

    def __init__(self, scoped: Callable[[], AbstractAsyncContextManager[Response]]) -> None:
        super().__init__()
        self._scoped = scoped

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._scoped() as response:
            await response(scope, receive, send)


class EventStream(Response):
    """Each item is one write of whole events. Comments fill a silence, or proxies would hang up."""

    def __init__(
        self, events: AsyncIterator[str], seconds: float | None = None, comment: str = "keep-alive"
    ) -> None:
        super().__init__()
        self._seconds, self._comment = seconds or _KEEP_ALIVE_SECONDS, comment
        self._events, self._written_at = events, time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        pulse = asyncio.create_task(self._keep_alive(send))
        try:
            async for text in self._events:
                if text:
                    await self._write(send, text)
        finally:
            pulse.cancel()
        await send({"type": "http.response.body"})

    async def _keep_alive(self, send: Send) -> None:
        while True:
            if (wait := self._written_at + self._seconds - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            else:
                await self._write(send, f": {self._comment}\n\n")

    async def _write(self, send: Send, text: str) -> None:
        self._written_at = time.monotonic()
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
