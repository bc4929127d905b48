"""Keeps a client that has stopped reading from filling the ingress with events."""

import asyncio
import functools
import logging
from collections.abc import Sized
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_MOST_UNSENT = 16  # messages of one response


class BackPressure:
    """Makes `send` wait for a slow client, so that its answer gathers as text and not as events.

    Serve's own `send` only appends to a queue, which gRPC's flow control stops from draining.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        unsent = _queue_behind(send) if scope["type"] == "http" else ()

        async def patient_send(message: Message) -> None:
            await send(message)
            while len(unsent) > _MOST_UNSENT:
                await asyncio.sleep(0.05)

        await self._app(scope, receive, patient_send)


def _queue_behind(send: Any) -> Sized:
    try:
        cell = send.__closure__[send.__code__.co_freevars.index("result_queue")]
        queue: Sized = cell.cell_contents._message_queue
    except (AttributeError, ValueError):
        _warn_of_no_back_pressure()
        return ()
    return queue


@functools.cache
def _warn_of_no_back_pressure() -> None:
    logging.getLogger("ray.serve").warning("this front end of Serve hides a slow client from us")
