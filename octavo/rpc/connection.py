"""One TCP connection that carries many calls, each a two-way stream of messages.

Each end first sends its password, and then frames: a `_HEADER` and a packed payload. All frames of
one turn of the event loop leave in one write. Nothing is encrypted, as with Ray's own traffic.
"""

import asyncio
import collections
import hmac
import itertools
import struct
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar, cast

from octavo.errors import RequestError
from octavo.rpc.codec import pack, unpack

T = TypeVar("T")

HEARTBEAT_SECONDS = 1.0
MAX_MISSED_HEARTBEATS = 20  # in a row. The other end is then frozen or cut off
WINDOW_BYTES = 256 << 10  # how much of a call may be sent but unread before `send` waits

_HEADER = struct.Struct("<IBQ")  # the payload's size, the frame's kind, the call's number
_OPEN = 0  # begins a call; the payload is the method's name, a zero byte and the argument
_MESSAGE = 1
_CREDIT = 2  # says how many bytes of a call's messages have been read
_END = 3  # ends a call in both directions; the payload is an error or None
_HEARTBEAT = 4


class Address(NamedTuple):
    """Where a server listens, and the passwords by which it and its clients know each other."""

    host: str
    port: int
    client_password: str
    server_password: str

    def __repr__(self) -> str:
        return f"{self.host}:{self.port}"


class RemoteError(Exception):
    """A remote method raised something other than a `RequestError`."""


class Call(Generic[T]):
    """One end of a call. Iterate over it, from one task, for the other end's messages.

    Iteration stops when either end closes the call. It raises the error that the other end closed
    it with, or `ConnectionError` if the connection was lost.
    """

    def __init__(self, connection: "Connection", number: int, message_type: Any) -> None:
        self.connection, self._number, self._message_type = connection, number, message_type
        self._inbox: collections.deque[bytearray] = collections.deque()
        self._arrival: asyncio.Future[None] | None = None  # what the reader waits for
        self._credit_arrived = asyncio.Event()
        self._credit, self._read_bytes = WINDOW_BYTES, 0
        self._error: Exception | None = None
        self.ended = False
        self.on_end: Callable[[], object] | None = None

    async def send(self, message: Any) -> None:
        """Sends a message, once the other end has room for it. After the end, it is dropped."""
        while self._credit <= 0 and not self.ended:
            self._credit_arrived.clear()
            await self._credit_arrived.wait()
        if not self.ended:
            payload = pack(message)
            self._credit -= len(payload)
            self.connection.write(_MESSAGE, self._number, payload)

    def close(self, error: RequestError | str | None = None) -> None:
        """Ends the call, unless it has ended. A string becomes a `RemoteError` at the other end."""
        if not self.ended:
            self.connection.write(_END, self._number, pack(error))
            self.end(None)

    def __aiter__(self) -> "Call[T]":
        return self

    async def __anext__(self) -> T:
        while not self._inbox:
            if self.ended:
                raise self._error or StopAsyncIteration
            self._arrival = self.connection.loop.create_future()
            await self._arrival
        payload = self._inbox.popleft()
        self._read_bytes += len(payload)
        if self._read_bytes >= WINDOW_BYTES // 2 and not self.ended:
            self.connection.write(_CREDIT, self._number, pack(self._read_bytes))
            self._read_bytes = 0
        message: T = unpack(payload, self._message_type)
        return message

    def on_frame(self, kind: int, payload: bytearray) -> None:
        if kind == _MESSAGE:
            self._inbox.append(payload)
            self._wake_reader()
        elif kind == _CREDIT:
            self._credit += unpack(payload)
            self._credit_arrived.set()
        else:
            error = unpack(payload)
            self.end(RemoteError(error) if isinstance(error, str) else error)

    def end(self, error: Exception | None) -> None:
        """Ends the call at this end only. Messages that have arrived can still be read."""
        self.ended, self._error = True, error
        del self.connection.calls[self._number]
        self._wake_reader()
        self._credit_arrived.set()
        if on_end := self.on_end:
            self.on_end = None
            on_end()

    def _wake_reader(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)


