"""Output streams: one long call from each ingress carries the output of all its requests.

An ingress's first call becomes its output stream, and lasts until none of its requests is left. Its
later calls get only an ack, which names the stream. So one message has the tokens of many requests,
a generator never has to call an ingress, and an idle replica holds no call open.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from dataclasses import dataclass, field

from octavo.engine.types import Ack, Output, Request
from octavo.errors import RequestError

# Queues requests in the engine, or returns why not.
Admit = Callable[[list[Request]], Awaitable[RequestError | None]]


@dataclass
class _OutputStream:
    """One ingress's unfinished requests, and the outputs that wait to be sent to it."""

    id: str  # that of the first request in the call that opened it
    requests: set[str] = field(default_factory=set)
    outputs: list[Output] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class OutputStreams:
    """Admits requests, and sends each engine output to the stream of the ingress that asked.

    `prepare` compiles the requests' grammars. A stream that breaks has all its requests aborted.
    Not thread-safe: on one event loop, opening and closing a stream cannot race.
    """

    def __init__(
        self,
        prepare: Callable[[list[Request]], Awaitable[list[Request]]],
        admit: Admit,
        abort: Callable[[Iterable[str]], None],
    ) -> None:
        self._prepare, self._admit, self._abort = prepare, admit, abort
        self._by_ingress: dict[str, _OutputStream] = {}
        self._by_request: dict[str, _OutputStream] = {}

    async def generate(
        self, ingress: str, requests: list[Request]
    ) -> AsyncGenerator[Ack | list[Output], None]:
        """Admits requests and yields an ack, then outputs if this call becomes the stream."""
        ids = [request.id for request in requests]
        try:
            # Compile grammars before this call can become the stream. Otherwise a slow grammar
            # would delay the output of the ingress's other requests.
            requests = await self._prepare(requests)
        except RequestError as error:
            yield Ack(ids[0], error)
            return
        stream = self._by_ingress.setdefault(ingress, _OutputStream(ids[0]))
        stream.requests.update(ids)
        self._by_request.update(dict.fromkeys(ids, stream))
        admitted = False
        try:
            refusal = await self._admit(requests)
            admitted = refusal is None
            if refusal:
                self._drop(*ids)
            yield Ack(stream.id, refusal)
            while stream.id == ids[0] and (stream.requests or stream.outputs):
                await stream.changed.wait()
                stream.changed.clear()
                outputs, stream.outputs = stream.outputs, []
                if outputs:
                    yield outputs
        finally:
            if not admitted:
                self._drop(*ids)
            if stream.id == ids[0]:
                del self._by_ingress[ingress]
                self._abort(list(stream.requests))
                self._drop(*stream.requests)

    def loads(self) -> dict[str, int]:
        """Returns the number of unfinished requests of each ingress."""
        return {ingress: len(stream.requests) for ingress, stream in self._by_ingress.items()}

    def deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if stream := self._by_request.get(output.id):
                stream.outputs.append(output)
                stream.changed.set()
                if output.finish_reason:
                    self._drop(output.id)
            elif not output.finish_reason:
                self._abort([output.id])  # its stream broke while it was being admitted

    def _drop(self, *ids: str) -> None:
        for request_id in ids:
            if stream := self._by_request.pop(request_id, None):
                stream.requests.remove(request_id)
                stream.changed.set()
