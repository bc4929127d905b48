"""The errors that octavo raises. Each message is one line.

They know nothing of HTTP: `octavo/api/errors.py` gives each its status and its JSON body.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass


class StartupError(Exception):
    """The server cannot start with these settings, this model or this machine."""


class NotNativeError(StartupError):
    """The native backend cannot run this model, though the transformers backend may."""


@dataclass
class RequestError(Exception):
    """One request cannot be served. The request is at fault, unless a subclass says otherwise.

    Between deployments it is returned and not raised, since Ray would wrap and log it.
    """

    message: str
    param: str | None = None  # the field at fault
    code: str | None = None
    overflow: tuple[int, int] | None = None  # a prompt's tokens, and the most that it may have

    def __post_init__(self) -> None:
        """Sets the exception's `args`, from which pickle rebuilds it in another process."""
        super().__init__(self.message, self.param, self.code, self.overflow)

    def __str__(self) -> str:
        return self.message


class ForbiddenError(RequestError):
    """The caller may not do this, or not with these files."""


class NotFoundError(RequestError):
    """The request names a model that is not served."""


class TooLargeError(RequestError):
    """The input is past a size limit."""


class OverloadedError(RequestError):
    """A queue is full. The same request may succeed shortly."""


class UnavailableError(RequestError):
    """A replica that the request needs is lost, being replaced, or shutting down."""


class DeadlineError(RequestError):
    """The request ran out of time."""


class InternalError(RequestError):
    """The model or the server failed."""


def invalid_field(field: str, reason: str) -> RequestError:
    """Makes the error for a field whose value cannot be served."""
    return RequestError(f"{field}: {reason}", field)


def context_exceeded(
    field: str, tokens: int, context_length: int, exact: bool = True, cause: str = ""
) -> RequestError:
    """Makes the error for a prompt that leaves no room for an answer.

    `exact` is false if `tokens` is only a lower bound. `cause` says what shortened the context.
    """
    message = (
        f"This model's maximum context length is {context_length} tokens{cause}, but {field} has "
        f"{'' if exact else 'at least '}{tokens} and the answer needs at least one more."
    )
    overflow = tokens, context_length - 1
    return RequestError(message, field, "context_length_exceeded", overflow=overflow)


def one_line(error: BaseException | str) -> str:
    """Returns the error's message on one line, or its class's name if the message is empty."""
    return " ".join(str(error).split()) or type(error).__name__


@contextlib.contextmanager
def as_startup_error(prefix: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns an error of these kinds into a `StartupError` that reads "prefix: its message"."""
    try:
        yield
    except kinds as error:
        raise StartupError(f"{prefix}: {one_line(error)}") from error


def untrusted_code(owner: str, entry: str | None = None) -> StartupError:
    """Makes the error for remote code that may not run. `entry` names it, as `auto_map` does."""
    found = f"{owner} runs code of its own" + (f" ({entry})" if entry else "")
    return StartupError(f"{found}: read it, and if you trust it, give --trust-remote-code")