# Takes a call that the other end has opened, with the method's name and its packed argument.
Accept = Callable[[Call[Any], str, bytearray], None]


class Connection(asyncio.Protocol):
    """Either end of a connection. The server's end is the one with `accept`.

    It closes if the other end gives a wrong password or misses `MAX_MISSED_HEARTBEATS`.
    Not thread-safe: use it from one event loop.
    """

    def __init__(self, address: Address, accept: Accept | None = None) -> None:
        passwords = address.client_password.encode(), address.server_password.encode()
        self._expected, self._own_password = passwords if accept else passwords[::-1]
        self._accept, self.loop = accept, asyncio.get_running_loop()
        self.calls: dict[int, Call[Any]] = {}
        self._numbers = itertools.count()
        self._received, self._unsent = bytearray(), bytearray()
        self._missed_heartbeats, self._authenticated = 0, False
        self.settled = asyncio.Event()  # set once it is authenticated or closed
        self.closed = False

    @property
    def responsive(self) -> bool:
        """Whether the other end has proved who it is, and has been heard from lately."""
        return self._authenticated and not self.closed and self._missed_heartbeats <= 3

    def open(self, method: str, argument: Any, message_type: Any) -> Call[Any]:
        """Begins a call. The caller must close it, unless it has ended."""
        if self.closed:
            raise ConnectionError("the connection is closed")
        number = next(self._numbers)
        self.write(_OPEN, number, method.encode() + b"\0" + pack(argument))
        self.calls[number] = Call(self, number, message_type)
        return self.calls[number]

    def write(self, kind: int, number: int, payload: bytes) -> None:
        if not self._unsent:
            self.loop.call_soon(self._flush)
        self._unsent += _HEADER.pack(len(payload), kind, number)
        self._unsent += payload

    def close(self, reason: str = "the connection was closed") -> None:
        """Closes the socket, and ends each open call with a `ConnectionError`."""
        if self.closed:
            return
        self.closed = True
        self.settled.set()
        self._timer.cancel()
        self._transport.abort()
        for call in list(self.calls.values()):
            call.end(ConnectionError(reason))

    @property
    def idle(self) -> bool:
        """Whether no call is open, and all frames have been handed to the kernel."""
        return not (self.calls or self._unsent or self._transport.get_write_buffer_size())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = self.loop.call_later(HEARTBEAT_SECONDS, self._beat)
        if not self._accept:  # a server gives its password only to a client that has given its own
            self._transport.write(self._own_password)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close("the connection was lost")

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        if not (self._authenticated or self._authenticate()):
            return
        self._missed_heartbeats = start = 0
        while start + _HEADER.size <= len(received):
            size, kind, number = _HEADER.unpack_from(received, start)
            if (end := start + _HEADER.size + size) > len(received):
                break
            payload, start = received[end - size : end], end
            if kind == _OPEN and self._accept:
                name, _, argument = payload.partition(b"\0")
                self.calls[number] = Call(self, number, Any)
                self._accept(self.calls[number], name.decode(), argument)
            elif kind != _HEARTBEAT and (call := self.calls.get(number)):
                call.on_frame(kind, payload)
        del received[:start]

    def _authenticate(self) -> bool:
        """Checks the other end's password once it is all there. Returns whether it was right."""
        size = len(self._expected)
        if len(self._received) < size:
            return False
        if not hmac.compare_digest(self._received[:size], self._expected):
            self.close("the password was wrong")
            return False
        del self._received[:size]
        if self._accept:
            self._transport.write(self._own_password)
        self._authenticated = True
        self.settled.set()
        return True

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, bytearray()
        if not self._transport.is_closing():
            self._transport.write(unsent)

    def _beat(self) -> None:
        """Counts beats and not seconds, so that a pause of this process closes nothing."""
        self._missed_heartbeats += 1
        if self._missed_heartbeats > MAX_MISSED_HEARTBEATS:
            self.close("the other end went silent")
            return
        if self._authenticated:
            self.write(_HEARTBEAT, 0, b"")
        self._timer = self.loop.call_later(HEARTBEAT_SECONDS, self._beat)
