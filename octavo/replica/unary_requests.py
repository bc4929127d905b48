"""Requests that a generator runs for a caller who waits for their end, beside the carriers'."""

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable

from octavo.engine.sampling_params import SamplingParams
from octavo.engine.types import Output, Request
from octavo.errors import RequestError
from octavo.replica.engine_loop import EngineLoop

_LOOK_SECONDS = 0.05


class UnaryRequests:
    """Lives on one event loop."""

    def __init__(self, loop: EngineLoop) -> None:
        self._loop = loop
        self._waiting: dict[str, asyncio.Future[Output]] = {}
        self.probes = 0

    async def run(
        self, request: Request, admit: Callable[[list[Request]], Awaitable[RequestError | None]]
    ) -> Output | RequestError:
        """For a request that has one output."""
        self._waiting[request.id] = end = asyncio.get_running_loop().create_future()
        try:
            return await admit([request]) or await end
        finally:
            if self._waiting.pop(request.id, None):
                self._loop.abort([request.id])

    async def probe(self) -> str | None:
        """Waits for a token, and says why if none will come. In a full batch, anyone's will do."""

        async def admit(requests: list[Request]) -> RequestError | None:
            (refusal,) = self._loop.submit([requests])
            self.probes += refusal is None
            return refusal

        steps = self._loop.answered_steps
        request = Request(uuid.uuid4().hex, [0], SamplingParams(1), priority=-(2**63))
        own = asyncio.create_task(self.run(request, admit))
        try:
            while self._loop.answered_steps == steps:
                if own.done() and isinstance(output := own.result(), Output):
                    return output.error
                await asyncio.sleep(_LOOK_SECONDS)
        finally:
            own.cancel()
        return None

    def take_own(self, outputs: list[Output]) -> list[Output]:
        """Returns the others."""
        if not self._waiting:
            return outputs
        others = [output for output in outputs if output.id not in self._waiting]
        for output in outputs:
            if end := self._waiting.pop(output.id, None):
                with contextlib.suppress(asyncio.InvalidStateError):  # its caller is leaving
                    end.set_result(output)
        return others
