"""Unary requests: those whose caller waits for a single output, as prefills and probes do."""

import asyncio
import contextlib
import uuid

from octavo.engine.sampling_params import SamplingParams
from octavo.engine.types import Output, Request
from octavo.errors import RequestError
from octavo.replica.engine_loop import EngineLoop
from octavo.replica.output_streams import Admit

_POLL_SECONDS = 0.05
_FIRST_PRIORITY = -(2**63)


class UnaryRequests:
    """Matches unary requests with their replies. Not thread-safe: use it from one event loop."""

    def __init__(self, loop: EngineLoop) -> None:
        self._loop = loop
        self._waiting: dict[str, asyncio.Future[Output]] = {}
        self.probes = 0  # how many the engine has admitted

    async def run(self, request: Request, admit: Admit) -> Output | RequestError:
        """Returns a request's one output, or its refusal. Cancelling this aborts the request."""
        self._waiting[request.id] = reply = asyncio.get_running_loop().create_future()
        try:
            return await admit([request]) or await reply
        finally:
            if self._waiting.pop(request.id, None):
                self._loop.abort([request.id])

    async def probe(self) -> str | None:
        """Checks that the engine generates tokens. Returns None if so, and otherwise the error.

        It submits a request of its own. That may have to wait if the batch is full, so a token of
        any other request also counts.
        """

        async def admit(requests: list[Request]) -> RequestError | None:
            (refusal,) = self._loop.submit([requests])
            if refusal is None:
                self.probes += 1
            return refusal

        steps = self._loop.answered_steps
        request = Request(uuid.uuid4().hex, [0], SamplingParams(1), priority=_FIRST_PRIORITY)
        own = asyncio.create_task(self.run(request, admit))
        try:
            while self._loop.answered_steps == steps:
                if own.done() and isinstance(output := own.result(), Output):
                    return output.error
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            own.cancel()
        return None

    def resolve(self, outputs: list[Output]) -> list[Output]:
        """Gives the outputs of unary requests to their callers, and returns the other outputs."""
        if not self._waiting:
            return outputs
        others = [output for output in outputs if output.id not in self._waiting]
        for output in outputs:
            if reply := self._waiting.pop(output.id, None):
                with contextlib.suppress(asyncio.InvalidStateError):  # its caller is leaving
                    reply.set_result(output)
        return others
