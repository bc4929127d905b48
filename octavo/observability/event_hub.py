"""Collects all replicas' events once for all the watchers of an ingress."""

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
from octavo.tasks import detach

logger = logging.getLogger(__name__)

_ROUND_SECONDS = 0.25
_MAX_ROUNDS = 16  # that a watcher has not read


class Replicas(Protocol):
    name: str  # of this ingress

    async def deployments(self) -> list[Json]: ...

    async def generators(self, ask: EventQuery) -> dict[str, EventReport | None]:
        """Each that runs, with None for one that did not answer in time."""

    async def other_ingresses(self, ask: EventQuery) -> list[EventReport] | None:
        """None if this one is draining."""


@dataclass(eq=False)
class _Watcher:
    ends: bool  # when this ingress drains
    tenant: str | None  # whose requests it sees; None sees all
    rounds: collections.deque[list[str]] | None = None  # None until it gets a snapshot
    reading: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class EventHub:
    def __init__(self, replicas: Replicas, journal: EventLog, shows_text: bool) -> None:
        self.replicas, self._journal, self._shows_text = replicas, journal, shows_text
        self._watchers: set[_Watcher] = set()
        self._task: asyncio.Task[None] | None = None
        self._cursors: dict[str, int] = {}
        self._deployments: list[Json] = []
        self._generators: set[str] = set()

    async def snapshot(self, tenant: str | None = None) -> Json:
        async def look() -> Json:
            generators = await self.replicas.generators(EventQuery(None, True))
            return self._snapshot(await self.replicas.deployments(), generators.values())

        whole = await detach(look())
        return visible_snapshot(whole, tenant)

    async def watch(
        self, ends: bool = True, tenant: str | None = None
    ) -> AsyncGenerator[list[str], None]:
        """Lines of JSON. Serve waits for each open response, so it `ends` as the ingress drains."""
        self._watchers.add(watcher := _Watcher(ends, tenant))
        if self._task is None or self._task.done():
            self._task = detach(self._run())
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
        fresh = {
            watcher for watcher in self._watchers if watcher.rounds is None and watcher.reading
        }
        ask = EventQuery(self._cursors, bool(fresh))
        deployments, generators, others = await asyncio.gather(
            self.replicas.deployments(),
            self.replicas.generators(ask),
            self.replicas.other_ingresses(ask),
        )
        ingresses = [self._journal.read(self._cursors), *(others or ())]
        requests = [each for report in ingresses for each in report.events or ()]
        changes = self._changes(deployments, generators)
        merged = list(heapq.merge(changes, requests, key=lambda each: each["timestamp"]))
        lines_for = functools.cache(functools.partial(_lines, merged))
        # A snapshot lacks a generator that is silent, which must therefore appear anew.
        silent = () if fresh else generators.keys() & self._cursors.keys()
        self._cursors = {name: self._cursors[name] for name in silent}
        self._cursors |= {r.replica: r.cursor for r in (*ingresses, *generators.values()) if r}
        if fresh:
            first = event("snapshot", self._snapshot(deployments, generators.values()))
            opening_for = functools.cache(functools.partial(_lines, [first, *requests]))
        for watcher in list(self._watchers):
            if watcher in fresh:
                watcher.rounds = collections.deque([opening_for(watcher.tenant)])
            elif watcher.rounds is not None and (lines := lines_for(watcher.tenant)):
                watcher.rounds.append(lines)
                watcher.rounds = watcher.rounds if len(watcher.rounds) <= _MAX_ROUNDS else None
            if others is None and watcher.ends:
                self._watchers.discard(watcher)
            if watcher.rounds or watcher not in self._watchers:
                watcher.changed.set()

    def _changes(
        self, deployments: list[Json], generators: dict[str, EventReport | None]
    ) -> Iterable[Json]:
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
    visible = (visible_event(each, tenant) for each in events)
    return [json.dumps(each, separators=(",", ":")) for each in visible if each]
