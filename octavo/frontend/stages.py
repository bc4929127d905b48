"""The deployments that the front end calls, and how it waits for them."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Protocol, TypeVar

from octavo.engine.types import Ack, Output, Request
from octavo.errors import DeadlineError, RequestError, UnavailableError
from octavo.tokenizer.detokenizer import Decoded, DecodeJob
from octavo.tokenizer.types import Encoded, EncodeJob

logger = logging.getLogger(__name__)

T = TypeVar("T")
Failed = Callable[[str], Awaitable[bool]]  # as `Stages.failed`
_HEALTH_POLL_SECONDS = 0.5


class Stages(Protocol):
    """One model's tokenizer, generators and detokenizer. In a server these are remote calls."""

    async def encode(self, jobs: list[EncodeJob]) -> list[Encoded] | RequestError: ...

    async def detokenize(self, ids: list[int]) -> str | RequestError: ...

    def generate(self, requests: list[Request]) -> AsyncGenerator[Ack | list[Output], None]:
        """Yields an ack. If the ack names this call as the output stream, outputs follow.

        It raises if the generator dies or goes silent.
        """

    def abort(self, ids: list[str]) -> None:
        """Tells generators to stop these sequences. Whoever sees more output aborts again."""

    async def decode(self, jobs: list[DecodeJob]) -> list[Decoded]: ...

    async def failed(self, stage: str) -> bool:
        """Whether that stage has given up starting, so that calls to it would wait for ever."""


async def call_stage(
    stage: str, call: Awaitable[T | RequestError], failed: Failed, seconds: float
) -> T:
    """Awaits a call to a stateless stage. Any way in which it fails raises a `RequestError`."""
    try:
        async with asyncio.timeout(seconds):
            answer = await unless_failed(stage, call, failed)
    except RequestError:
        raise
    except TimeoutError:
        raise timed_out(seconds) from None
    except Exception as error:
        raise (_start_failed() if await failed(stage) else replica_lost(stage, error)) from error
    if isinstance(answer, RequestError):
        raise answer
    return answer


async def unless_failed(stage: str, work: Awaitable[T], failed: Failed) -> T:
    """Awaits `work`, but raises if the stage gives up starting meanwhile."""
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=_HEALTH_POLL_SECONDS))[0]:
            if await failed(stage):
                raise _start_failed()
        return task.result()
    finally:
        task.cancel()


def timed_out(seconds: float) -> RequestError:
    message = f"The request took over {seconds:g} s, the server's request_timeout_s."
    return DeadlineError(message, code="timeout")


def replica_lost(stage: str, cause: BaseException | None) -> RequestError:
    """Logs the cause, and returns the error that the client sees."""
    logger.warning("a request lost its %s: %r", stage, cause)
    return UnavailableError(f"The {stage} became unavailable. Try again.", code="replica_lost")


def _start_failed() -> RequestError:
    message = "The model failed to start; `serve status` has the cause."
    return UnavailableError(message, code="start_failed")
