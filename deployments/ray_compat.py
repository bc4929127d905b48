"""Uses of Ray Serve's private names, for what its public API does not offer."""

import asyncio
from typing import Any

import ray
from ray.serve import context
from ray.serve._private import replica


def bind_grpc_to_node_address() -> None:
    """Makes this replica's gRPC port listen on the node's address. Call it in a constructor.

    Serve opens the port after the constructor, on every interface. Callers only ever dial the
    node's address, which on a laptop is loopback.
    """
    host = ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    module: Any = replica
    add_port = module.add_port_to_grpc_server

    def add_own_port(server: Any, asked: str) -> Any:
        return add_port(server, address if asked == "[::]:0" else asked)

    module.add_port_to_grpc_server = add_own_port


def http_host() -> str | None:
    """The address that Serve's proxies listen on, or None if Serve is not running or has none.

    It is fixed when Serve starts, whatever a later config says.
    """
    client = context._get_global_client(raise_if_no_controller_running=False)
    host: str | None = client.http_config.host if client else None
    return host


async def answers_within(broadcast: Any, seconds: float) -> list[Any]:
    """The answers that a broadcast gets in time. Serve's own call drops all if one is late."""
    calls: list[asyncio.Future[Any]] = []
    try:
        async with asyncio.timeout(seconds):
            results = await broadcast._fetch_replica_results_async()
            calls += [asyncio.ensure_future(result.get_async()) for result in results]
            await asyncio.gather(*calls, return_exceptions=True)
    except TimeoutError:
        pass  # the late calls are cancelled
    return [call.result() for call in calls if not call.cancelled() and not call.exception()]
