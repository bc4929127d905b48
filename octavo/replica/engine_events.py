"""Makes the events that describe an engine's KV blocks and queues.

docs/reference/events.md lists them.
"""

import time
from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo.engine.block_pool import STATES
from octavo.engine.core import Engine
from octavo.engine.sequence import Sequence
from octavo.observability.event_log import EventLog, EventQuery, EventReport, Json

_EVENT_SECONDS = 0.1  # the least time between two step events of a busy engine
_MAX_WAITING = 64  # waiting sequences that an event lists


class _View(NamedTuple):
    """A copy of the engine's state at one moment."""

    step: int
    states: NDArray[np.uint8]  # a letter for each block
    tables: dict[str, "array[int]"]  # the block table of each running sequence
    summary: Json


class EngineObserver:
    """Turns an engine's steps into events, while someone watches them.

    An event is the difference between two views of the engine, so the engine records nothing for
    it. `report` may be called from any thread. It may then see half a step, which the next event
    corrects.
    """

    def __init__(self, engine: Engine, replica: str, arriving: Callable[[], int]) -> None:
        """`arriving` counts the requests that are admitted but not yet with the scheduler."""
        self._engine, self._arriving, self._event_log = engine, arriving, EventLog(replica)
        self._step = self._steps = self._generated = self._prefilled = 0
        self._seconds = self._last_event_at = 0.0
        self._last: _View | None = None
        engine.scheduler.on_preempt = self._preempted

    def stepped(self, seconds: float, sampled: int) -> None:
        """Counts a step that took `seconds` and sampled so many tokens."""
        self._step += 1
        if self._event_log.watched:
            with self._event_log.lock:
                self._steps, self._seconds = self._steps + 1, self._seconds + seconds
                self._generated += sampled
            self.changed()

    def changed(self) -> None:
        """Adds a step event if one is due: at once for an idle engine, else at an interval."""
        if self._event_log.watched and (
            not self._engine.busy or time.monotonic() - self._last_event_at >= _EVENT_SECONDS
        ):
            with self._event_log.lock:
                self._add_step_event()

    def report(self, query: EventQuery) -> EventReport:
        """Returns the events since the query's cursor, and the whole state if that is needed.

        The state is as of the last event, since the next event will be a difference from it.
        """
        event_log = self._event_log
        if query.cursors is None:
            return EventReport(event_log.replica, 0, None, self._describe(self._view()))
        with event_log.lock:
            if self._last is None or not event_log.watched:
                self._reset(self._view())
            report, view = event_log.read(query.cursors), self._last
        if view and (query.whole or report.events is None):
            return report._replace(state=self._describe(view))
        return report

    def _reset(self, view: _View) -> None:
        """Makes `view` the base of the next event."""
        self._last, self._last_event_at = view, time.monotonic()
        self._steps, self._generated, self._seconds = 0, 0, 0.0
        self._prefilled = self._engine.prefilled_tokens

    def _add_step_event(self) -> None:
        assert self._last
        last, view = self._last, self._view()
        if not self._steps and view.summary == last.summary:
            return
        changed = np.flatnonzero(view.states != last.states)
        now = view.states[changed]
        changes = {letter: changed[now == ord(letter)].tolist() for letter in STATES}
        tables = {}
        for key, blocks in view.tables.items():
            before = last.tables.get(key, array("i"))
            if blocks != before:
                kept = len(before) if blocks[: len(before)] == before else 0
                tables[key] = [kept, blocks[kept:].tolist()]
        work = {
            "steps": self._steps,
            "seconds": round(self._seconds, 4),
            "prompt_tokens": self._engine.prefilled_tokens - self._prefilled,
            "generated_tokens": self._generated,
            "changes": {letter: blocks for letter, blocks in changes.items() if blocks},
            "tables": tables,
        }
        self._event_log.add("step", view.summary | work, view.step)
        self._reset(view)

    def _view(self) -> _View:
        scheduler = self._engine.scheduler
        running, states = scheduler.running[:], scheduler.pool.states()
        counts = {name: int(np.count_nonzero(states == ord(s))) for s, name in STATES.items()}
        summary = {
            "replica": self._event_log.replica,
            "blocks": {"total": len(states)} | counts,
            "preemptions": scheduler.preemptions,
            "running": [_entry(sequence, sequence.computed) for sequence in running],
            "waiting": [_entry(sequence, 0) for sequence in scheduler.waiting[:_MAX_WAITING]],
            "waiting_count": len(scheduler.waiting) + self._arriving(),
        }
        return _View(self._step, states, {s.id: s.blocks[:] for s in running}, summary)

    def _describe(self, view: _View) -> Json:
        """Returns a view as the whole state of a generator, in the events' format."""
        runtime = self._engine.runtime
        return view.summary | {
            "device": runtime.device,
            "backend": runtime.backend,
            "block_size": runtime.block_size,
            "max_num_seqs": self._engine.scheduler.limits.max_sequences,
            "step": view.step,
            "map": view.states.tobytes().decode(),
            "tables": {key: [0, blocks.tolist()] for key, blocks in view.tables.items()},
        }

    def _preempted(self, sequence: Sequence) -> None:
        if self._event_log.watched:
            payload = {"replica": self._event_log.replica, "computed_tokens": sequence.computed}
            self._event_log.add("preempt", _identity(sequence) | payload, self._step)


def _identity(sequence: Sequence) -> Json:
    return {"id": sequence.id, "request": sequence.id.partition("-")[0], "tenant": sequence.tenant}


def _entry(sequence: Sequence, computed: int) -> Json:
    """Returns a sequence as an entry of an event's `running` or `waiting` list."""
    return _identity(sequence) | {
        "prompt_tokens": sequence.prompt_length,
        "cached_tokens": sequence.cached,
        "computed_tokens": computed,
        "generated_tokens": sequence.generated,
        "preemptions": sequence.preemptions,
    }
