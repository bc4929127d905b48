"""The API key check. `octavo.config.api_keys` reads the keys, and says whose each one is."""

from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo.api.errors import HttpError, error_response
from octavo.api.middleware.host_check import check_host_and_origin
from octavo.api.scope import CALLER, REQUEST_STATS, path_of, wants_page
from octavo.config.api_keys import Caller, KeyStore
from octavo.config.settings import Settings


class AuthenticationMiddleware:
    """Refuses a request without a valid API key, or else puts its `Caller` in the scope.

    `open_paths` need no key. A server that has no keys relies on `check_host_and_origin`.
    """

    def __init__(
        self, app: ASGIApp, keys: KeyStore, settings: Settings, open_paths: Collection[str]
    ) -> None:
        self._app, self._keys, self._settings, self._open_paths = app, keys, settings, open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (error := self._authenticate(scope)):
            return await error_response(scope, error)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _authenticate(self, scope: Scope) -> HttpError | None:
        """Returns the error that refuses the request, or None if it is let in."""
        headers = Headers(scope=scope)
        if error := check_host_and_origin(headers, self._settings, self._keys.required):
            return error
        # The web page holds no data of this server's, and it is what asks a person for the key.
        if path_of(scope) in self._open_paths or wants_page(scope):
            return None
        if not (caller := identify_caller(self._keys, headers)):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            return HttpError(message, code="invalid_api_key", status=401)
        scope[CALLER] = caller
        if request_stats := scope.get(REQUEST_STATS):
            request_stats.caller = caller
        return None


def identify_caller(keys: KeyStore, headers: Headers) -> Caller | None:
    """Returns the owner of the API key in `Authorization` (OpenAI) or `x-api-key` (Anthropic)."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer = [token.strip()] if scheme.lower() == "bearer" else []
    return keys.identify([*bearer, headers.get("x-api-key", "")])
