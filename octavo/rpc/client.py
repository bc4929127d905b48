"""Connects to servers, and calls their methods."""

import asyncio
from typing import Any

from octavo.rpc.codec import Argument, Method, Reply
from octavo.rpc.connection import Address, Call, Connection
from octavo.tasks import SingleFlight

_CONNECT_SECONDS = 3


class Client:
    """Calls one server, over a connection that it makes at first use and again after a loss.

    The connection lasts until the server closes it. Not thread-safe: use it from one event loop.
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        self._connection: Connection | None = None
        self._connector = SingleFlight(self._connect)

    @property
    def open_calls(self) -> int:
        return len(self._connection.calls) if self._connection else 0

    async def reachable(self) -> bool:
        """Connects if need be, and returns whether the server answers. Call it before `open`."""
        if self._connection is None or self._connection.closed:
            await self._connector()
        return self._connection is not None and self._connection.responsive

    def open(self, method: Method[Argument, Reply], argument: Argument) -> Call[Reply]:
        """Begins a call, which the caller must close."""
        assert self._connection
        return self._connection.open(method.name, argument, method.reply)

    async def call(self, method: Method[Argument, Reply], argument: Argument) -> Reply:
        """Calls a method that has one reply. Raises `ConnectionError` if the server is lost."""
        call = self.open(method, argument)
        try:
            return await anext(call)
        except StopAsyncIteration:
            raise ConnectionError("the server cancelled the call") from None
        finally:
            call.close()

    async def _connect(self) -> None:
        loop, address = asyncio.get_running_loop(), self._address
        connection: Any = None
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                _, connection = await loop.create_connection(
                    lambda: Connection(address), address.host, address.port
                )
                await connection.settled.wait()
        except OSError:  # which a timeout is too
            pass
        # A connection that still waits for the server's password may yet become responsive.
        self._connection = connection
