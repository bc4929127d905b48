"""A folder on each node for what a start computes and a later start can reuse.

Each entry is a subfolder, such as one model's quantised weights. When the entries exceed the limit,
those that were used longest ago are deleted. Several processes may share the cache, and anyone may
delete any part of it at any time.
"""

import contextlib
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

logger = logging.getLogger(__name__)

_SPARE_DISK_BYTES = 5 << 30  # that the cache leaves free


class NodeCache:
    """The cache in `$XDG_CACHE_HOME/octavo`, with a limit on its size."""

    def __init__(self, limit_gib: float) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        self._root, self._limit = Path(home, "octavo"), limit_gib * 2**30

    def entry(self, kind: str, key: object, size: int) -> Path | None:
        """Returns the folder for a key, after making room for it to grow to `size` bytes.

        Returns None if it would not fit, or the cache cannot be written.
        """
        if size > self._limit:
            return None
        text = json.dumps(key, sort_keys=True, default=repr)
        folder = self._root / f"{kind}-{hashlib.sha256(text.encode()).hexdigest()[:32]}"
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(exist_ok=True)
            os.utime(folder)
            present = _size_of(folder)
            self._evict(keep=folder, room=max(size, present))
            missing = size - present
            if missing > size / 2 and shutil.disk_usage(folder).free < missing + _SPARE_DISK_BYTES:
                raise OSError("the disk is nearly full")
        except OSError as error:
            logger.warning("keeping no %s in %s: %s", kind, self._root, error.strerror or error)
            return None
        return folder

    def _evict(self, keep: Path, room: int) -> None:
        """Deletes the oldest entries, until the others and `room` are within the limit."""
        used: list[tuple[float, Path]] = []
        for folder in self._root.glob("*-" + "[0-9a-f]" * 32):
            with contextlib.suppress(FileNotFoundError):
                if folder != keep:
                    used.append((folder.stat().st_mtime, folder))
        for _, folder in sorted(used, reverse=True):
            if (room := room + _size_of(folder)) > self._limit:
                shutil.rmtree(folder, ignore_errors=True)


def identity_of(files: Iterable[Path]) -> list[tuple[object, ...]]:
    """Returns a key that changes whenever one of these files does, without reading them."""
    found = ((file.resolve(), file.stat()) for file in sorted(files))
    return [(str(path), s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in found]


def write_whole(path: Path, *parts: bytes | memoryview) -> None:
    """Writes a file so that no other process ever sees a part of it."""
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        with (unfinished := Path(staging, path.name)).open("wb") as file:
            file.writelines(parts)
        unfinished.replace(path)


def _size_of(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += Path(parent, name).stat().st_size
    return total
