"""A batch's output file, which is also the record of what is done."""

import contextlib
import fcntl
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from octavo.errors import StartupError

ID_PREFIX = "batch_req_"
_OPENING = f'{{"id": "{ID_PREFIX}'.encode()


class Ledger:
    """The ids lie in a temporary database on disk, so that memory stays flat."""

    def __init__(self, file: BinaryIO, ids: sqlite3.Connection) -> None:
        self._file, self._ids = file, ids
        self.answered = self.failed = 0
        ids.execute("CREATE TABLE ids (kind, id, PRIMARY KEY (kind, id)) WITHOUT ROWID")

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path) -> Iterator["Ledger"]:
        with path.open("a+b") as file, contextlib.closing(sqlite3.connect("")) as ids:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartupError(f"another run is writing {path}") from None
            ledger = cls(file, ids)
            ledger._resume(path)
            yield ledger

    def first_sight(self, line_id: str) -> bool:
        """Of this id in the input."""
        return self._add("read", line_id)

    def has(self, line_id: str) -> bool:
        query = "SELECT 1 FROM ids WHERE kind = 'written' AND id = ?"
        return self._ids.execute(query, [line_id]).fetchone() is not None

    def write(self, line: dict[str, Any]) -> None:
        self._file.write(json.dumps(line).encode() + b"\n")
        self._file.flush()
        self._count(line)

    def _resume(self, path: Path) -> None:
        self._file.seek(0)
        for number, raw in enumerate(self._file, 1):
            if not raw.endswith(b"\n") and raw[: len(_OPENING)] == _OPENING[: len(raw)]:
                self._file.truncate(self._file.tell() - len(raw))  # a kill tore it
                return
            try:
                line = json.loads(raw) if raw.startswith(_OPENING) else None
            except ValueError:
                line = None
            if line:
                self._add("written", line["id"])
                self._count(line)
            elif raw.strip():
                raise StartupError(f"line {number} of {path} is not from `octavo batch`")

    def _add(self, kind: str, line_id: str) -> bool:
        query = "INSERT OR IGNORE INTO ids VALUES (?, ?)"
        return self._ids.execute(query, [kind, line_id]).rowcount == 1

    def _count(self, line: dict[str, Any]) -> None:
        self.failed += bool(line.get("error"))
        self.answered += not line.get("error")
