"""The counts of all ingresses, kept apart from them so that none falls when one goes."""

import asyncio
import collections
import contextlib
import logging
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from octavo.tasks import detach

logger = logging.getLogger(__name__)

Key = tuple[str, str, str]  # a metric, a model, and the value of its one other label
HEARTBEAT_SECONDS = 60
_SEND_SECONDS = 1
_SILENT_SECONDS = 5  # after which an ingress's open requests no longer count
_RECENT = 100


class Finished(NamedTuple):
    seconds: float
    tokens_per_second: float


def _recent() -> collections.deque[Finished]:
    return collections.deque(maxlen=_RECENT)


@dataclass
class MetricsUpdate:
    """What one ingress has counted since its last."""

    source: str
    serial: int
    started: float  # the ingress
    counts: collections.defaultdict[Key, float] = field(
        default_factory=lambda: collections.defaultdict(float)
    )
    recent: collections.deque[Finished] = field(default_factory=_recent)
    requests: int = 0
    active: int = 0


class Totals(NamedTuple):
    started: float
    counts: dict[Key, float]
    recent: list[Finished]
    last_minute: int  # requests
    active: int


class MetricsAggregator:
    def __init__(self) -> None:
        self.heard_at = time.monotonic()
        self._started = time.time()
        self._counts: collections.defaultdict[Key, float] = collections.defaultdict(float)
        self._recent = _recent()
        self._minute: collections.deque[tuple[float, int]] = collections.deque()
        self._sources: dict[str, tuple[float, int, int]] = {}  # when heard, its serial, its active

    def post(self, sheet: MetricsUpdate) -> Totals:
        """A sheet whose answer was lost comes again, and counts once."""
        now = self.heard_at = time.monotonic()
        if sheet.serial > self._sources.get(sheet.source, (0, -1, 0))[1]:
            for key, count in sheet.counts.items():
                self._counts[key] += count
            self._recent += sheet.recent
            self._minute.append((now, sheet.requests))
            self._sources[sheet.source] = now, sheet.serial, sheet.active
        self._started = min(self._started, sheet.started)
        while self._minute and self._minute[0][0] < now - 60:
            self._minute.popleft()
        self._sources = {name: it for name, it in self._sources.items() if it[0] > now - 3600}
        active = sum(count for at, _, count in self._sources.values() if at > now - _SILENT_SECONDS)
        minute = sum(count for _, count in self._minute)
        return Totals(self._started, dict(self._counts), list(self._recent), minute, active)


class MetricsReporter:
    """An ingress's side. `settle` brings the sheet up to date, and gives the open requests."""

    def __init__(
        self, post: Callable[[MetricsUpdate], Awaitable[Totals]], settle: Callable[[], int]
    ):
        self._post, self._settle = post, settle
        self.sheet = MetricsUpdate(uuid.uuid4().hex, 0, time.time())
        self._unanswered: MetricsUpdate | None = None
        self._turn, self._busy = asyncio.Lock(), asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._asking: asyncio.Task[Totals | None] | None = None

    def wake(self) -> None:
        """Whoever writes on the sheet, or opens a request, calls this."""
        self._busy.set()
        if self._task is None:
            self._task = detach(self._run())

    async def totals(self) -> Totals | None:
        """None while the ledger is away: old totals could be lower than another ingress gave."""
        self.wake()
        if self._asking is None or self._asking.done():
            self._asking = detach(self._send())
        return await asyncio.shield(self._asking)

    async def _run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._busy.wait(), HEARTBEAT_SECONDS)
            await asyncio.sleep(_SEND_SECONDS)
            self._busy.clear()
            await self._send()

    async def _send(self) -> Totals | None:
        async with self._turn:
            try:
                if self._unanswered:
                    await self._post(self._unanswered)
                self.sheet.active = self._settle()
                sheet = self._unanswered = self.sheet
                self.sheet = MetricsUpdate(sheet.source, sheet.serial + 1, sheet.started)
                totals, self._unanswered = await self._post(sheet), None
            except Exception as error:
                logger.warning("the counters' ledger is away: %r", error)
                self._busy.set()
                return None
            if sheet.active:
                self._busy.set()
            return totals
