"""One stream for each ingress carries the output of all its requests.

An ingress's first call becomes the carrier and lasts until none of its requests is left. Its later
calls only get a receipt. So no replica needs addressing, and an idle one holds no call open.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from dataclasses import dataclass, field

from octavo.engine.types import HEARTBEAT_SECONDS, Ack, Output, Request
from octavo.errors import RequestError, UnavailableError


@dataclass
class _Carrier:
    id: str  # of the first request in its call
    requests: set[str] = field(default_factory=set)
    outputs: list[Output] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class OutputStreams:
    """Lives on one event loop, where opening and closing cannot race."""

    def __init__(
        self,
        prepare: Callable[[list[Request]], Awaitable[list[Request]]],
        admit: Callable[[list[Request]], Awaitable[RequestError | None]],
        abort: Callable[[Iterable[str]], None],
        fingerprint: str,
    ) -> None:
        self._prepare, self._admit, self._abort = prepare, admit, abort
        self._fingerprint = fingerprint
        self._of_ingress: dict[str, _Carrier] = {}
        self._of_request: dict[str, _Carrier] = {}

    async def generate(
        self, ingress: str, requests: list[Request]
    ) -> AsyncGenerator[Ack | list[Output], None]:
        ids = [request.id for request in requests]
        try:
            if requests[0].fingerprint not in (None, self._fingerprint):
                message = "No generator that would go on with the same answer is left."
                raise UnavailableError(message, code="replica_lost")
            requests = await self._prepare(requests)  # as a carrier, it would hold up the others
        except RequestError as error:
            yield Ack(ids[0], self._fingerprint, error)
            return
        stream_id = self._of_ingress.setdefault(ingress, _Carrier(ids[0]))
        stream_id.requests.update(ids)
        self._of_request.update(dict.fromkeys(ids, stream_id))
        admitted = False
        try:
            refusal = await self._admit(requests)
            admitted = refusal is None
            if refusal:
                self._drop(*ids)
            yield Ack(stream_id.id, self._fingerprint, refusal)
            while stream_id.id == ids[0] and (stream_id.requests or stream_id.outputs):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_SECONDS):
                        await stream_id.changed.wait()
                stream_id.changed.clear()
                outputs, stream_id.outputs = stream_id.outputs, []
                if outputs or stream_id.requests:
                    yield outputs
        finally:
            if not admitted:
                self._drop(*ids)
            if stream_id.id == ids[0]:
                del self._of_ingress[ingress]
                self._abort(list(stream_id.requests))
                self._drop(*stream_id.requests)

    def loads(self) -> dict[str, int]:
        return {ingress: len(stream_id.requests) for ingress, stream_id in self._of_ingress.items()}

    def deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if stream_id := self._of_request.get(output.id):
                stream_id.outputs.append(output)
                stream_id.changed.set()
                if output.finish_reason:
                    self._drop(output.id)
            elif not output.finish_reason:
                self._abort([output.id])  # its carrier broke while it was being admitted

    def _drop(self, *ids: str) -> None:
        for request_id in ids:
            if stream_id := self._of_request.pop(request_id, None):
                stream_id.requests.remove(request_id)
                stream_id.changed.set()
