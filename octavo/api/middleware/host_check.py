"""The `Host` and `Origin` checks, which keep web pages from using a server that has no API key.

The first stops DNS rebinding, and the second cross-site requests (CSRF).
"""

import json

from starlette.datastructures import Headers

from octavo.api.errors import HttpError
from octavo.config.exposure import is_allowed_host
from octavo.config.settings import Settings

_MAX_QUOTED = 200  # characters of a header, in an error


def check_host_and_origin(headers: Headers, settings: Settings, has_keys: bool) -> HttpError | None:
    """Returns the 403 for a request from a host or a site that is not allowed, or else None.

    A server with API keys checks only the host, and only if `allowed_hosts` is set.
    """
    host, allowed_hosts = headers.get("host", ""), settings.allowed_hosts
    if (allowed_hosts or not has_keys) and not is_allowed_host(host, allowed_hosts):
        message = f"The host {json.dumps(host[:_MAX_QUOTED])} is not in the server's allowed_hosts."
        return HttpError(message, code="host_not_allowed", status=403)
    if not has_keys and _is_from_another_site(headers, settings):
        origin = json.dumps(headers.get("origin", "another site")[:_MAX_QUOTED])
        message = f"A page from {origin} is not in the server's allowed_origins."
        return HttpError(message, code="origin_not_allowed", status=403)
    return None


def _is_from_another_site(headers: Headers, settings: Settings) -> bool:
    """Whether a page of a site that is not in `allowed_origins` made the request.

    CORS is not enough: it only hides the response from such a page, and the request still runs.
    """
    site, allowed = headers.get("sec-fetch-site"), settings.allowed_origins
    if "*" in allowed or site == "same-origin":
        return False
    if (origin := headers.get("origin")) is None:  # a link, or an image's or script's GET
        return site == "cross-site" and headers.get("sec-fetch-dest") != "document"
    return origin not in allowed and origin.partition("://")[2] != headers.get("host")
