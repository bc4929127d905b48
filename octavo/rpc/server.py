"""A port on which a process serves remote methods."""

import asyncio
import contextlib
import logging
import secrets
import socket
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from octavo.errors import RequestError, one_line
from octavo.rpc.codec import Argument, Method, Reply, unpack
from octavo.rpc.connection import Address, Call, Connection
from octavo.tasks import detach

logger = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.05
_BACKLOG = 1024  # every ingress may connect to a new replica at once


class Server:
    """Runs each call as a task, and cancels it if the caller closes the call or is lost.

    It listens on a free port of `host`, and admits only callers that have its `address`. A
    `RequestError` that a method raises is raised in the caller.
    """

    def __init__(self, host: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server((host, 0), family=family, backlog=_BACKLOG)
        port = self._socket.getsockname()[1]
        self.address = Address(host, port, secrets.token_hex(16), secrets.token_hex(16))
        self._methods: dict[str, tuple[Any, Callable[[Any, Call[Any]], Awaitable[None]]]] = {}
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._listener: asyncio.Server | None = None

    def unary(
        self, method: Method[Argument, Reply], function: Callable[[Argument], Awaitable[Reply]]
    ) -> None:
        """Adds a method that has one reply."""

        async def answer(argument: Argument, call: Call[Any]) -> None:
            await call.send(await function(argument))

        self.duplex(method, answer)

    def streaming(
        self,
        method: Method[Argument, Reply],
        function: Callable[[Argument], AsyncGenerator[Reply, None]],
    ) -> None:
        """Adds a method that yields its replies."""

        async def answer(argument: Argument, call: Call[Any]) -> None:
            async with contextlib.aclosing(function(argument)) as replies:
                async for reply in replies:
                    await call.send(reply)

        self.duplex(method, answer)

    def duplex(
        self,
        method: Method[Argument, Any],
        function: Callable[[Argument, Call[Any]], Awaitable[None]],
    ) -> None:
        """Adds a method that reads and sends its call's messages itself."""
        self._methods[method.name] = method.argument, function

    async def start(self) -> None:
        """Begins to take calls, unless it has begun."""
        self._listener = self._listener or await asyncio.get_running_loop().create_server(
            lambda: Connection(self.address, self._accept), sock=self._socket, backlog=_BACKLOG
        )

    async def drain(self) -> None:
        """Waits until no call is open, and then closes the port and the callers' connections."""
        while not all(each.closed or each.idle for each in self._connections):
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        (self._listener or self._socket).close()
        for connection in list(self._connections):
            connection.close()

    def _accept(self, call: Call[Any], name: str, argument: bytearray) -> None:
        self._connections.add(call.connection)
        call.on_end = detach(self._answer(call, name, argument)).cancel

    async def _answer(self, call: Call[Any], name: str, argument: bytearray) -> None:
        error: RequestError | str | None = None
        try:
            argument_type, function = self._methods[name]
            await function(unpack(argument, argument_type), call)
        except RequestError as refusal:
            error = refusal
        except Exception as failure:
            logger.exception("the remote method %s failed", name)
            error = one_line(failure)
        finally:
            call.on_end = None
            call.close(error)
