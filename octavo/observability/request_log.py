"""Writes the request log to its file, on a thread, so that a slow disk stalls no request."""

import logging
import queue
import threading
from collections.abc import Callable

from octavo.observability.files import prepare

logger = logging.getLogger(__name__)

_MAX_QUEUED_LINES = 10_000


class RequestLogFile(logging.Handler):
    """A logging handler that appends each record to a file as one line.

    It opens the file for each write, so the log can be rotated. Lines that cannot be written are
    dropped and counted.
    """

    def __init__(self, path: str, on_loss: Callable[[int], object]) -> None:
        """`on_loss` gets the number of lines that were not written. Any thread may call it."""
        super().__init__()
        self._path, self._on_loss = prepare(path, "request_log"), on_loss
        self._lines: queue.Queue[str] = queue.Queue(_MAX_QUEUED_LINES)
        self._failing = False  # a run of failures is logged once
        self._cut_off = False  # whether the file ends in part of a line
        threading.Thread(target=self._run, name="request-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._lines.put_nowait(record.getMessage())
        except queue.Full:
            self._lose("writing cannot keep up")

    def _run(self) -> None:
        while True:
            line = self._lines.get()
            try:
                self._append(line)
                self._failing = self._failing and not self._lines.empty()
            except OSError as error:
                self._lose(error.strerror)

    def _append(self, line: str) -> None:
        data = (f"\n{line}\n" if self._cut_off else f"{line}\n").encode()
        with self._path.open("ab", buffering=0) as file:
            while data:
                data = data[file.write(data) :]
                self._cut_off = bool(data)

    def _lose(self, cause: str | None) -> None:
        if not self._failing:
            logger.error("lines of the request log %s are being lost: %s", self._path, cause)
        self._failing = True
        self._on_loss(1)
