"""Turns the engines' token ids into deltas of text, and ends requests.

choice.py does the work for one answer. This file batches the calls to the detokenizer.
"""

import asyncio
import contextlib
import time

from octavo.config.served_model import ServedModel
from octavo.engine.types import Output
from octavo.errors import RequestError, UnavailableError
from octavo.frontend.choice import Choice
from octavo.frontend.request_state import RequestState, RequestStatus, parse_sequence_id
from octavo.frontend.stages import Stages, replica_lost, unless_failed
from octavo.tasks import SingleFlight
from octavo.tokenizer.detokenizer import Decoded, DecodeJob

_Answer = tuple[RequestState, Choice]


class OutputProcessor:
    """Holds the open requests, and writes their answers as output arrives."""

    def __init__(self, stages: Stages, model: ServedModel, decode_interval: float) -> None:
        """Calls to the detokenizer are `decode_interval` seconds apart, unless one is urgent."""
        self._stages, self._model = stages, model
        self.requests: dict[str, RequestState] = {}  # by id, all that are not FINISHED
        self.abort = stages.abort
        self.served = 0  # requests that were answered in full
        self._undecoded: set[_Answer] = set()
        self._decode_interval, self._next_decode_at = decode_interval, 0.0
        self._urgent = asyncio.Event()  # set while an answer's first or last tokens are undecoded
        self._decoder = SingleFlight(self._decode_loop)

    def process(self, output: Output) -> None:
        """Adds a sequence's new tokens to its choice."""
        request_id, index = parse_sequence_id(output.id)
        state = self.requests.get(request_id)
        choice = state.choices.get(index) if state else None
        if not state or not choice or choice.finish_reason or output.id != state.sequence_id(index):
            if not output.finish_reason:
                self.abort([output.id])  # again: the first may have come early, or been lost
            return
        state.note_output()
        state.stats.on_output(output)
        generation = state.generation
        if output.fingerprint and state.fingerprint is None:
            state.fingerprint = output.fingerprint
            logits = output.fingerprint.rpartition("/")[2]  # see replica/model_updater.py
            generation.fingerprint = self._model.system_fingerprint(logits)
        try:
            generation.count_unread(choice.receive(output))
            if output.error:
                code = "replica_lost" if output.error_type is UnavailableError else None
                raise output.error_type(f"Generation failed: {output.error}", None, code)
        except RequestError as error:
            self.fail(state, error)
            return
        # An answer that is not streamed and has no stop strings is decoded once, at its end.
        if output.finish_reason or generation.streamed or choice.stops:
            self._queue_decode(state, choice)

    def cancel(self, state: RequestState, choice: Choice) -> None:
        """Ends a choice with the text that it has, and the finish reason `abort`."""
        choice.receive(Output(state.sequence_id(choice.index), [], finish_reason="abort"))
        self._queue_decode(state, choice)
        self._abort(state, choice.index)
        state.accepted.set()

    def fail(self, state: RequestState, error: RequestError) -> None:
        """Ends a request with an error, which its reader gets after the text so far."""
        state.accepted.set()
        state.generation.fail(error)
        self.remove(state, *state.choices)

    def remove(self, state: RequestState, *indexes: int) -> None:
        """Forgets choices, and aborts those that an engine is still generating."""
        for index in indexes:
            if not state.choices.pop(index).finish_reason:
                self._abort(state, index)
        if not state.choices:
            state.status = RequestStatus.FINISHED
            state.attempt_settled.set()
            self.requests.pop(state.id, None)

    def _abort(self, state: RequestState, index: int) -> None:
        if state.status is RequestStatus.RUNNING:
            self.abort([state.sequence_id(index)])
        else:
            state.pending_aborts.append(state.sequence_id(index))

    def _queue_decode(self, state: RequestState, choice: Choice) -> None:
        self._undecoded.add((state, choice))
        if choice.finish_reason or not choice.usage.completion_tokens:
            self._urgent.set()
        self._decoder.start()

    async def _decode_loop(self) -> None:
        """Keeps at most one detokenizer call in flight, with all that has arrived before it.

        Many generators send at different moments. Without the pause, each of their messages would
        cause a call here and a write to the proxy.
        """
        while self._undecoded:
            if (pause := self._next_decode_at - time.monotonic()) > 0:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._urgent.wait()
            self._urgent.clear()
            self._next_decode_at = time.monotonic() + self._decode_interval
            answers, self._undecoded = filter(_is_open, self._undecoded), set()
            if jobs := {answer: answer[1].take_job() for answer in answers}:
                await self._decode(jobs)

    async def _decode(self, jobs: dict[_Answer, DecodeJob]) -> None:
        try:
            call = self._stages.decode(list(jobs.values()))
            results = await unless_failed("detokenizer", call, self._stages.failed)
        except (Exception, asyncio.CancelledError) as error:
            # One job may be what kills the detokenizer, and only that job's request should fail.
            retry_singly = len(jobs) > 1 and not isinstance(error, RequestError)
            for answer in filter(_is_open, jobs):
                if retry_singly:
                    await self._decode({answer: jobs[answer]})
                else:
                    self.fail(answer[0], replica_lost("detokenizer", error))
            return
        for answer, decoded in zip(jobs, results, strict=True):
            if _is_open(answer):
                self._write(*answer, decoded)

    def _write(self, state: RequestState, choice: Choice, decoded: Decoded) -> None:
        if delta := choice.write(decoded):
            state.stats.on_delta(delta)
            state.generation.write(delta)
            if delta.finish_reason:
                self.remove(state, choice.index)
                if state.generation.finished:
                    self.served += 1


def _is_open(answer: _Answer) -> bool:
    state, choice = answer
    return choice.index in state.choices
