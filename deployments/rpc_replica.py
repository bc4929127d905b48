"""The base class of the deployments whose replicas have an RPC port."""

from typing import Any

import ray

from deployments.autoscaling import CpuLoad
from deployments.ray_compat import set_up_replica
from deployments.replica_set import ADDRESS
from octavo import machine
from octavo.rpc.server import Server


class RpcReplica:
    """Joins a replica's RPC server to Ray Serve, which does not see the calls that it gets.

    A subclass adds its methods to `rpc`, and says in `metadata` what it serves. The port opens
    once the constructor has ended.
    """

    def __init__(self) -> None:
        set_up_replica()
        self.rpc = Server(ray.util.get_node_ip_address())
        self.metadata: dict[str, Any] = {}
        self._cpu_load: CpuLoad | None = None

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Serve's hook, run once: tells callers what this replica serves, and how to reach it.

        The address has the port's passwords. It travels as Serve's own messages do, which only
        holders of Ray's token can read.
        """
        machine.calm_garbage_collector()
        await self.rpc.start()
        return self.metadata | {ADDRESS: list(self.rpc.address)}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Serve's hook: reports how busy this process is (see autoscaling.py)."""
        self._cpu_load = self._cpu_load or CpuLoad()
        return self._cpu_load()

    async def ping(self) -> None:
        """Does nothing. A call to it waits for a replica to start, or finds one that is frozen."""

    async def __del__(self) -> None:
        """Serve's hook, for a replica that is being removed: stays until its open calls end."""
        if hasattr(self, "rpc"):  # or else its constructor failed
            await self.rpc.drain()
