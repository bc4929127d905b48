"""Finds a free port for a server, and waits for a condition."""

import contextlib
import random
import socket
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def until(condition: Callable[[], T | None], seconds: float = 300) -> T:
    """Polls `condition` until it is true, and returns its value."""
    start = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - start) > seconds:
            raise TimeoutError(f"still false after {seconds} s")
        time.sleep(min(0.02 + waited / 10, 0.5))  # each question takes CPU time from a server
    return value


def free_port() -> int:
    """Returns a port from a range that neither Ray nor the system hands out meanwhile."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_768)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
