"""Runs asyncio tasks that belong to no single HTTP request."""

import asyncio
import contextvars
import time
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_running: set[asyncio.Task[Any]] = set()  # the event loop holds tasks only weakly


def detach(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Runs `work` as a task in an empty context.

    Ray Serve keeps the current request's id in a context variable. It cancels every handle call
    made under that id when the request ends, and mixes up calls that are made under it at once.
    So work that several requests share, or that calls in parallel, must start here.
    """
    task = asyncio.create_task(work, context=contextvars.Context())
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


class SingleFlight(Generic[T]):
    """Runs a coroutine function as a detached task, at most one at a time, for all its callers.

    A finished run's result is reused until `cache_seconds` after that run began.
    """

    def __init__(
        self, work: Callable[[], Coroutine[Any, Any, T]], cache_seconds: float = 0
    ) -> None:
        self._work, self._cache_seconds, self._expires_at = work, cache_seconds, 0.0
        self._task: asyncio.Task[T] | None = None

    def start(self) -> asyncio.Task[T]:
        """Starts a run unless one is under way or still cached, and returns the current one."""
        if self._task is None or (self._task.done() and time.monotonic() >= self._expires_at):
            self._expires_at = time.monotonic() + self._cache_seconds
            self._task = detach(self._work())
        return self._task

    async def __call__(self) -> T:
        """Waits for the current run. A caller that is cancelled leaves it running for the rest."""
        return await asyncio.shield(self.start())
