"""Shares the routing tables among a deployment's replicas, in an actor that Serve keeps up."""

import asyncio
import time
from collections.abc import Collection, Sequence
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from deployments.ray_compat import serve_logger
from octavo.routing.routing_table import RoutingTable

ACTOR_NAME = "routing_table"
_TIMEOUT_SECONDS, _RETRY_SECONDS = 2, 3


@ray.remote
class RoutingTableActor:
    """Holds a `RoutingTable` for each pool. `pools` maps a pool's name to its `max_replicas`."""

    def __init__(self, pools: dict[str, int]) -> None:
        self._tables = {pool: RoutingTable(max_replicas) for pool, max_replicas in pools.items()}

    def call(self, pool: str, method: str, *arguments: Any) -> Any:
        return getattr(self._tables[pool], method)(*arguments)


class SharedRoutingTable:
    """One pool's routing table, as calls to the actor.

    While the actor does not answer, this acts as an empty table, so requests are routed by load.
    """

    def __init__(self, pool: str) -> None:
        self._pool, self._failed_at = pool, -float(_RETRY_SECONDS)
        self._actor: Any = None

    async def claim(self, key: bytes, proposed: str, running: Collection[str]) -> str:
        return await self._call("claim", key, proposed, running) or proposed

    async def longest(self, prefixes: Sequence[int]) -> dict[str, int]:
        return await self._call("longest", prefixes) or {}

    def record(self, prefixes: Sequence[int], replica: str) -> None:
        self._send("record", prefixes, replica)

    async def _call(self, *arguments: Any) -> Any:
        """Returns the actor's answer, or None if there is none in time."""
        try:
            answer = self._send(*arguments)
            return answer and await asyncio.wait_for(answer, _TIMEOUT_SECONDS)
        except (RayError, TimeoutError) as error:
            return self._give_up(error)

    def _send(self, *arguments: Any) -> Any:
        """Starts a call and returns its reference, or None if the actor failed a moment ago."""
        if time.monotonic() - self._failed_at < _RETRY_SECONDS:
            return None
        try:
            self._actor = self._actor or serve.get_deployment_actor(ACTOR_NAME)
        except ValueError as error:
            return self._give_up(error)
        return self._actor.call.remote(self._pool, *arguments)

    def _give_up(self, error: Exception) -> Any:
        serve_logger.warning("routing by load, since the routing tables do not answer: %r", error)
        self._actor, self._failed_at = None, time.monotonic()
