"""Takes each request through the tokenizer, a generator and the detokenizer.

The ingress owns a request: the other stages keep nothing that it could not give them again.
"""

import asyncio
import contextlib
import contextvars
import logging
import random
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Coroutine
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from octavo.api.generation import Delta, Generation, GenerationRequest, Usage
from octavo.engine.messages import (
    MOST_WAITING,
    FinishReason,
    Output,
    Receipt,
    Request,
    SamplingParams,
)
from octavo.errors import RequestError
from octavo.served import ServedModel
from octavo.settings import Settings
from octavo.text.decoder import Decoded, DecodeJob, DecodeState
from octavo.text.encoder import Encoded, Prompt, field_of

logger = logging.getLogger(__name__)

T = TypeVar("T")
_PATIENCE_SECONDS = 0.5


class Stages(Protocol):
    async def encode(self, prompt: Prompt) -> Encoded | RequestError: ...

    def generate(self, request: Request) -> AsyncGenerator[Receipt | list[Output], None]:
        """A receipt, and then, if this call is the carrier, the output of many requests."""

    async def abort(self, ids: list[str]) -> None: ...

    async def decode(self, jobs: list[DecodeJob]) -> list[Decoded]: ...

    async def failed(self) -> bool:
        """Whether a stage has given up starting, so that calls to it would wait for ever."""


@dataclass(eq=False)
class _Flight:
    """A request from its submission until its last text is written."""

    generation: Generation
    request: GenerationRequest
    usage: Usage
    accepted: asyncio.Future[RequestError | None]
    carrier: str | None = None
    tokens: list[int] = field(default_factory=list)  # not yet decoded
    state: DecodeState = field(default_factory=DecodeState)
    finish_reason: FinishReason | None = None  # the engine's


