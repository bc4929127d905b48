"""Back-pressure: hands a response to Serve's proxy no faster than the client reads it."""

import asyncio
from collections.abc import Collection, Iterator

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.ray_compat import unsent_messages

# How much of one response may wait for the proxy.
_MAX_MESSAGES, _MAX_BYTES = 16, 1 << 20


class BackPressure:
    """ASGI middleware that makes `send` wait while too much of a response is still unsent.

    Serve's own `send` only appends to a queue, and with a slow client gRPC's flow control stops
    that queue from draining. The whole queue later leaves as one message, which the proxy refuses
    if it is over 4 MiB. With this middleware, the unsent answer stays in its `Generation` as merged
    text, and does not pile up in the queue as server-sent events.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        unsent, lock = unsent_messages(send), asyncio.Lock()

        async def send_when_ready(message: Message) -> None:
            async with lock:
                for part in _split(message):
                    wait = 0.001
                    while _is_full(unsent):
                        wait = min(2 * wait, 0.1)
                        await asyncio.sleep(wait)
                    await send(part)

        return await self._app(scope, receive, send_when_ready)


def _split(message: Message) -> Iterator[Message]:
    """Splits a message with a large body into messages of at most `_MAX_BYTES`."""
    body, start = message.get("body", b""), 0
    while len(body) - start > _MAX_BYTES:
        yield {**message, "body": body[start : start + _MAX_BYTES], "more_body": True}
        start += _MAX_BYTES
    yield {**message, "body": body[start:]} if start else message


def _is_full(unsent: Collection[Message]) -> bool:
    size = sum(len(message.get("body", b"")) for message in unsent)
    return len(unsent) >= _MAX_MESSAGES or size >= _MAX_BYTES
