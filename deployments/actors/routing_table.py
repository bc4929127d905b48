"""Shares the routing tables among a deployment's replicas, in an actor that Serve keeps up."""

import asyncio
import time
from collections.abc import Collection, Sequence

import ray
from ray import serve
from ray.exceptions import RayError

from deployments.ray_compat import serve_logger
from octavo.routing.routing_table import RoutingTable
from octavo.rpc.client import Client
from octavo.rpc.codec import Argument, Method, Reply
from octavo.rpc.connection import Address
from octavo.rpc.server import Server
from octavo.tasks import SingleFlight, detach

ACTOR_NAME = "routing_table"
_TIMEOUT_SECONDS, _RETRY_SECONDS = 2, 3

# The methods of `RoutingTable`. Each argument begins with the pool's name.
_CLAIM = Method("claim", tuple[str, bytes, str, list[str]], str)
_LONGEST = Method("longest", tuple[str, list[int]], dict[str, int])
_RECORD = Method("record", tuple[str, list[int], str], type(None))


@ray.remote
class RoutingTableActor:
    """Holds a `RoutingTable` for each pool. `pools` maps a pool's name to its `max_replicas`."""

    def __init__(self, pools: dict[str, int]) -> None:
        self._tables = {pool: RoutingTable(max_replicas) for pool, max_replicas in pools.items()}
        self._server = Server(ray.util.get_node_ip_address())
        self._server.unary(_CLAIM, self._claim)
        self._server.unary(_LONGEST, self._longest)
        self._server.unary(_RECORD, self._record)
        self._start = SingleFlight(self._server.start)

    async def address(self) -> Address:
        await self._start()
        return self._server.address

    async def _claim(self, argument: tuple[str, bytes, str, list[str]]) -> str:
        return self._tables[argument[0]].claim(*argument[1:])

    async def _longest(self, argument: tuple[str, list[int]]) -> dict[str, int]:
        return self._tables[argument[0]].longest(argument[1])

    async def _record(self, argument: tuple[str, list[int], str]) -> None:
        self._tables[argument[0]].record(*argument[1:])


class SharedRoutingTable:
    """One pool's routing table, as calls to the actor.

    While the actor does not answer, this acts as an empty table, so requests are routed by load.
    """

    def __init__(self, pool: str) -> None:
        self._pool, self._failed_at = pool, -float(_RETRY_SECONDS)
        self._client: Client | None = None
        self._finder = SingleFlight(self._find_actor)

    async def claim(self, key: bytes, proposed: str, running: Collection[str]) -> str:
        return await self._call(_CLAIM, (self._pool, key, proposed, list(running))) or proposed

    async def longest(self, prefixes: Sequence[int]) -> dict[str, int]:
        return await self._call(_LONGEST, (self._pool, list(prefixes))) or {}

    def record(self, prefixes: Sequence[int], replica: str) -> None:
        detach(self._call(_RECORD, (self._pool, list(prefixes), replica)))

    async def _call(self, method: Method[Argument, Reply], argument: Argument) -> Reply | None:
        """Returns the actor's answer, or None if there is none in time or it failed just now."""
        if time.monotonic() - self._failed_at < _RETRY_SECONDS:
            return None
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                client = self._client = self._client or await self._finder()
                if not await client.reachable():
                    raise ConnectionError("the actor is out of reach")
                return await client.call(method, argument)
        except (RayError, OSError, ValueError) as error:  # a timeout is an OSError
            serve_logger.warning("routing by load: the routing tables do not answer: %r", error)
            self._client, self._failed_at = None, time.monotonic()
            return None

    async def _find_actor(self) -> Client:
        address = serve.get_deployment_actor(ACTOR_NAME).address.remote()
        return Client(await asyncio.wait_for(address, _TIMEOUT_SECONDS))
