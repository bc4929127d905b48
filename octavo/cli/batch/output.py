"""A batch's output file: locked while a run uses it, appended to, and replaced atomically."""

import contextlib
import fcntl
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from octavo.cli.batch.index import Span
from octavo.cli.batch.jsonl import Json, Line, json_lines
from octavo.errors import StartupError


class OutputFile:
    """An open output file. A kill or a full disk, at any point, loses no whole line of it."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} is not a regular file")
        self.name = str(path)
        self._file = _open_locked(path)
        self._path = path.resolve()  # a symbolic link must stay one
        self._new, self._new_archive = (
            self._path.with_name(f".{self._path.name}.{suffix}") for suffix in ("tmp", "old.tmp")
        )
        self._remove_temporaries()

    def close(self) -> None:
        self._file.close()

    def lines(self) -> Iterator[Line]:
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            yield from json_lines(reader, self.name)

    def truncate(self, size: int) -> None:
        self._file.truncate(size)

    def append(self, line: Json) -> Span:
        """Adds a line, and returns where it is."""
        text, end = json.dumps(line).encode(), self._file.seek(0, os.SEEK_END)
        ended = end == 0 or os.pread(self._file.fileno(), 1, end - 1) == b"\n"
        separator = b"" if ended else b"\n"
        try:
            unwritten = separator + text + b"\n"
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError:
            # Another answer may yet be appended, and must not follow half a line.
            self.truncate(end)
            raise
        return Span(end + len(separator), len(text))

    def rewrite(self, kept: Iterable[Span], archived: Iterable[Span] | None = None) -> Path | None:
        """Replaces the file with the `kept` lines. Returns a new file with the `archived` ones."""
        archive = None
        with contextlib.ExitStack() as stack:
            stack.callback(self._remove_temporaries)
            # Locked before it gets the output's name, so that no other run can slip in.
            new = stack.enter_context(_open_locked(self._new))
            self._copy(kept, new)
            if archived is not None:
                with self._new_archive.open("xb") as file:
                    self._copy(archived, file)
                names = (Path(f"{self._path}.old-{number}") for number in itertools.count(1))
                archive = next(name for name in names if not os.path.lexists(name))
                _rename(self._new_archive, archive)
            _rename(self._new, self._path)
            stack.pop_all()
        self._file.close()
        self._file = new
        return archive

    def _copy(self, spans: Iterable[Span], target: BinaryIO) -> None:
        """Writes the given lines of the output to `target`, and syncs it to disk."""
        with contextlib.suppress(PermissionError):  # some file systems have no modes
            shutil.copymode(self._path, target.name)
        with open(target.fileno(), "ab", closefd=False) as file:
            for span in spans:
                text = os.pread(self._file.fileno(), span.size, span.start)
                if span.new_line is not None:
                    text = json.dumps(json.loads(text) | {"line": span.new_line}).encode()
                file.write(text + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def _remove_temporaries(self) -> None:
        self._new.unlink(missing_ok=True)
        self._new_archive.unlink(missing_ok=True)


def _open_locked(path: Path) -> BinaryIO:
    """Opens a file for appending, with a lock that keeps other runs out."""
    file = path.open("a+b", buffering=0)
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Another run may have replaced the file between the opening and the locking.
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):
            return file
    file.close()
    raise StartupError(f"another run is writing {path}")


def _rename(source: Path, target: Path) -> None:
    """Renames, and syncs the folder so that renames keep their order through a power cut."""
    source.replace(target)
    with contextlib.suppress(OSError):  # some file systems cannot sync a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
