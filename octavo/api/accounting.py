"""Opens an account for each POST, and closes it however the request ends."""

import uuid
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.api.account import LEFT, Account, Accounts
from octavo.api.guards import ACCOUNT, path_of

_LONGEST = 512  # characters of a header or a path, in the log


class Accounting:
    """Every POST is logged. Only those to the `counted` paths are in the metrics."""

    def __init__(self, app: ASGIApp, accounts: Accounts, counted: Collection[str]) -> None:
        self._app, self._accounts, self._counted = app, accounts, counted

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
        account = scope[ACCOUNT] = Account(self._accounts if path in self._counted else None)
        status, is_open = LEFT, True

        def close(status: int) -> None:
            nonlocal is_open
            if is_open:
                is_open = False
                account.close(status, {key: v and v[:_LONGEST] for key, v in about.items()})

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
            close(LEFT)
