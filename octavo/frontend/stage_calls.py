"""Waiting for another deployment, and the errors that may end it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from octavo.errors import DeadlineError, RequestError, UnavailableError

logger = logging.getLogger(__name__)

T = TypeVar("T")
Failed = Callable[[str], Awaitable[bool]]  # whether a stage has given up starting
_LOOK_SECONDS = 0.5


async def ask(stage: str, work: Awaitable[T | RequestError], failed: Failed, seconds: float) -> T:
    """Of a stage that keeps nothing between calls."""
    try:
        async with asyncio.timeout(seconds):
            answer = await unless_failed(stage, work, failed)
    except RequestError:
        raise
    except TimeoutError:
        raise timed_out(seconds) from None
    except Exception as error:
        raise (_never_started() if await failed(stage) else lost(stage, error)) from error
    if isinstance(answer, RequestError):
        raise answer
    return answer


async def unless_failed(stage: str, work: Awaitable[T], failed: Failed) -> T:
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=_LOOK_SECONDS))[0]:
            if await failed(stage):
                raise _never_started()
        return task.result()
    finally:
        task.cancel()


def timed_out(seconds: float) -> RequestError:
    message = f"The request took over {seconds:g} s, the server's request_timeout_s."
    return DeadlineError(message, code="timeout")


def lost(stage: str, cause: BaseException | None) -> RequestError:
    logger.warning("a request lost its %s: %r", stage, cause)
    return UnavailableError(f"The {stage} became unavailable. Try again.", code="replica_lost")


def _never_started() -> RequestError:
    message = "The model failed to start; `serve status` has the cause."
    return UnavailableError(message, code="start_failed")
