"""Failover: a request whose generator dies resumes on another, and its answer does not change.

The ingress holds the prompt, the seed and the tokens so far, so it only has to submit them again.
routing/retries.py limits how often, and isolates a poison request (one that crashes its replica).
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from octavo.engine.types import VERSION_REPLACED
from octavo.errors import OverloadedError, RequestError, UnavailableError
from octavo.frontend.output_processor import OutputProcessor
from octavo.frontend.request_state import RequestState, RequestStatus
from octavo.frontend.stages import Failed, replica_lost, unless_failed
from octavo.frontend.types import GenerationRequest
from octavo.routing.retries import RETRY_SECONDS
from octavo.tasks import detach
from octavo.tokenizer.types import prompt_field

logger = logging.getLogger(__name__)

Submit = Callable[[RequestState], None]
_REFUSED_RETRY_SECONDS = 1.0
_MAX_REFUSED_SECONDS = 300


class Failover:
    """Decides whether a lost or refused request is submitted again or fails."""

    def __init__(self, outputs: OutputProcessor, failed: Failed) -> None:
        self._outputs, self._failed = outputs, failed
        self._quarantine = asyncio.Lock()

    def on_lost(self, state: RequestState, cause: BaseException | None, submit: Submit) -> None:
        """Handles a request whose output stream ended before it did."""
        # The generator may be alive, and may not yet know that the stream is gone.
        self._outputs.abort(list(map(state.sequence_id, state.choices)))
        if state.retries.note_loss():
            logger.warning("resuming a request that lost its generator: %r", cause)
            state.stats.on_failover(sum(len(c.output_tokens) for c in state.choices.values()))
            state.end_attempt()
            detach(self._resume(state, RETRY_SECONDS if state.retries.may_be_poison else 0, submit))
        else:
            self._outputs.fail(state, replica_lost("generator", cause))

    def on_refused(self, state: RequestState, refusal: RequestError, submit: Submit) -> None:
        """Handles a request that a generator would not take.

        If the generator has the wrong model or fingerprint, the request is retried. If its queue is
        full, a first attempt fails so that the client tries again, and a later attempt is retried.
        Retries end after `_MAX_REFUSED_SECONDS`. Any other refusal fails the request at once.
        """
        if state.status is RequestStatus.FINISHED:
            return
        state.refused_since = state.refused_since or time.monotonic()
        in_time = time.monotonic() - state.refused_since < _MAX_REFUSED_SECONDS
        may_wait = (UnavailableError, OverloadedError) if state.attempt else UnavailableError
        if isinstance(refusal, may_wait) and in_time and refusal.code != VERSION_REPLACED:
            state.end_attempt()
            detach(self._resume(state, _REFUSED_RETRY_SECONDS, submit))
        else:
            self._outputs.fail(state, _name_field(refusal, state.generation.requests[0]))

    async def wait_for(self, event: asyncio.Event, state: RequestState) -> None:
        """Waits for one of a request's events, and fails the request if no generator can start."""
        try:
            await unless_failed("generator", event.wait(), self._failed)
        except RequestError as error:
            self._outputs.fail(state, error)

    async def _resume(self, state: RequestState, delay: float, submit: Submit) -> None:
        await asyncio.sleep(delay)
        async with state.retries.attempt(self._quarantine):
            if state.generating:
                submit(state)
                await self.wait_for(state.attempt_settled, state)


def _name_field(refusal: RequestError, request: GenerationRequest) -> RequestError:
    """Adds to an engine's refusal the name that the client gave to the field at fault."""
    if refusal.code == "invalid_grammar":
        name = request.structured_output.field if request.structured_output else "tools"
        return replace(refusal, message=f"{name}: {refusal.message}", param=name)
    if refusal.param == "prompt":
        return replace(refusal, param=prompt_field(request.prompt))
    return refusal
