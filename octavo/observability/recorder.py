"""Records the event stream to a file, for `octavo replay`."""

import asyncio
import contextlib
import fcntl
import logging
import os
from typing import BinaryIO

from octavo.observability.event_hub import EventHub
from octavo.observability.files import HEADER, prepare_recording
from octavo.tasks import detach

logger = logging.getLogger(__name__)

_LOCK_SECONDS, _RETRY_SECONDS = 0.5, 10


class Recorder:
    """Watches the event hub, and appends every event to a file.

    Of the ingresses that share a file, the one that holds its lock writes, and the others wait.
    """

    def __init__(self, path: str, hub: EventHub) -> None:
        self._path, self._hub = prepare_recording(path), hub
        self._task = detach(self._run())

    async def _run(self) -> None:
        while True:
            try:
                with self._path.open("a+b") as file:
                    await self._record(file)
            except OSError as error:  # such as a full disk, which must not stop the server
                logger.warning("cannot record to %s: %s", self._path, error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _record(self, file: BinaryIO) -> None:
        while not _lock(file):
            await asyncio.sleep(_LOCK_SECONDS)
        size = os.fstat(file.fileno()).st_size
        cut_off = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        await asyncio.to_thread(_write, file, b"\n" + HEADER if cut_off else HEADER)
        async with contextlib.aclosing(self._hub.watch(ends_on_drain=False)) as rounds:
            async for lines in rounds:
                await asyncio.to_thread(_write, file, "\n".join(lines).encode())


def _lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _write(file: BinaryIO, lines: bytes) -> None:
    file.write(lines + b"\n")
    file.flush()
