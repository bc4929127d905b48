"""Tells generators to stop sequences that nobody wants any more."""

import asyncio
import logging

from octavo.frontend.stages import Stages
from octavo.tasks import SingleFlight

logger = logging.getLogger(__name__)


class AbortSender:
    """Sends aborts in batches: one call is in flight, and later aborts wait for the next call.

    A lost abort is not retried here. Whoever sees more output for the sequence aborts it again.
    """

    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self._unsent: set[str] = set()
        self._sender = SingleFlight(self._send)

    def abort(self, *sequence_ids: str) -> None:
        self._unsent.update(sequence_ids)
        if sequence_ids:
            self._sender.start()

    async def _send(self) -> None:
        while self._unsent:
            ids, self._unsent = list(self._unsent), set()
            try:
                await self._stages.abort(ids)
            except (Exception, asyncio.CancelledError) as error:
                logger.warning("an abort did not reach the generators: %r", error)
