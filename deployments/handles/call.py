"""A call through a Serve handle, in which a lost replica is an ordinary `ConnectionError`."""

import asyncio
from typing import Any

import grpc
from ray.exceptions import RayActorError

from deployments.ray_compat import caller_is_cancelled
from octavo.errors import one_line


async def call_handle(handle: Any, *arguments: object) -> Any:
    """Makes a call through a Serve handle. Raises `ConnectionError` if its replica is lost."""
    response = handle.remote(*arguments)
    try:
        return await response
    except (RayActorError, grpc.RpcError, asyncio.CancelledError) as error:
        if caller_is_cancelled():
            response.cancel()
            raise
        raise ConnectionError(one_line(error)) from error
