"""The routing tables that all replicas of one deployment share, in an actor that Serve keeps up."""

import asyncio
import logging
import time
from collections.abc import Collection, Sequence
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from octavo.routing.routing_table import Tables

logger = logging.getLogger("ray.serve")

NAME = "directory"
_PATIENCE_SECONDS, _REST_SECONDS = 2, 3


@ray.remote
class Directory:
    def __init__(self, pools: dict[str, int]) -> None:
        self._tables = {pool: Tables(most_replicas) for pool, most_replicas in pools.items()}

    def ask(self, pool: str, method: str, *arguments: Any) -> Any:
        return getattr(self._tables[pool], method)(*arguments)


class SharedMemory:
    """While the actor is away it remembers nothing, and requests go by load."""

    def __init__(self, pool: str) -> None:
        self._pool, self._failed_at = pool, -float(_REST_SECONDS)
        self._actor: Any = None

    async def claim(self, key: bytes, proposed: str, running: Collection[str]) -> str:
        return await self._ask("claim", key, proposed, running) or proposed

    async def longest(self, marks: Sequence[int]) -> dict[str, int]:
        return await self._ask("longest", marks) or {}

    def note(self, marks: Sequence[int], replica: str) -> None:
        self._send("note", marks, replica)

    async def _ask(self, *call: Any) -> Any:
        try:
            answer = self._send(*call)
            return answer and await asyncio.wait_for(answer, _PATIENCE_SECONDS)
        except (RayError, TimeoutError) as error:
            return self._give_up(error)

    def _send(self, *call: Any) -> Any:
        if time.monotonic() - self._failed_at < _REST_SECONDS:
            return None
        try:
            self._actor = self._actor or serve.get_deployment_actor(NAME)
        except ValueError as error:
            return self._give_up(error)
        return self._actor.ask.remote(self._pool, *call)

    def _give_up(self, error: Exception) -> Any:
        logger.warning("routing by load, since the routing tables do not answer: %r", error)
        self._actor, self._failed_at = None, time.monotonic()
