"""Describes an engine's blocks and queues to those who watch it."""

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

_EVENT_SECONDS = 0.1
_MAX_WAITING = 64  # that are described


class _View(NamedTuple):
    step: int
    states: NDArray[np.uint8]
    tables: dict[str, "array[int]"]
    summary: Json


class Observer:
    """An event is the difference between two views, so the engine keeps no books for it.

    `report` may be called from any thread. It may then see half a step, which the next event mends.
    """

    def __init__(self, engine: Engine, replica: str, arriving: Callable[[], int]) -> None:
        self._engine, self._arriving, self._journal = engine, arriving, EventLog(replica)
        self._step = self._steps = self._generated = self._prefilled = 0
        self._seconds = self._noted_at = 0.0
        self._last: _View | None = None
        engine.scheduler.on_preempt = self._preempted

    def stepped(self, seconds: float, drawn: int) -> None:
        self._step += 1
        if self._journal.watched:
            with self._journal.lock:
                self._steps, self._seconds = self._steps + 1, self._seconds + seconds
                self._generated += drawn
            self.changed()

    def changed(self) -> None:
        if self._journal.watched and (
            not self._engine.busy or time.monotonic() - self._noted_at >= _EVENT_SECONDS
        ):
            with self._journal.lock:
                self._note()

    def report(self, ask: EventQuery) -> EventReport:
        """The state is that of the last event, which the next one will be the difference from."""
        journal = self._journal
        if ask.cursors is None:
            return EventReport(journal.replica, 0, None, self._describe(self._look()))
        with journal.lock:
            if self._last is None or not journal.watched:
                self._begin(self._look())
            report, view = journal.read(ask.cursors), self._last
        if view and (ask.whole or report.events is None):
            return report._replace(state=self._describe(view))
        return report

    def _begin(self, view: _View) -> None:
        self._last, self._noted_at = view, time.monotonic()
        self._steps, self._generated, self._seconds = 0, 0, 0.0
        self._prefilled = self._engine.prefilled_tokens

    def _note(self) -> None:
        assert self._last
        last, view = self._last, self._look()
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
        self._journal.add("step", view.summary | work, view.step)
        self._begin(view)

    def _look(self) -> _View:
        scheduler = self._engine.scheduler
        running, states = scheduler.running[:], scheduler.pool.states()
        counts = {name: int(np.count_nonzero(states == ord(s))) for s, name in STATES.items()}
        summary = {
            "replica": self._journal.replica,
            "blocks": {"total": len(states)} | counts,
            "preemptions": scheduler.preemptions,
            "running": [_entry(sequence, sequence.computed) for sequence in running],
            "waiting": [_entry(sequence, 0) for sequence in scheduler.waiting[:_MAX_WAITING]],
            "waiting_count": len(scheduler.waiting) + self._arriving(),
        }
        return _View(self._step, states, {s.id: s.blocks[:] for s in running}, summary)

    def _describe(self, view: _View) -> Json:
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
        if self._journal.watched:
            payload = {"replica": self._journal.replica, "computed_tokens": sequence.computed}
            self._journal.add("preempt", _names(sequence) | payload, self._step)


def _names(sequence: Sequence) -> Json:
    return {"id": sequence.id, "request": sequence.id.partition("-")[0], "tenant": sequence.tenant}


def _entry(sequence: Sequence, computed: int) -> Json:
    return _names(sequence) | {
        "prompt_tokens": sequence.prompt_length,
        "cached_tokens": sequence.cached,
        "computed_tokens": computed,
        "generated_tokens": sequence.generated,
        "preemptions": sequence.preemptions,
    }
