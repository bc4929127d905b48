"""Hands a response to Serve's proxy no faster than the client reads it."""

import asyncio
import functools
import logging
from collections.abc import Collection, Iterator
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_MAX_MESSAGES, _MAX_BYTES = 16, 1 << 20  # that wait for the proxy, of one response


class BackPressure:
    """Makes `send` wait for the client, so that a slow one's answer gathers as text, not as events.

    Serve's own `send` only appends to a queue, which gRPC's flow control stops from draining. All
    that is in the queue then leaves as one message, and the proxy refuses one of over 4 MiB.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        unsent, turn = _queue_behind(send), asyncio.Lock()

        async def patient_send(message: Message) -> None:
            async with turn:
                for part in _parts(message):
                    wait = 0.001
                    while _is_full(unsent):
                        await asyncio.sleep(wait := min(2 * wait, 0.1))
                    await send(part)

        return await self._app(scope, receive, patient_send)


def _parts(message: Message) -> Iterator[Message]:
    body, start = message.get("body", b""), 0
    while len(body) - start > _MAX_BYTES:
        yield {**message, "body": body[start : start + _MAX_BYTES], "more_body": True}
        start += _MAX_BYTES
    yield {**message, "body": body[start:]} if start else message


def _is_full(unsent: Collection[Message]) -> bool:
    size = sum(len(message.get("body", b"")) for message in unsent)
    return len(unsent) >= _MAX_MESSAGES or size >= _MAX_BYTES


def _queue_behind(send: Any) -> Collection[Message]:
    try:
        cell = send.__closure__[send.__code__.co_freevars.index("result_queue")]
        queue: Collection[Message] = cell.cell_contents._message_queue
    except (AttributeError, ValueError):
        _warn_of_no_back_pressure()
        return ()
    return queue


@functools.cache
def _warn_of_no_back_pressure() -> None:
    logging.getLogger("ray.serve").warning("this front end of Serve hides a slow client from us")
