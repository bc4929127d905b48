"""Turns an error into an HTTP response: its status, and a body in OpenAI's or Anthropic's form."""

from dataclasses import dataclass

from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from octavo import errors
from octavo.api.scope import REQUEST_STATS, path_of
from octavo.errors import RequestError
from octavo.models.vision.types import INVALID_IMAGE
from octavo.tokenizer.types import Json

_STATUSES = {
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.TooLargeError: 413,
    errors.OverloadedError: 429,
    errors.InternalError: 500,
    errors.UnavailableError: 503,
    errors.DeadlineError: 504,
}
# The `type` of an error, by its status.
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


@dataclass
class HttpError(RequestError):
    """An error that only HTTP has, such as a missing API key or an unknown path."""

    status: int = 400


def status_of(error: RequestError) -> int:
    """Returns the error's HTTP status. A plain `RequestError` is a 400."""
    return error.status if isinstance(error, HttpError) else _STATUSES.get(type(error), 400)


def error_response(scope: Scope, error: RequestError) -> Response:
    """Makes the response for an error in the route's protocol, and notes it for the request log."""
    if request_stats := scope.get(REQUEST_STATS):
        request_stats.error = error
    body = anthropic_error if path_of(scope).startswith("/v1/messages") else openai_error
    status, headers = status_of(error), {}
    if status in (429, 503):
        headers["Retry-After"] = "1"
    elif status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse(body(error), status, headers)


def openai_error(error: RequestError) -> Json:
    """Returns an error's body in OpenAI's form, which every route but Anthropic's uses."""
    status = status_of(error)
    kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    inner = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": inner, "detail": error.message}


def anthropic_error(error: RequestError) -> Json:
    """Returns an error's body in Anthropic's form."""
    message = error.message
    if error.overflow:  # Claude Code compacts its conversation on exactly these words
        message = "prompt is too long: {} tokens > {} maximum".format(*error.overflow)
    if error.code == INVALID_IMAGE:  # and on these it takes the image out of its history
        message = f"Could not process image: {message}"
    kind = _ANTHROPIC_TYPES.get(status_of(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}, "detail": error.message}
