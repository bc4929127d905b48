"""Carries an HTTP request and its response as one call, in the form of their ASGI messages."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope

from octavo.rpc.client import Client
from octavo.rpc.codec import Method
from octavo.rpc.connection import WINDOW_BYTES, Call

HTTP: Method[Any, Any] = Method("http", Any, Any)
_SCOPE_KEYS = (
    *("type", "asgi", "http_version", "method", "scheme", "headers", "client", "server"),
    *("path", "raw_path", "root_path", "query_string"),
)


async def forward(client: Client, scope: Scope, receive: Receive) -> AsyncGenerator[Message, None]:
    """Sends a request to a server, and yields the messages of its response.

    They end early if the HTTP client disconnects. Raises `ConnectionError` if the server is lost.
    """

    async def send_body() -> None:
        while (message := await receive())["type"] == "http.request":
            await call.send(message)
        call.close()

    # Started first, so that a body which has arrived leaves in the same write as the scope.
    sender = asyncio.create_task(send_body())
    try:
        call = client.open(HTTP, {key: scope[key] for key in _SCOPE_KEYS if key in scope})
        try:
            async for message in call:
                yield message
        finally:
            call.close()
    finally:
        sender.cancel()


def answer_with(app: ASGIApp) -> Callable[[Scope, Call[Message]], Awaitable[None]]:
    """Returns the server's side of `forward`. The app is cancelled if its client disconnects."""

    async def answer(scope: Scope, call: Call[Message]) -> None:
        async def receive() -> Message:
            return await anext(call, {"type": "http.disconnect"})

        async def send(message: Message) -> None:
            # A large body goes in parts, so that other calls on the connection get their turns.
            body, start = message.get("body", b""), 0
            while len(body) - start > WINDOW_BYTES:
                part = body[start : (start := start + WINDOW_BYTES)]
                await call.send({**message, "body": part, "more_body": True})
            await call.send({**message, "body": body[start:]} if start else message)

        scope["headers"] = list(map(tuple, scope["headers"]))
        await app(scope, receive, send)

    return answer
