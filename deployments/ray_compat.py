"""Every private name of Ray that octavo uses, and the workarounds for Ray Serve's behaviour.

Each has a test in tests/deployments/test_ray_compat.py that fails when Ray changes. One workaround
lives elsewhere, since code that does not import Ray needs it: `octavo.tasks.detach`.
"""

import asyncio
import functools
import logging
from collections.abc import Collection
from typing import Any

import ray
from ray.serve import context
from ray.serve._private import replica
from starlette.types import Message

serve_logger = logging.getLogger("ray.serve")

# As an actor's `resources`, this places it on the head node.
ON_HEAD_NODE = {"node:__internal_head__": 0.001}


def set_up_replica() -> None:
    """Applies the workarounds that every replica needs. Call it first in a constructor."""
    _bind_grpc_to_node_address()
    # Serve files a replica's standard error as INFO, which its log level drops. So octavo's log
    # records go to Serve's own logger.
    for package in ("octavo", "octavo_kernels"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_ServeLogHandler()], False


class _ServeLogHandler(logging.Handler):
    """Passes log records on to Serve's logger."""

    def emit(self, record: logging.LogRecord) -> None:
        serve_logger.handle(record)


def _bind_grpc_to_node_address() -> None:
    """Makes this replica's gRPC port listen only on the node's address.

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


def with_transport(handle: Any, *, grpc: bool = True, **options: Any) -> Any:
    """Returns `handle.options(**options)`, calling over gRPC or else over Ray's actor transport.

    A gRPC call costs half as much. Only the actor transport uses the object store, which large
    results need.
    """
    return handle.options(_by_reference=not grpc, **options)


def caller_is_cancelled() -> bool:
    """Whether the current task has been cancelled.

    A handle call also raises `CancelledError` when the replica cancels it, as one that stops may.
    That is a lost call, which must not pass for the caller's own cancellation.
    """
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def http_host() -> str | None:
    """Returns the address that Serve's proxies listen on, or None if no proxy runs.

    It is fixed when Serve starts, whatever a later config says.
    """
    client = context._get_global_client(raise_if_no_controller_running=False)
    host: str | None = client.http_config.host if client else None
    return host


async def answers_within(broadcast: Any, seconds: float) -> list[Any]:
    """Returns a broadcast's timely answers. Serve's own method drops them all if one is late."""
    calls: list[asyncio.Future[Any]] = []
    try:
        async with asyncio.timeout(seconds):
            results = await broadcast._fetch_replica_results_async()
            calls += [asyncio.ensure_future(result.get_async()) for result in results]
            await asyncio.gather(*calls, return_exceptions=True)
    except TimeoutError:
        pass  # the late calls are cancelled
    return [call.result() for call in calls if not call.cancelled() and not call.exception()]


def unsent_messages(send: Any) -> Collection[Message]:
    """Returns the live queue of ASGI messages that Serve's `send` has yet to give to the proxy.

    The queue is reachable only through the closure of `send`. With any other `send` this returns
    an empty collection, which turns back-pressure off, and warns once.
    """
    try:
        cell = send.__closure__[send.__code__.co_freevars.index("result_queue")]
        queue: Collection[Message] = cell.cell_contents._message_queue
    except (AttributeError, ValueError):
        _warn_of_no_back_pressure()
        return ()
    return queue


@functools.cache
def _warn_of_no_back_pressure() -> None:
    serve_logger.warning("this front end of Serve hides a slow client from us")
