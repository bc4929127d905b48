"""Reads a recording, and lays its events out on the time line that the page plays."""

import gzip
import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from octavo.errors import StartupError

FORMAT, VERSION = "octavo-events", 1
LONGEST_GAP = 2.0  # seconds of an idle server that are played
_LONGEST_STEP = 60.0
_LONGEST_HEADER = 4096


def pack(path: Path) -> bytes:
    """Gzipped lines, each the seconds at which to play an event, a space and the event."""
    packed = io.BytesIO()
    with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=6, mtime=0) as out:
        for seconds, event in schedule(read_events(path)):
            out.write(f"{seconds:.3f} {json.dumps(event, separators=(',', ':'))}\n".encode())
        if not out.tell():
            raise StartupError(f"{path} holds no events")
    return packed.getvalue()


def read_events(path: Path) -> Iterator[dict[str, Any]]:
    try:
        with path.open("rb") as file:
            begun = False
            # Before the first header come only headers that were cut off, and those are short.
            while line := file.readline(-1 if begun else _LONGEST_HEADER):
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
    """Time never runs back, though the nodes' clocks differ, and idle time is cut short."""
    seconds, latest = 0.0, None
    for event in events:
        if timestamp := _number(event.get("timestamp")):
            if latest is None or timestamp < latest - _LONGEST_STEP:  # a clock was set back
                latest = timestamp
            seconds += min(max(timestamp - latest, 0), max(LONGEST_GAP, _busy_seconds(event)))
            latest = max(latest, timestamp)
        yield seconds, event


def _busy_seconds(event: dict[str, Any]) -> float:
    if event["type"] != "step" or not isinstance(payload := event.get("payload"), dict):
        return 0
    return min(_number(payload.get("seconds")), _LONGEST_STEP)


def _number(value: object) -> float:
    return value if isinstance(value, int | float) and 0 < value < 1e12 else 0


def _parse(line: bytes) -> dict[str, Any]:
    """A line that was cut off gives nothing, or the header that was appended right after it."""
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
