"""Has Ray Serve's HTTP proxy reach the ingresses by RPC. This code runs in the proxy's process.

The proxy still routes, counts and logs each request. It uses its own way to a replica for other
applications, for WebSockets, under a timeout of Serve's, and while no ingress answers.
"""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from starlette.types import Message, Receive, Scope

from deployments import ray_compat
from deployments.replica_set import ReplicaSet
from octavo.api.forwarding import forward
from octavo.rpc.client import Client
from octavo.rpc.connection import RemoteError

_ingresses: dict[Any, ReplicaSet | None] = {}  # by deployment id; None until its first request
_LOST: list[Message] = [
    {"type": "http.response.start", "status": 502, "headers": [(b"content-type", b"text/plain")]},
    {"type": "http.response.body", "body": b"The ingress failed before it answered. Try again."},
]


def forward_requests_for(deployment: Any) -> None:
    """From now on, this process's proxy sends the requests for that deployment by RPC."""
    if not _ingresses:
        ray_compat.intercept_proxy_requests(_respond)
    _ingresses.setdefault(deployment, None)


async def _respond(
    handle: Any, scope: Scope, receive: Receive
) -> AsyncGenerator[Message, None] | None:
    """Returns the messages of the response, or None to leave the request to Serve."""
    if (deployment := handle.deployment_id) not in _ingresses:
        return None
    replicas = _ingresses[deployment] = _ingresses[deployment] or ReplicaSet(handle)
    client = await replicas.pick()
    return _messages(client, scope, receive) if client else None


async def _messages(
    client: Client, scope: Scope, receive: Receive
) -> AsyncGenerator[Message, None]:
    """If the ingress fails, a response that has begun just stops, which breaks the connection."""
    begun = False
    try:
        async with contextlib.aclosing(forward(client, scope, receive)) as messages:
            async for message in messages:
                begun = True
                yield message
    except (ConnectionError, RemoteError) as error:
        ray_compat.serve_logger.warning("a request lost its ingress: %r", error)
        for message in () if begun else _LOST:
            yield dict(message)
