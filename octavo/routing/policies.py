"""The routing policies: the four ways to choose a replica for a request.

`round_robin` takes turns. `cache_aware` prefers the replica whose prefix cache most likely holds
the prompt. `manual` keeps each routing key on the replica that first got it. `consistent_hashing`
follows a worker index, or hashes the key. When a request gives a policy nothing to go by, load
decides.
"""

import itertools
import random
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Literal, Protocol

import xxhash

from octavo.engine.types import RoutingHints
from octavo.routing.routing_table import RoutingTable, prefix_hashes

PolicyName = Literal["cache_aware", "round_robin", "manual", "consistent_hashing"]
STATEFUL_POLICIES = "cache_aware", "manual"  # those that need a routing table
KEY_HEADER, WORKER_HEADER = "x-smg-routing-key", "x-smg-target-worker"

# `cache_aware` follows a cached prefix while its replica's load is at most _MAX_OVER_MEAN times the
# mean, plus one request for each _UNITS_PER_REQUEST of the prefix, up to _MAX_SLACK requests.
_MAX_OVER_MEAN, _UNITS_PER_REQUEST, _MAX_SLACK = 1.25, 4, 16


def read_route(headers: Mapping[str, str]) -> RoutingHints:
    """Reads the routing headers of an HTTP request. A malformed one counts as absent."""
    key, worker = headers.get(KEY_HEADER, "").strip(), headers.get(WORKER_HEADER, "").strip()
    return RoutingHints(
        key=xxhash.xxh3_128_digest(key.encode()) if key else None,
        worker=int(worker) if worker.isdecimal() and len(worker) < 10 else None,
    )


class AsyncRoutingTable(Protocol):
    """The methods of `RoutingTable`, for a table that may be in another process."""

    def claim(self, key: bytes, proposed: str, running: Collection[str]) -> Awaitable[str]: ...

    def longest(self, prefixes: Sequence[int]) -> Awaitable[dict[str, int]]: ...

    def record(self, prefixes: Sequence[int], replica: str) -> None: ...


class LocalRoutingTable:
    """An `AsyncRoutingTable` in this process, for a caller that shares it with no other."""

    def __init__(self, max_replicas: int) -> None:
        self._table = RoutingTable(max_replicas)
        self.record = self._table.record

    async def claim(self, key: bytes, proposed: str, running: Collection[str]) -> str:
        return self._table.claim(key, proposed, running)

    async def longest(self, prefixes: Sequence[int]) -> dict[str, int]:
        return self._table.longest(prefixes)


class Policy:
    """Chooses replicas by one named policy. `load` gives the number of a replica's requests."""

    def __init__(
        self, name: PolicyName, table: AsyncRoutingTable, load: Callable[[str], int]
    ) -> None:
        self._name, self._table, self._load = name, table, load
        self._random = random.Random()
        self._turns = itertools.count(self._random.getrandbits(16))  # so callers start apart

    async def choose(
        self,
        running: Sequence[str],
        usable: Sequence[str],
        route: RoutingHints,
        prompt: Callable[[], bytes],
    ) -> str:
        """Returns one of the `usable` replicas.

        The worker header's index counts through `running`. `prompt` is a function, so that only
        `cache_aware` pays for making its bytes.
        """
        if self._name == "round_robin":
            return usable[next(self._turns) % len(usable)]
        if self._name == "cache_aware":
            return await self._by_prefix(usable, prefix_hashes(prompt()))
        if self._name == "consistent_hashing":
            index = route.worker
            if index is not None and index < len(running) and running[index] in usable:
                return running[index]
            if key := route.key:  # rendezvous hashing: a change moves only that replica's keys
                return max(usable, key=lambda name: xxhash.xxh3_64_intdigest(key + name.encode()))
        elif route.key:  # the `manual` policy
            claimed = await self._table.claim(route.key, self._by_load(usable), running)
            if claimed in usable:
                return claimed
        return self._by_load(usable)

    async def _by_prefix(self, usable: Sequence[str], prefixes: dict[int, int]) -> str:
        """Returns the replica with the longest cached prefix, among those not overloaded."""
        if not prefixes:
            return self._by_load(usable)
        longest = await self._table.longest(list(prefixes)) if len(usable) > 1 else {}
        loads = {name: self._load(name) for name in usable}
        bound = _MAX_OVER_MEAN * sum(loads.values()) / len(loads)
        cached = {name: prefixes[prefix] for name, prefix in longest.items() if name in loads}
        worthwhile = {
            name: units
            for name, units in cached.items()
            if loads[name] <= bound + min(units / _UNITS_PER_REQUEST, _MAX_SLACK)
        }
        most = max(worthwhile.values(), default=0)
        chosen = self._by_load([name for name in worthwhile if worthwhile[name] == most] or usable)
        self._table.record(list(prefixes), chosen)
        return chosen

    def _by_load(self, names: Sequence[str]) -> str:
        """Returns the less loaded of two random replicas ("power of two choices").

        Loads are seconds old, so always taking the least loaded would send every caller to one
        replica.
        """
        return min(self._random.sample(names, min(2, len(names))), key=self._load)
