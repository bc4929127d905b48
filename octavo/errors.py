"""The two kinds of mistake that are a user's to mend. Each message is one line."""

from dataclasses import dataclass


class StartupError(Exception):
    """The server cannot start with these settings, this model or this machine."""


class NotNativeError(StartupError):
    """The native back end lacks something that transformers may have."""


@dataclass
class RequestError(Exception):
    """One request cannot be served. Between deployments it travels as a value."""

    message: str
    param: str | None = None
    code: str | None = None
    status: int = 400
    overflow: tuple[int, int] | None = None  # a prompt's tokens, and the most that it may have

    def __post_init__(self) -> None:
        super().__init__(self.message, self.param, self.code, self.status, self.overflow)

    def __str__(self) -> str:
        return self.message


def context_exceeded(
    field: str, tokens: int, context_length: int, exact: bool = True, cause: str = ""
) -> RequestError:
    """The error for a prompt that leaves no room for an answer."""
    message = (
        f"This model's maximum context length is {context_length} tokens{cause}, but {field} has "
        f"{'' if exact else 'at least '}{tokens} and the answer needs at least one more."
    )
    overflow = tokens, context_length - 1
    return RequestError(message, field, "context_length_exceeded", overflow=overflow)


def one_line(error: BaseException | str) -> str:
    return " ".join(str(error).split()) or type(error).__name__
