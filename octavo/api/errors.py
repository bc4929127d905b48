"""Maps errors to HTTP statuses."""

from dataclasses import dataclass

from octavo import errors
from octavo.errors import RequestError

_STATUSES = {
    errors.NotFoundError: 404,
    errors.TooLargeError: 413,
    errors.OverloadedError: 429,
    errors.InternalError: 500,
    errors.UnavailableError: 503,
    errors.DeadlineError: 504,
}


@dataclass
class HttpError(RequestError):
    """An error that only HTTP has, such as a missing key or an unknown path."""

    status: int = 400


def status_of(error: RequestError) -> int:
    return error.status if isinstance(error, HttpError) else _STATUSES.get(type(error), 400)
