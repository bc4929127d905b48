"""Reads a recording (`octavo serve --record`), and gives each event the time to replay it at."""

import gzip
import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from octavo.errors import StartupError

FORMAT, VERSION = "octavo-events", 1
_MAX_IDLE_SECONDS = 2.0  # a longer idle gap is shortened to this
_MAX_STEP_SECONDS = 60.0  # a larger jump in time is not believed
_MAX_HEADER_BYTES = 4096


def pack(path: Path) -> bytes:
    """Packs a recording for the page: gzipped lines of a time in seconds, a space and an event."""
    packed = io.BytesIO()
    with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=6, mtime=0) as out:
        for seconds, event in schedule(read_events(path)):
            out.write(f"{seconds:.3f} {json.dumps(event, separators=(',', ':'))}\n".encode())
        if not out.tell():
            raise StartupError(f"{path} holds no events")
    return packed.getvalue()


def read_events(path: Path) -> Iterator[dict[str, Any]]:
    """Yields a recording's events, skipping headers and any lines that were truncated.

    A file has a header for each time that a server appended to it.
    """
    try:
        with path.open("rb") as file:
            begun = False
            # Only truncated headers can come before the first whole one, so those lines are short.
            while line := file.readline(-1 if begun else _MAX_HEADER_BYTES):
                record = _parse(line)
                if record.get("format") == FORMAT:
                    begun = True
                    _check_version(path, record.get("version"))
                elif begun and isinstance(record.get("type"), str):
                    yield record
                elif not begun and (record or not line.startswith(b"{")):
                    break
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    if not begun:
        raise StartupError(f"{path} is not a recording; `octavo serve --record FILE` makes one")


def schedule(events: Iterable[dict[str, Any]]) -> Iterator[tuple[float, dict[str, Any]]]:
    """Pairs each event with the time to play it at, in seconds from the start.

    That time never decreases, though the nodes' clocks differ, and long idle gaps are shortened.
    """
    seconds, latest = 0.0, None
    for event in events:
        if timestamp := _number(event.get("timestamp")):
            if latest is None or timestamp < latest - _MAX_STEP_SECONDS:  # a clock was set back
                latest = timestamp
            max_gap = max(_MAX_IDLE_SECONDS, _busy_seconds(event))
            seconds += min(max(timestamp - latest, 0), max_gap)
            latest = max(latest, timestamp)
        yield seconds, event


def _busy_seconds(event: dict[str, Any]) -> float:
    """Returns how long a step event says that the step took. Such a gap is not idle time."""
    if event["type"] != "step" or not isinstance(payload := event.get("payload"), dict):
        return 0
    return min(_number(payload.get("seconds")), _MAX_STEP_SECONDS)


def _number(value: object) -> float:
    """Returns the value if it is a plausible positive number, else 0."""
    return value if isinstance(value, int | float) and 0 < value < 1e12 else 0


def _parse(line: bytes) -> dict[str, Any]:
    """Parses a line. A truncated one gives {}, or the header appended right after it."""
    for part in (line, line[max(line.rfind(b'{"format"'), 0) :]):
        try:
            record = json.loads(part, parse_constant=lambda _: None)
        except (ValueError, RecursionError):
            continue
        return record if isinstance(record, dict) else {}
    return {}


def _check_version(path: Path, version: object) -> None:
    if version != VERSION:
        raise StartupError(
            f"{path} has format version {version!r:.20}, and this octavo reads version {VERSION}"
        )
