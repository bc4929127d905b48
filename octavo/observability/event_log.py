"""A replica's recent events, which are made only while someone keeps asking for them."""

import collections
import itertools
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

Json = dict[str, Any]
_LEASE_SECONDS = 3
_MAX_EVENTS = 4096


class EventQuery(NamedTuple):
    cursors: Mapping[str, int] | None  # by replica, from its last report; None starts no events
    whole: bool  # whether a generator's state is wanted though no event was missed


class EventReport(NamedTuple):
    replica: str
    cursor: int
    events: list[Json] | None  # since the cursor that was given, or None if any were missed
    state: Json | None = None


class EventLog:
    """Callers look at `watched` before they build a payload."""

    def __init__(self, replica: str) -> None:
        self.replica, self.lock = replica, threading.RLock()
        self._events: collections.deque[Json] = collections.deque(maxlen=_MAX_EVENTS)
        self._count, self._until = 0, 0.0

    @property
    def watched(self) -> bool:
        return time.monotonic() < self._until

    def add(self, kind: str, payload: Json, step: int | None = None) -> None:
        with self.lock:
            self._events.append(event(kind, payload, step))
            self._count += 1

    def read(self, cursors: Mapping[str, int]) -> EventReport:
        with self.lock:
            if not self.watched:  # what happened meanwhile counts as a missed event
                self._events.clear()
                self._count += 1
            self._until = time.monotonic() + _LEASE_SECONDS
            new = self._count - cursors.get(self.replica, -1)
            if new > len(self._events):
                return EventReport(self.replica, self._count, None)
            events = list(itertools.islice(reversed(self._events), new))
            return EventReport(self.replica, self._count, events[::-1])


def event(kind: str, payload: Json, step: int | None = None) -> Json:
    return {"type": kind, "step": step, "timestamp": round(time.time(), 3), "payload": payload}
