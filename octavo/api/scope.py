"""What the middleware and the routes read from, and keep in, a request's ASGI scope."""

from starlette.datastructures import Headers
from starlette.types import Scope

REQUEST_STATS = "octavo.request_stats"  # the key of a POST's `RequestStats`
CALLER = "octavo.caller"  # the key of the `Caller` of a request that passed the API key check


def path_of(scope: Scope) -> str:
    """Returns the request's path without the application's route prefix."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def wants_page(scope: Scope) -> bool:
    """Whether a browser is asking for the web page at the root."""
    at_root = scope["method"] == "GET" and path_of(scope) in ("", "/")
    return at_root and "text/html" in Headers(scope=scope).get("accept", "").lower()
