"""Every private name of Ray that octavo uses, and the workarounds for Ray Serve's behaviour.

Each has a test in tests/deployments/test_ray_compat.py that fails when Ray changes. One workaround
lives elsewhere, since code that does not import Ray needs it: `octavo.tasks.detach`.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from typing import Any

import ray
from ray.serve import context
from ray.serve._private import constants, replica
from starlette.types import Message, Receive, Scope

serve_logger = logging.getLogger("ray.serve")

# As an actor's `resources`, this places it on the head node.
ON_HEAD_NODE = {"node:__internal_head__": 0.001}
# With HAProxy in place of its own proxy, Serve refuses a custom router for an ingress.
USES_HAPROXY: bool = constants.RAY_SERVE_ENABLE_HA_PROXY
_CLIENT_CLOSED = "499"  # the status under which the proxy counts a request with no response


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


def intercept_proxy_requests(
    respond: Callable[[Any, Scope, Receive], Awaitable[AsyncGenerator[Message, None] | None]],
) -> None:
    """Has this process's HTTP proxy offer each request to `respond`, once it has found the handle.

    `respond` returns the response's messages, or None to have the proxy call the handle. Requests
    under one of Serve's timeouts are not offered, since only the proxy's own call enforces those.
    """
    from ray.serve._private import proxy

    module: Any = proxy
    call_handle = module.HTTPProxy.send_request_to_replica

    async def send_request_to_replica(self: Any, **arguments: Any) -> AsyncGenerator[Any, None]:
        request, response = arguments["proxy_request"], None
        timeout = module.parse_request_timeout_header(dict(request.headers), self.request_timeout_s)
        if request.request_type == "http" and timeout is None:
            response = await respond(arguments["handle"], request.scope, request.receive)
        status = _CLIENT_CLOSED
        async with contextlib.aclosing(response or call_handle(self, **arguments)) as messages:
            async for message in messages:
                if response and "status" in message:
                    status = str(message["status"])
                yield message
        if response:
            yield module.ResponseStatus(code=status, is_error=status.startswith(("4", "5")))

    module.HTTPProxy.send_request_to_replica = send_request_to_replica


def run_proxies_beside_ingresses() -> None:
    """Has `proxy_location: EveryNode` skip the nodes that have no ingress, other than the head.

    A stream through a GPU node's proxy would break with that node, and the proxy would keep an idle
    node up. Serve's controller calls this as it starts, by the name in `CONTROLLER_ENV`.
    """
    from ray.serve._private.deployment_state import DeploymentStateManager

    def nodes_with_an_ingress(self: Any) -> set[str]:
        states = self._deployment_states.values()
        ingresses = (state for state in states if state.target_info and state.target_info.ingress)
        return {node for state in ingresses for node in state.get_active_node_ids()}

    DeploymentStateManager.get_active_node_ids = nodes_with_an_ingress  # type: ignore[method-assign]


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
