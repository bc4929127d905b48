"""Submits requests to generators, and reads the output streams that come back.

Every call to a generator is answered by an ack. An ingress's first call to a generator then stays
open as the output stream of all its requests there; replica/output_streams.py is the other end.
A call's id is the id of its first sequence.
"""

import asyncio
import contextlib

from octavo.engine.fair_queue import Queued, fits_beside_largest
from octavo.engine.types import MAX_WAITING, Ack, Request
from octavo.errors import OverloadedError
from octavo.frontend.failover import Failover
from octavo.frontend.output_processor import OutputProcessor
from octavo.frontend.request_state import RequestState, RequestStatus
from octavo.frontend.stages import Stages
from octavo.tasks import detach


class EngineClient:
    """Hands output to the output processor, and lost or refused requests to failover."""

    def __init__(self, stages: Stages, outputs: OutputProcessor, failover: Failover) -> None:
        self._stages, self._outputs, self._failover = stages, outputs, failover
        self._open_calls: set[str] = set()
        self._unacked: dict[str, Queued] = {}  # by call

    def check_room(self, tenant: str, sequences: int) -> None:
        """Refuses a new request if too many sequences are already waiting for an ack."""
        newcomer, waiting = Queued(tenant, "", sequences), self._unacked.values()
        is_full = sum(each.size for each in waiting) + sequences > MAX_WAITING
        if is_full and not fits_beside_largest(newcomer, waiting, MAX_WAITING):
            message = "Too many requests are waiting for a generator. Try again shortly."
            raise OverloadedError(message, code="queue_full")

    def submit(self, state: RequestState) -> None:
        """Sends a request's unfinished choices to one generator, in one call."""
        requests = state.begin_attempt()
        self._unacked[requests[0].id] = Queued(requests[0].tenant, state.id, len(requests))
        detach(self._call(state, requests))

    async def _call(self, state: RequestState, requests: list[Request]) -> None:
        """Runs one call to its end, then hands any request that still depends on it to failover."""
        call = requests[0].id
        self._open_calls.add(call)
        cause: BaseException | None = None
        try:
            await self._read(state, requests)
        except (Exception, asyncio.CancelledError) as error:  # Serve relays cancellations too
            cause = error
        self._open_calls.remove(call)
        self._unacked.pop(call, None)
        for each in list(self._outputs.requests.values()):
            if each.stream_id == call and each.generating:
                self._failover.on_lost(each, cause, self.submit)

    async def _read(self, state: RequestState, requests: list[Request]) -> None:
        async with contextlib.aclosing(self._stages.generate(requests)) as messages:
            async for message in messages:
                if isinstance(message, Ack):
                    del self._unacked[requests[0].id]
                    self._on_ack(state, message)
                    continue
                for output in message:
                    self._outputs.process(output)

    def _on_ack(self, state: RequestState, ack: Ack) -> None:
        if ack.refusal:
            self._failover.on_refused(state, ack.refusal, self.submit)
        elif ack.stream_id not in self._open_calls and state.generating:
            self._failover.on_lost(state, None, self.submit)  # the stream ended before the ack came
        else:
            if state.status is RequestStatus.SUBMITTED:  # or else it has finished meanwhile
                state.status, state.stream_id = RequestStatus.RUNNING, ack.stream_id
            state.stats.on_ack(ack.replica)
            state.accepted.set()
            if state.pending_aborts:
                self._outputs.abort(state.pending_aborts)
