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

    def __post_init__(self) -> None:
        super().__init__(self.message, self.param, self.code, self.status)

    def __str__(self) -> str:
        return self.message


def one_line(error: BaseException | str) -> str:
    return " ".join(str(error).split()) or type(error).__name__