class Pipeline:
    def __init__(self, stages: Stages, model: ServedModel, settings: Settings) -> None:
        self._stages, self._model = stages, model
        self._max_tokens_limit = settings.max_tokens_limit or model.context_length
        self._seeds = random.Random(settings.seed)
        self._flights: dict[str, _Flight] = {}
        self._calls: set[str] = set()  # the requests whose call to a generator is open
        self._unrouted: set[str] = set()  # those of them that have no receipt yet
        self._undecoded: set[_Flight] = set()
        self._decoding = False
        self._unwanted: set[str] = set()
        self._aborting = False
        self._tasks: set[asyncio.Task[None]] = set()
        self.served = 0

    @contextlib.asynccontextmanager
    async def open(self, request: GenerationRequest) -> AsyncIterator[Generation]:
        """Refuses before it yields. Leaving early aborts the generation."""
        try:
            encoded = await self._unless_failed(self._stages.encode(request.prompt))
        except RequestError:
            raise
        except Exception as error:
            raise _lost("tokenizer", error) from error
        if isinstance(encoded, RequestError):
            raise encoded
        if len(self._unrouted) >= MOST_WAITING:
            message = "Too many requests are waiting for a generator. Try again shortly."
            raise RequestError(message, code="queue_full", status=429)
        generation = Generation(uuid.uuid4().hex)
        self._unrouted.add(generation.id)
        request = replace(request, stops=request.stops + encoded.stops)
        accepted = asyncio.get_running_loop().create_future()
        flight = _Flight(generation, request, Usage(len(encoded.ids), 0, 0), accepted)
        self._flights[generation.id] = flight
        self._detach(
            self._call(Request(generation.id, encoded.ids, self._sampling(request, encoded)))
        )
        try:
            if refusal := await self._unless_failed(accepted):
                raise replace(refusal, param=refusal.param and field_of(request.prompt))
            yield generation
        finally:
            self._land(flight)

    def _sampling(self, request: GenerationRequest, encoded: Encoded) -> SamplingParams:
        defaults, limit = self._model.defaults, self._max_tokens_limit
        asked = request.max_tokens or defaults.max_new_tokens or request.default_max_tokens
        eos = self._model.eos_token_ids | encoded.eos_token_ids
        return SamplingParams(
            max_tokens=min(asked or limit, limit),
            temperature=defaults.temperature
            if request.temperature is None
            else request.temperature,
            top_p=defaults.top_p if request.top_p is None else request.top_p,
            top_k=max(0, defaults.top_k if request.top_k is None else request.top_k),
            seed=self._seeds.getrandbits(64) if request.seed is None else request.seed,
            stop_token_ids=frozenset() if request.ignore_eos else eos,
        )

    async def _unless_failed(self, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=_PATIENCE_SECONDS))[0]:
                if await self._stages.failed():
                    message = "The model failed to start; `serve status` has the cause."
                    raise RequestError(message, code="start_failed", status=503)
            return task.result()
        finally:
            task.cancel()

    def _detach(self, work: Coroutine[None, None, None]) -> None:
        # In its starter's context, Serve would cancel shared work along with that HTTP request.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _call(self, request: Request) -> None:
        self._calls.add(request.id)
        cause: BaseException | None = None
        try:
            await self._carry(request)
        except (Exception, asyncio.CancelledError) as error:  # Serve relays cancellations too
            cause = error
        self._calls.remove(request.id)
        self._unrouted.discard(request.id)
        for key, flight in list(self._flights.items()):
            if (flight.carrier or key) == request.id and not flight.finish_reason:
                self._fail(flight, _lost("generator", cause))

    async def _carry(self, request: Request) -> None:
        unwanted_since: float | None = None
        async with contextlib.aclosing(self._stages.generate(request)) as messages:
            async for message in messages:
                if isinstance(message, Receipt):
                    self._accept(request.id, message)
                    continue
                for output in message:
                    self._receive(output)
                # No abort reaches a replica that is draining. Closing its carrier does.
                if any(flight.carrier in (request.id, None) for flight in self._flights.values()):
                    unwanted_since = None
                elif unwanted_since is None:
                    unwanted_since = time.monotonic()
                elif time.monotonic() - unwanted_since > _PATIENCE_SECONDS:
                    return

    def _accept(self, key: str, receipt: Receipt) -> None:
        self._unrouted.discard(key)
        flight = self._flights.get(key)
        if flight is None:
            if not receipt.refusal:
                self._abort(key)
        elif receipt.refusal:
            self._fail(flight, receipt.refusal)
        elif receipt.carrier not in self._calls and not flight.finish_reason:
            self._fail(flight, _lost("generator", None))
        else:
            flight.carrier = receipt.carrier
            _settle(flight, None)

    def _receive(self, output: Output) -> None:
        flight = self._flights.get(output.id)
        if flight is None:
            if not output.finish_reason:
                self._abort(output.id)  # again: the first may have come too early, or been lost
            return
        _settle(flight, None)  # tokens may overtake their receipt
        flight.finish_reason = output.finish_reason
        if output.error:
            self._fail(flight, RequestError(f"Generation failed: {output.error}", status=500))
            return
        flight.tokens += output.tokens
        flight.usage = flight.usage._replace(cached_tokens=output.cached_tokens)
        if output.finish_reason or flight.request.stream or flight.request.stops:
            self._undecoded.add(flight)
            if not self._decoding:
                self._decoding = True
                self._detach(self._decode())

    async def _decode(self) -> None:
        """One call is in flight, for all streams. What arrives meanwhile makes up the next."""
        while flights := [f for f in self._undecoded if f.generation.id in self._flights]:
            self._undecoded.clear()
            reasons = [flight.finish_reason for flight in flights]
            jobs = [_take_job(flight) for flight in flights]
            try:
                answers = await self._unless_failed(self._stages.decode(jobs))
            except (Exception, asyncio.CancelledError) as error:
                for flight in flights:
                    self._fail(flight, _lost("detokenizer", error))
                continue
            for flight, reason, job, decoded in zip(flights, reasons, jobs, answers, strict=True):
                self._write(flight, reason, job, decoded)
        self._undecoded.clear()
        self._decoding = False

    def _write(
        self, flight: _Flight, reason: FinishReason | None, job: DecodeJob, decoded: Decoded
    ) -> None:
        count = len(job.tokens) + (reason == "stop")
        if decoded.stopped_after is not None:
            count, reason = decoded.stopped_after, "stop"
        flight.state = decoded.state
        flight.usage = flight.usage._replace(
            completion_tokens=flight.usage.completion_tokens + count
        )
        if decoded.text or reason:
            flight.generation.write(Delta(decoded.text, flight.usage, reason))
        if reason:
            self.served += 1
            self._land(flight)

    def _fail(self, flight: _Flight, error: RequestError) -> None:
        _settle(flight, error)
        flight.generation.fail(error)
        self._land(flight)

    def _land(self, flight: _Flight) -> None:
        """Forgets a request, and stops the engine if that is still at it."""
        key = flight.generation.id
        if self._flights.pop(key, None) and flight.carrier and not flight.finish_reason:
            self._abort(key)

    def _abort(self, key: str) -> None:
        self._unwanted.add(key)
        if not self._aborting:
            self._aborting = True
            self._detach(self._send_aborts())

    async def _send_aborts(self) -> None:
        while self._unwanted:
            ids, self._unwanted = list(self._unwanted), set()
            try:
                await self._stages.abort(ids)
            except (Exception, asyncio.CancelledError) as error:
                logger.warning("an abort did not reach the generators: %r", error)
        self._aborting = False


def _take_job(flight: _Flight) -> DecodeJob:
    tokens, flight.tokens = flight.tokens, []
    if flight.finish_reason == "stop":
        tokens.pop()  # an end-of-text token counts, but is no part of the text
    return DecodeJob(tokens, flight.state, flight.request.stops, flight.finish_reason is not None)


def _settle(flight: _Flight, refusal: RequestError | None) -> None:
    if not flight.accepted.done():
        flight.accepted.set_result(refusal)


def _lost(stage: str, cause: BaseException | None) -> RequestError:
    logger.warning("a request lost its %s: %r", stage, cause)
    return RequestError(
        f"The {stage} became unavailable. Try again.", code="replica_lost", status=503
    )
