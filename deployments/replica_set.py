"""The running replicas of a deployment, as its callers see them, with an RPC client for each."""

import random
from typing import Any

import xxhash
from ray.serve.request_router import RequestRouter, RunningReplica

from octavo.rpc.client import Client
from octavo.rpc.connection import Address

# This process's routers, by their deployment's id. request_router.py fills it.
ROUTERS: dict[Any, RequestRouter] = {}
ADDRESS = "rpc_address"  # the key of a replica's `Address` in its metadata


class ReplicaSet:
    """Follows the list of replicas that Serve sends to a handle's router.

    It is empty until the first call through the handle, at which Serve makes the router.
    """

    def __init__(self, handle: Any) -> None:
        self._deployment = handle.deployment_id
        self._listed: dict[Any, RunningReplica] = {}
        self._running: dict[str, RunningReplica] = {}
        self.metadata: dict[str, dict[str, Any]] = {}  # of each running replica
        # Of each running replica, and of those that are draining with calls of ours.
        self.clients: dict[str, Client] = {}

    @property
    def has_router(self) -> bool:
        return self._deployment in ROUTERS

    def running(self) -> list[str]:
        """Brings this set up to date, and returns the running replicas' ids in sorted order."""
        listed = ROUTERS[self._deployment].curr_replicas if self.has_router else self._listed
        # Serve replaces the dictionary on an update, and removes a dead replica from it in place.
        if listed is not self._listed or len(listed) != len(self._running):
            self._update(listed)
        return list(self._running)

    def routing_stats(self, replica: str) -> dict[str, Any]:
        return self._running[replica].routing_stats if replica in self._running else {}

    async def pick(self, key: str | None = None) -> Client | None:
        """Returns the client of a replica that answers and has `key` in its metadata, if any does.

        Of two random replicas it prefers the one with fewer of our calls.
        """
        names = [name for name in self.running() if not key or key in self.metadata[name]]
        clients = [self.clients[name] for name in names]
        while clients:
            pair = random.sample(clients, 2) if len(clients) > 1 else clients
            client = min(pair, key=lambda each: each.open_calls)
            if await client.reachable():
                return client
            clients.remove(client)
        return None

    async def pick_by_hash(self, key: str, value: bytes) -> Client | None:
        """As `pick`, but all callers choose one replica for a value (rendezvous hashing)."""
        names, seed = self.running(), xxhash.xxh3_64_intdigest(value)
        names.sort(key=lambda name: xxhash.xxh3_64_intdigest(name.encode(), seed))
        for client in [self.clients[name] for name in names if key in self.metadata[name]]:
            if await client.reachable():
                return client
        return None

    def _update(self, listed: dict[Any, RunningReplica]) -> None:
        self._listed = listed
        self._running = dict(sorted((key.unique_id, each) for key, each in listed.items()))
        self.metadata = {name: each.replica_metadata for name, each in self._running.items()}
        self.clients = {
            name: client
            for name, client in self.clients.items()
            if name in self._running or client.open_calls
        }
        for name in self._running.keys() - self.clients.keys():
            self.clients[name] = Client(Address(*self.metadata[name][ADDRESS]))
