"""Opens an account for each POST, and closes it however the request ends."""

import uuid
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.api.errors import status_of
from octavo.api.middleware.body_limit import REQUEST_STATS, path_of
from octavo.frontend.request_stats import CLIENT_CLOSED, RequestStats, StatLogger

_LONGEST = 512  # characters of a header or a path, in the log


class LogRequests:
    """Every POST is logged. Only those to the `counted` paths are in the metrics."""

    def __init__(self, app: ASGIApp, stat_logger: StatLogger, counted: Collection[str]) -> None:
        self._app, self._stat_logger, self._counted = app, stat_logger, counted

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        headers, path = Headers(scope=scope), path_of(scope)
        # Serve's proxy gives every request this header, and puts it on the response too.
        made = None if "x-request-id" in headers else str(uuid.uuid4())
        about = {
            "request_id": made or headers["x-request-id"],
            "client_request_id": headers.get("x-client-request-id"),
            "traceparent": headers.get("traceparent"),
            "path": path,
        }
        request_stats = scope[REQUEST_STATS] = RequestStats(
            self._stat_logger if path in self._counted else None
        )
        status, is_open = CLIENT_CLOSED, True

        def close(status: int) -> None:
            nonlocal is_open
            if is_open:
                is_open = False
                if error := request_stats.failure:  # a stream's may come after its 200
                    status = status_of(error)
                request_stats.close(status, {key: v and v[:_LONGEST] for key, v in about.items()})

        async def noting(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if made:
                    message["headers"] = [*message["headers"], (b"x-request-id", made.encode())]
            elif not message.get("more_body"):
                close(status)  # first, so that a client who has its answer finds it counted
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except Exception:
            close(500)
            raise
        finally:
            close(CLIENT_CLOSED)
