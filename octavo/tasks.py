"""Starts asyncio tasks that belong to no one HTTP request."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any, TypeVar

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
