"""For whoever starts a server: a port for it, and patience."""

import contextlib
import random
import socket
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def until(condition: Callable[[], T | None], seconds: float = 300) -> T:
    start = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - start) > seconds:
            raise TimeoutError(f"still false after {seconds} s")
        time.sleep(min(0.02 + waited / 10, 0.5))  # each question takes CPU time from a server
    return value


def free_port() -> int:
    """From a range that neither Ray nor the system hands out while the server starts."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_768)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
