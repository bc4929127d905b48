"""Collects the events of all replicas, and streams them to the clients that watch an ingress."""

import asyncio
import collections
import functools
import heapq
import json
import logging
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field
from typing import Protocol

import octavo
from octavo.observability.event_log import EventLog, EventQuery, EventReport, Json, event
from octavo.observability.tenants import visible_event, visible_snapshot
from octavo.tasks import SingleFlight, detach

logger = logging.getLogger(__name__)

_ROUND_SECONDS = 0.25
_MAX_ROUNDS = 16  # a watcher that falls further behind starts again from a snapshot


class Replicas(Protocol):
    """How the event hub reaches the application's replicas."""

    name: str  # of this ingress

    async def deployments(self) -> list[Json]:
        """Returns each deployment's name, kind, model, status and replica counts."""

    async def generators(self, query: EventQuery) -> dict[str, EventReport | None]:
        """Returns each running generator's report by its id, or None for one that is late."""

    async def other_ingresses(self, query: EventQuery) -> list[EventReport] | None:
        """Returns the other ingresses' reports, or None if this ingress is draining."""


@dataclass(eq=False)
class _Watcher:
    """One client of the event stream, with the rounds of lines that it has yet to read."""

    ends_on_drain: bool
    tenant: str | None  # whose requests it sees; None sees all
    rounds: collections.deque[list[str]] | None = None  # None until it gets a snapshot
    reading: bool = False  # whether it is waiting for more
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class EventHub:
    """Polls every replica for events, once for all of this ingress's watchers.

    Each poll is a round. It polls only while someone watches.
    """

    def __init__(self, replicas: Replicas, event_log: EventLog, shows_text: bool) -> None:
        self.replicas, self._event_log, self._shows_text = replicas, event_log, shows_text
        self._watchers: set[_Watcher] = set()
        self._poller = SingleFlight(self._run)
        self._cursors: dict[str, int] = {}
        self._deployments: list[Json] = []
        self._generators: set[str] = set()

    async def snapshot(self, tenant: str | None = None) -> Json:
        """Returns the state of every deployment and generator, as far as `tenant` may see it."""

        async def collect() -> Json:
            generators = await self.replicas.generators(EventQuery(None, True))
            return self._snapshot(await self.replicas.deployments(), generators.values())

        return visible_snapshot(await detach(collect()), tenant)

    async def watch(
        self, ends_on_drain: bool = True, tenant: str | None = None
    ) -> AsyncGenerator[list[str], None]:
        """Yields a snapshot and then the events of each round, as lists of JSON lines.

        A client's stream must end when the ingress drains, since Serve waits for each open
        response.
        """
        watcher = _Watcher(ends_on_drain, tenant)
        self._watchers.add(watcher)
        self._poller.start()
        try:
            while watcher in self._watchers:
                if watcher.rounds:
                    yield watcher.rounds.popleft()
                    continue
                watcher.changed.clear()
                watcher.reading = True
                await watcher.changed.wait()
                watcher.reading = False
        finally:
            self._watchers.discard(watcher)

    async def _run(self) -> None:
        while self._watchers:
            try:
                await self._round()
            except Exception:
                logger.exception("collecting events failed")
                for watcher in self._watchers:
                    watcher.rounds = None
            await asyncio.sleep(_ROUND_SECONDS)
        self._cursors.clear()

    async def _round(self) -> None:
        """Polls once, and gives each watcher the new events, or a snapshot if it is joining."""
        joining = {
            watcher for watcher in self._watchers if watcher.rounds is None and watcher.reading
        }
        query = EventQuery(self._cursors, bool(joining))
        deployments, generators, others = await asyncio.gather(
            self.replicas.deployments(),
            self.replicas.generators(query),
            self.replicas.other_ingresses(query),
        )
        ingresses = [self._event_log.read(self._cursors), *(others or ())]
        requests = [each for report in ingresses for each in report.events or ()]
        changes = self._changes(deployments, generators)
        merged = list(heapq.merge(changes, requests, key=lambda each: each["timestamp"]))
        lines_for = functools.cache(functools.partial(_lines, merged))
        # A snapshot lacks a generator that is silent, which must therefore appear anew.
        silent = () if joining else generators.keys() & self._cursors.keys()
        self._cursors = {name: self._cursors[name] for name in silent}
        self._cursors |= {r.replica: r.cursor for r in (*ingresses, *generators.values()) if r}
        if joining:
            first = event("snapshot", self._snapshot(deployments, generators.values()))
            opening_for = functools.cache(functools.partial(_lines, [first, *requests]))
        for watcher in list(self._watchers):
            if watcher in joining:
                watcher.rounds = collections.deque([opening_for(watcher.tenant)])
            elif watcher.rounds is not None and (lines := lines_for(watcher.tenant)):
                watcher.rounds.append(lines)
                if len(watcher.rounds) > _MAX_ROUNDS:
                    watcher.rounds = None
            if others is None and watcher.ends_on_drain:
                self._watchers.discard(watcher)
            if watcher.rounds or watcher not in self._watchers:
                watcher.changed.set()

    def _changes(
        self, deployments: list[Json], generators: dict[str, EventReport | None]
    ) -> Iterable[Json]:
        """Yields the generators' events, and events for the changes in what is running."""
        if deployments != self._deployments:
            yield event("deployments", {"deployments": deployments})
        for name in sorted(self._generators - generators.keys()):
            yield event("gone", {"replica": name})
        self._deployments, self._generators = deployments, set(generators)
        for report in filter(None, generators.values()):
            if report.events is not None:
                yield from report.events
            elif report.state:
                yield event("generator", report.state, report.state["step"])

    def _snapshot(self, deployments: list[Json], reports: Iterable[EventReport | None]) -> Json:
        return {
            "version": octavo.__version__,
            "shows_text": self._shows_text,
            "deployments": deployments,
            "generators": [report.state for report in reports if report and report.state],
        }


def _lines(events: list[Json], tenant: str | None) -> list[str]:
    """Returns the events that `tenant` may see, as JSON lines."""
    visible = (visible_event(each, tenant) for each in events)
    return [json.dumps(each, separators=(",", ":")) for each in visible if each]
