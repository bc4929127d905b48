"""The four ways to choose a replica. Where a request gives one nothing to go by, load decides."""

import itertools
import random
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Literal, Protocol

import xxhash

from octavo.engine.types import RoutingHints
from octavo.routing.routing_table import Tables, marks_of

PolicyName = Literal["cache_aware", "round_robin", "manual", "consistent_hashing"]
REMEMBERING = "cache_aware", "manual"
KEY_HEADER, WORKER_HEADER = "x-smg-routing-key", "x-smg-target-worker"

# A cached prefix is worth a load so far above the mean, and one more for so many units of it.
_MAX_OVER_MEAN, _UNITS_PER_REQUEST, _MAX_SLACK = 1.25, 4, 16


def read_route(headers: Mapping[str, str]) -> RoutingHints:
    key, worker = headers.get(KEY_HEADER, "").strip(), headers.get(WORKER_HEADER, "").strip()
    return RoutingHints(
        key=xxhash.xxh3_128_digest(key.encode()) if key else None,
        worker=int(worker) if worker.isdecimal() and len(worker) < 10 else None,
    )


class Memory(Protocol):
    """`Tables`, which may be in another process."""

    def claim(self, key: bytes, proposed: str, running: Collection[str]) -> Awaitable[str]: ...

    def longest(self, marks: Sequence[int]) -> Awaitable[dict[str, int]]: ...

    def note(self, marks: Sequence[int], replica: str) -> None: ...


class OwnMemory:
    def __init__(self, most_replicas: int) -> None:
        self._tables = Tables(most_replicas)
        self.note = self._tables.note

    async def claim(self, key: bytes, proposed: str, running: Collection[str]) -> str:
        return self._tables.claim(key, proposed, running)

    async def longest(self, marks: Sequence[int]) -> dict[str, int]:
        return self._tables.longest(marks)


class Policy:
    def __init__(self, name: PolicyName, memory: Memory, load: Callable[[str], int]) -> None:
        self._name, self._memory, self._load = name, memory, load
        self._random = random.Random()
        self._turns = itertools.count(self._random.getrandbits(16))  # callers begin apart

    async def choose(
        self,
        running: Sequence[str],
        usable: Sequence[str],
        route: RoutingHints,
        prompt: Callable[[], bytes],
    ) -> str:
        """One of `usable`. A header's index counts through `running`."""
        if self._name == "round_robin":
            return usable[next(self._turns) % len(usable)]
        if self._name == "cache_aware":
            return await self._by_prefix(usable, marks_of(prompt()))
        if self._name == "consistent_hashing":
            index = len(running) if route.worker is None else route.worker
            if index < len(running) and running[index] in usable:
                return running[index]
            if key := route.key:  # a replica that comes or goes moves only its own keys
                return max(usable, key=lambda name: xxhash.xxh3_64_intdigest(key + name.encode()))
        elif route.key:
            claimed = await self._memory.claim(route.key, self._by_load(usable), running)
            if claimed in usable:
                return claimed
        return self._by_load(usable)

    async def _by_prefix(self, usable: Sequence[str], marks: dict[int, int]) -> str:
        if not marks:
            return self._by_load(usable)
        longest = await self._memory.longest(list(marks)) if len(usable) > 1 else {}
        loads = {name: self._load(name) for name in usable}
        bound = _MAX_OVER_MEAN * sum(loads.values()) / len(loads)
        cached = {name: marks[mark] for name, mark in longest.items() if name in loads}
        worthwhile = {
            name: units
            for name, units in cached.items()
            if loads[name] <= bound + min(units / _UNITS_PER_REQUEST, _MAX_SLACK)
        }
        most = max(worthwhile.values(), default=0)
        chosen = self._by_load([name for name in worthwhile if worthwhile[name] == most] or usable)
        self._memory.note(list(marks), chosen)
        return chosen

    def _by_load(self, names: Sequence[str]) -> str:
        """The lighter of two. All callers would flock to the lightest, on figures seconds old."""
        return min(self._random.sample(names, min(2, len(names))), key=self._load)
