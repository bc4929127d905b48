"""Matches the rows of a batch's input with the lines of its output."""

import contextlib
import enum
import itertools
import json
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from octavo.cli.batch.jsonl import Json
from octavo.cli.batch.rows import Row, row_key, split_id
from octavo.errors import StartupError

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA temp_store = FILE;
CREATE TABLE occurrences (key PRIMARY KEY, count) WITHOUT ROWID;
CREATE TABLE input (line INTEGER PRIMARY KEY, key UNIQUE, request_hash, row);
-- The lines that stay in the output: at most one for each key.
CREATE TABLE output (key PRIMARY KEY, request_hash, start, size, new_line) WITHOUT ROWID;
CREATE TABLE outdated (start INTEGER PRIMARY KEY, size);
"""


class Span(NamedTuple):
    """Where a line is in the output file, in bytes, without its line ending."""

    start: int
    size: int
    new_line: int | None = None  # the value for its `line` field, if its row has moved


class Count(enum.StrEnum):
    """What `Index.count` can count. Each value is what its query selects from."""

    ROWS = "input"
    ANSWERED = "output JOIN input USING (key)"  # rows that have an output line
    UNVERIFIED = f"{ANSWERED} WHERE output.request_hash IS NULL"
    WITHOUT_ROW = "output WHERE key NOT IN (SELECT key FROM input)"
    MOVED = "output WHERE new_line IS NOT NULL"  # answers whose row is now on another line
    OUTDATED = "outdated"


class Index:
    """Holds the rows, and the places of their output lines, on disk so that memory stays flat."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.executescript(_SCHEMA)

    @classmethod
    @contextlib.contextmanager
    def temporary(cls) -> Iterator["Index"]:
        """Opens an index in a file that disappears with the process."""
        try:
            with contextlib.closing(sqlite3.connect("")) as database:
                yield cls(database)
        except sqlite3.OperationalError as error:
            raise StartupError(
                f"cannot write a temporary file: {error}. Set TMPDIR to a folder with free space"
            ) from None

    def occurrence(self, key: str) -> int:
        """Counts one more occurrence of the key, and returns its count."""
        query = """INSERT INTO occurrences VALUES (?, 1)
            ON CONFLICT (key) DO UPDATE SET count = count + 1"""
        self._database.execute(query, [key])
        return self._number("SELECT count FROM occurrences WHERE key = ?", key)

    def add_row(self, row: Row) -> None:
        values = row.line, row.key, row.request_hash, json.dumps(row)
        self._database.execute("INSERT INTO input VALUES (?, ?, ?, ?)", values)

    def add_saved(self, answer: Json, span: Span) -> None:
        """Files an earlier run's answer as current or as outdated. Add all the rows first."""
        key, request_hash = split_id(answer["id"])
        if has_custom_id := answer.get("custom_id") is not None:
            key = row_key(answer["custom_id"])
        query = "SELECT line, request_hash FROM input WHERE key = ?"
        if row := self._database.execute(query, [key]).fetchone():
            line, request = row
            current = request is not None and request_hash in (request, None)
            if not has_custom_id and answer.get("line") != line:
                span = span._replace(new_line=line)
        else:
            # Its custom_id still says what it answers, so several inputs can share one output.
            current = has_custom_id
        if not current:
            self._add_outdated(span)
            return
        query = "SELECT request_hash, start, size FROM output WHERE key = ?"
        if earlier := self._database.execute(query, [key]).fetchone():
            # Of two answers the first stays, unless only the second is known to fit the request.
            request, start, size = earlier
            if request or not request_hash:
                self._add_outdated(span)
                return
            self._add_outdated(Span(start, size))
        self.add_output(key, request_hash, span)

    def add_output(self, key: str, request_hash: str | None, span: Span) -> None:
        """Records where a row's output line is, in place of any earlier one."""
        query = "INSERT OR REPLACE INTO output VALUES (?, ?, ?, ?, ?)"
        self._database.execute(query, [key, request_hash, *span])

    def forget_output(self) -> None:
        self._database.execute("DELETE FROM output")
        self._database.execute("DELETE FROM outdated")

    def pending_rows(self) -> Iterator[Row]:
        """Yields the rows that have no output line, in input order."""
        query = """SELECT row FROM input
            WHERE NOT EXISTS (SELECT 1 FROM output WHERE output.key = input.key) ORDER BY line"""
        return (Row(*json.loads(row)) for (row,) in self._database.execute(query))

    def current_spans(self) -> Iterator[Span]:
        """Yields the lines that stay in the output: in input order, then those with no row."""
        query = """SELECT start, size, new_line FROM output LEFT JOIN input USING (key)
            ORDER BY line IS NULL, line, start"""
        return (Span(*each) for each in self._database.execute(query))

    def output_is_sorted(self) -> bool:
        return all(a.start < b.start for a, b in itertools.pairwise(self.current_spans()))

    def outdated_spans(self) -> Iterator[Span]:
        query = "SELECT start, size FROM outdated ORDER BY start"
        return (Span(*each) for each in self._database.execute(query))

    def count(self, what: Count) -> int:
        return self._number(f"SELECT count(*) FROM {what}")

    def _add_outdated(self, span: Span) -> None:
        self._database.execute("INSERT INTO outdated VALUES (?, ?)", [span.start, span.size])

    def _number(self, query: str, *values: str) -> int:
        return int(self._database.execute(query, values).fetchone()[0])
