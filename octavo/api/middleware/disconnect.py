"""Cancels a route when its client disconnects, which aborts the request in the engine."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send


async def run_until_disconnect(
    app: ASGIApp, scope: Scope, body: bytes, receive: Receive, send: Send
) -> None:
    """Runs `app` on a body that has been read, and cancels it if the client disconnects first.

    Ray Serve should cancel it too, but may fail to.
    """
    replay: asyncio.Queue[Message] = asyncio.Queue()
    replay.put_nowait({"type": "http.request", "body": body})
    route = asyncio.ensure_future(app(scope, replay.get, send))
    disconnect = asyncio.ensure_future(receive())  # after the body, no other message can come
    try:
        await asyncio.wait([route, disconnect], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect.cancel()
        route.cancel()
    return route.result() if route.done() else None
