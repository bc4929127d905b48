"""Decides whether a request is let in: by its key, or with no key by its `Host` and `Origin`."""

import json
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo.api.errors import HttpError
from octavo.api.middleware.body_limit import (
    CALLER,
    REQUEST_STATS,
    error_response,
    path_of,
    wants_page,
)
from octavo.config.api_keys import Caller, KeyStore
from octavo.config.exposure import is_allowed_host
from octavo.config.settings import Settings
from octavo.errors import RequestError


class CheckAccess:
    """Refuses a request, or notes its `Caller` in the scope. `open_paths` need no key."""

    def __init__(
        self, app: ASGIApp, keys: KeyStore, settings: Settings, open_paths: Collection[str]
    ) -> None:
        self._app, self._keys, self._open_paths = app, keys, open_paths
        self._hosts, self._origins = settings.allowed_hosts, settings.allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (error := self._refusal(scope)):
            return await error_response(scope, error)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _refusal(self, scope: Scope) -> RequestError | None:
        headers, keyless = Headers(scope=scope), not self._keys.required
        host = headers.get("host", "")
        if (keyless or self._hosts) and not is_allowed_host(host, self._hosts):
            message = f"The host {_quoted(host)} is not in the server's allowed_hosts."
            return HttpError(message, code="host_not_allowed", status=403)
        if keyless and self._is_from_another_site(headers):
            origin = _quoted(headers.get("origin", "another site"))
            message = f"A page from {origin} is not in the server's allowed_origins."
            return HttpError(message, code="origin_not_allowed", status=403)
        # The page holds nothing of this server's, and is what asks a person for the key.
        if path_of(scope) in self._open_paths or wants_page(scope):
            return None
        if not (caller := identify(self._keys, headers)):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            return HttpError(message, code="invalid_api_key", status=401)
        scope[CALLER] = caller
        if request_stats := scope.get(REQUEST_STATS):
            request_stats.caller = caller
        return None

    def _is_from_another_site(self, headers: Headers) -> bool:
        """CORS only hides the answer from such a page. Its request would still run."""
        site = headers.get("sec-fetch-site")
        if "*" in self._origins or site == "same-origin":
            return False
        if (origin := headers.get("origin")) is None:  # a link, or an image's or script's GET
            return site == "cross-site" and headers.get("sec-fetch-dest") != "document"
        return origin not in self._origins and origin.partition("://")[2] != headers.get("host")


def identify(keys: KeyStore, headers: Headers) -> Caller | None:
    """Takes the key as OpenAI's clients send it, or as Anthropic's do."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer = [token.strip()] if scheme.lower() == "bearer" else []
    return keys.identify([*bearer, headers.get("x-api-key", "")])


def _quoted(header: str) -> str:
    return json.dumps(header[:200])
