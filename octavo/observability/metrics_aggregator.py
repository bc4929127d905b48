"""Sums the counters and histograms of all ingresses, in one place that outlives them.

A scrape of `/metrics` lands on any ingress replica, so each must give the totals of all, and no
total may fall when a replica goes. Each ingress has a `MetricsReporter`, which posts what it has
counted to the one `MetricsAggregator`.

No library does this. prometheus-client's multiprocess mode shares files, so it cannot span
machines. Ray's metrics are exported by each node on a port of its own, outside the API key's check,
under a `ray_` prefix and with a series for each replica. With either, users would lose vLLM's
metric names at `/metrics` on a cluster, and the JSON form.
"""

import asyncio
import contextlib
import logging
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from octavo.tasks import SingleFlight

logger = logging.getLogger(__name__)

Key = tuple[str, str, str]  # a metric, a model, and the value of its one other label
HEARTBEAT_SECONDS = 60
_SEND_SECONDS = 1
_STALE_SECONDS = 5  # after which an ingress's open requests no longer count
_MAX_RECENT = 100


class Finished(NamedTuple):
    """The latency and the speed of one request that succeeded."""

    seconds: float
    tokens_per_second: float


def _recent() -> deque[Finished]:
    return deque(maxlen=_MAX_RECENT)


@dataclass
class MetricsUpdate:
    """What one ingress has counted since its previous update."""

    source: str  # a random id of the ingress
    serial: int  # counts that ingress's updates
    started: float  # when the ingress started, as Unix time
    counts: defaultdict[Key, float] = field(default_factory=lambda: defaultdict(float))
    recent: deque[Finished] = field(default_factory=_recent)
    requests: int = 0  # that have ended
    active: int = 0  # requests open now


class Totals(NamedTuple):
    """The sums over all ingresses, since the first of them started."""

    started: float
    counts: dict[Key, float]
    recent: list[Finished]
    last_minute: int  # requests that ended in it
    active: int


PostUpdate = Callable[[MetricsUpdate], Awaitable[Totals]]  # sends an update to the aggregator


class _Source(NamedTuple):
    """What the aggregator keeps of an ingress's latest update."""

    at: float  # when it came
    serial: int
    active: int


class MetricsAggregator:
    """Adds up the updates of all ingresses."""

    def __init__(self) -> None:
        self.updated_at = time.monotonic()
        self._started = time.time()
        self._counts: defaultdict[Key, float] = defaultdict(float)
        self._recent = _recent()
        self._minute: deque[tuple[float, int]] = deque()
        self._sources: dict[str, _Source] = {}

    def post(self, update: MetricsUpdate) -> Totals:
        """Adds an update and returns the totals. One that is sent twice counts only once."""
        now = self.updated_at = time.monotonic()
        latest = self._sources.get(update.source)
        if latest is None or update.serial > latest.serial:
            for key, count in update.counts.items():
                self._counts[key] += count
            self._recent += update.recent
            self._minute.append((now, update.requests))
            self._sources[update.source] = _Source(now, update.serial, update.active)
        self._started = min(self._started, update.started)
        while self._minute and self._minute[0][0] < now - 60:
            self._minute.popleft()
        # An hour is long enough to remember a serial, in case its update is sent again.
        self._sources = {n: s for n, s in self._sources.items() if s.at > now - 3600}
        active = sum(s.active for s in self._sources.values() if s.at > now - _STALE_SECONDS)
        minute = sum(count for _, count in self._minute)
        return Totals(self._started, dict(self._counts), list(self._recent), minute, active)


class MetricsReporter:
    """Gathers one ingress's counts in `pending`, and posts them about once a second.

    Before each post it calls `collect`, which must bring `pending` up to date and return the number
    of open requests. An update that gets no answer is sent again.
    """

    def __init__(self, post: PostUpdate, collect: Callable[[], int]) -> None:
        self._post, self._collect = post, collect
        self.pending = MetricsUpdate(uuid.uuid4().hex, 0, time.time())
        self._unconfirmed: MetricsUpdate | None = None
        self._lock, self._busy = asyncio.Lock(), asyncio.Event()
        self._sender, self._send_now = SingleFlight(self._run), SingleFlight(self._send)

    def wake(self) -> None:
        """Has an update posted soon. Call it after writing to `pending` or opening a request."""
        self._busy.set()
        self._sender.start()

    async def totals(self) -> Totals | None:
        """Posts an update now and returns the totals, or None if the aggregator does not answer.

        Old totals would not do, since they could be lower than those another ingress has given.
        """
        self.wake()
        return await self._send_now()

    async def _run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._busy.wait(), HEARTBEAT_SECONDS)
            await asyncio.sleep(_SEND_SECONDS)
            self._busy.clear()
            await self._send()

    async def _send(self) -> Totals | None:
        async with self._lock:
            try:
                if self._unconfirmed:
                    await self._post(self._unconfirmed)
                self.pending.active = self._collect()
                update = self._unconfirmed = self.pending
                self.pending = MetricsUpdate(update.source, update.serial + 1, update.started)
                totals, self._unconfirmed = await self._post(update), None
            except Exception as error:
                logger.warning("the metrics aggregator does not answer: %r", error)
                self._busy.set()
                return None
            if update.active:
                self._busy.set()
            return totals
