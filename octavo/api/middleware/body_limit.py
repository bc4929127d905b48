"""Limits the size of a request's body, and the memory that all open requests' bodies hold."""

import collections

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo.api.errors import error_response
from octavo.api.middleware.disconnect import run_until_disconnect
from octavo.api.scope import CALLER
from octavo.errors import OverloadedError, RequestError, TooLargeError

LARGEST_BODY = 16 << 20  # bytes, as are the other limits
_MAX_HELD = 32 * LARGEST_BODY  # in the bodies of all open requests
_SHARES = 32  # a tenant that holds no more than one share of `_MAX_HELD` is never refused
_SMALL_BODY = 64 << 10  # is let in however much the others hold
_MAX_DISCARDED = 4 * LARGEST_BODY  # read and thrown away from a request that is refused


class BodyLimitMiddleware:
    """Reads the whole body before the route runs, and refuses it as soon as it passes a limit."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        # The bytes in the bodies of each tenant's open requests.
        self._held: collections.Counter[str] = collections.Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, parts, size, more = Headers(scope=scope), [], 0, True
        declared = headers.get("content-length", "")
        tenant = scope[CALLER].tenant if CALLER in scope else ""
        try:
            error = self._check_size(tenant, int(declared)) if declared.isdecimal() else None
            while more and not error:
                message = await receive()
                if message["type"] == "http.disconnect":
                    return None
                parts.append(message.get("body", b""))
                size, more = size + len(parts[-1]), message.get("more_body", False)
                self._held[tenant] += len(parts[-1])
                error = self._check_size(tenant, size)
            if not error:
                parts = [b"".join(parts)]  # frees the pieces
                return await run_until_disconnect(self._app, scope, parts[0], receive, send)
        finally:
            self._held[tenant] -= size
        parts.clear()
        # A client that is still sending when its connection closes never sees the error.
        while more and size < _MAX_DISCARDED and headers.get("connection") == "close":
            message = await receive()
            size, more = size + len(message.get("body", b"")), message.get("more_body", False)
        return await error_response(scope, error)(scope, receive, send)

    def _check_size(self, tenant: str, size: int) -> RequestError | None:
        """Returns the 413 or 429 for a body of this size, or None if it is within the limits."""
        if size > LARGEST_BODY:
            return TooLargeError(f"The body is over {LARGEST_BODY >> 20} MiB.")
        is_over_share = size > _SMALL_BODY and self._held[tenant] > _MAX_HELD // _SHARES
        if is_over_share and self._held.total() > _MAX_HELD:
            message = "Too many large requests are under way. Try again shortly."
            return OverloadedError(message, code="queue_full")
        return None
