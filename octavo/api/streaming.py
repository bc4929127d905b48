"""The response classes for streaming. They are the same for every protocol."""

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
    """A response that is made, and sent, inside an async context manager.

    The context holds a resource, such as a generation, until the last byte is sent or the request
    is cancelled.
    """

    def __init__(self, scoped: Callable[[], AbstractAsyncContextManager[Response]]) -> None:
        super().__init__()
        self._scoped = scoped

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._scoped() as response:
            await response(scope, receive, send)


class EventStream(Response):
    """A stream of server-sent events (SSE). Each item of `events` is one write of whole events.

    After `seconds` of silence it writes what `keep_alive` returns, so that neither proxies nor
    clients hang up.
    """

    def __init__(
        self,
        events: AsyncIterator[str],
        keep_alive: Callable[[], str],
        seconds: float | None = None,
    ) -> None:
        super().__init__()
        self._keep_alive, self._seconds = keep_alive, seconds or _KEEP_ALIVE_SECONDS
        self._events, self._written_at = events, time.monotonic()
        self._writing = asyncio.Lock()  # numbered events must leave in the order they were made

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        heartbeat = asyncio.create_task(self._fill_silences(send))
        try:
            async for text in self._events:
                if text:
                    await self._write(send, text)
        finally:
            heartbeat.cancel()
        await send({"type": "http.response.body"})

    async def _fill_silences(self, send: Send) -> None:
        while True:
            if (wait := self._written_at + self._seconds - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            elif self._writing.locked():  # the client is slow, and the write may be the last
                await asyncio.sleep(self._seconds)
            else:
                await self._write(send, self._keep_alive())

    async def _write(self, send: Send, text: str) -> None:
        async with self._writing:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            self._written_at = time.monotonic()
