"""A replica's log of recent events. Events are made only while someone keeps reading them."""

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
    """An event hub's request for the events that it has not seen yet."""

    cursors: Mapping[str, int] | None  # by replica, from its last report; None starts no events
    whole: bool  # whether a generator's state is wanted though no event was missed


class EventReport(NamedTuple):
    """One replica's answer to an `EventQuery`."""

    replica: str
    cursor: int
    events: list[Json] | None  # since the cursor that was given, or None if any were missed
    state: Json | None = None  # a generator's whole state, if it was asked for or is needed

    def labelled(self, labels: Json) -> "EventReport":
        """Returns the report with these fields added to its state, if it has one."""
        return self._replace(state=self.state | labels) if self.state else self


class EventLog:
    """A thread-safe ring buffer of events, which each reader follows with its own cursor.

    Check `watched` before building a payload, so that a server with no watcher pays nothing.
    """

    def __init__(self, replica: str) -> None:
        self.replica, self.lock = replica, threading.RLock()
        self._events: collections.deque[Json] = collections.deque(maxlen=_MAX_EVENTS)
        self._count, self._until = 0, 0.0

    @property
    def watched(self) -> bool:
        """Whether anyone has read the log in the last few seconds."""
        return time.monotonic() < self._until

    def add(self, kind: str, payload: Json, step: int | None = None) -> None:
        with self.lock:
            self._events.append(event(kind, payload, step))
            self._count += 1

    def read(self, cursors: Mapping[str, int]) -> EventReport:
        """Returns the events after this replica's cursor, and keeps the log `watched`."""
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
    """Makes an event in the format that docs/reference/events.md describes."""
    return {"type": kind, "step": step, "timestamp": round(time.time(), 3), "payload": payload}
