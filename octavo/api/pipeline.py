"""Takes each request through the tokenizer, a generator and the detokenizer.

The ingress owns a request: the other stages keep nothing that it could not give them again.
"""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Coroutine
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from octavo import fingerprint
from octavo.api.choice import Choice
from octavo.api.generation import Generation, GenerationRequest
from octavo.api.sampling import SamplingRules
from octavo.engine.messages import MOST_WAITING, Output, Receipt, Request
from octavo.errors import RequestError
from octavo.served import ServedModel
from octavo.settings import Settings
from octavo.text.decoder import Decoded, DecodeJob
from octavo.text.prompts import Encoded, EncodeJob, field_of

logger = logging.getLogger(__name__)

T = TypeVar("T")
_PATIENCE_SECONDS = 0.5
_SILENCE_SECONDS = 5  # after which a stream begins though no generator has taken it


class Stages(Protocol):
    async def encode(self, jobs: list[EncodeJob]) -> list[Encoded] | RequestError: ...

    async def detokenize(self, ids: list[int]) -> str | RequestError: ...

    def generate(self, requests: list[Request]) -> AsyncGenerator[Receipt | list[Output], None]:
        """A receipt, and then, if this call is the carrier, the output of many requests."""

    async def abort(self, ids: list[str]) -> None: ...

    async def decode(self, jobs: list[DecodeJob]) -> list[Decoded]: ...

    async def failed(self) -> bool:
        """Whether a stage has given up starting, so that calls to it would wait for ever."""


@dataclass(eq=False)
class _Flight:
    """An HTTP request from its submission until its last text is written."""

    generation: Generation
    accepted: asyncio.Future[None]
    choices: dict[str, Choice] = field(default_factory=dict)  # the unfinished, by the engine's id
    labels: dict[str, str] = field(default_factory=dict)  # the client's names for them
    call: str = ""  # named after its first request
    carrier: str | None = None
    dropped: list[str] = field(default_factory=list)  # before the receipt, too early to abort

    @property
    def generating(self) -> bool:
        return any(choice.finish_reason is None for choice in self.choices.values())


class Pipeline:
    def __init__(self, stages: Stages, model: ServedModel, settings: Settings) -> None:
        self._stages, self._model = stages, model
        self._sampling = SamplingRules(model, settings)
        self._flights: dict[str, _Flight] = {}  # by the engine's id of each unfinished choice
        self._calls: set[str] = set()  # to generators, still open
        self._unrouted: dict[str, int] = {}  # those with no receipt yet, and their requests
        self._undecoded: set[str] = set()
        self._decoding = False
        self._unwanted: set[str] = set()
        self._aborting = False
        self._tasks: set[asyncio.Task[None]] = set()
        self.served = 0

    @contextlib.asynccontextmanager
    async def open(
        self, requests: list[GenerationRequest], streamed: bool
    ) -> AsyncIterator[Generation]:
        """Refuses before it yields, unless a stream waits long. Leaving aborts the generation."""
        jobs = [EncodeJob(r.prompt, r.shape, r.echo, r.add_special_tokens) for r in requests]
        flight = self._take_off(requests, await self.encode(jobs), streamed)
        watch = asyncio.create_task(self._watch(flight))
        try:
            await asyncio.wait([watch], timeout=_SILENCE_SECONDS if streamed else None)
            if flight.generation.error:
                raise flight.generation.error
            yield flight.generation
        finally:
            watch.cancel()
            self._land(flight, *flight.choices)

    async def encode(self, jobs: list[EncodeJob]) -> list[Encoded]:
        return await self._ask_tokenizer(self._stages.encode(jobs))

    async def detokenize(self, ids: list[int]) -> str:
        return await self._ask_tokenizer(self._stages.detokenize(ids))

    def cancel(self, name: str) -> bool:
        """Ends the choices that go by this id or label. Their readers get the reason `abort`."""
        named = [
            (key, flight)
            for key, flight in self._flights.items()
            if name in (key, flight.labels.get(key)) or name.endswith(flight.generation.id)
            if flight.choices[key].finish_reason is None
        ]
        for key, flight in named:
            cached = flight.choices[key].usage.cached_tokens
            self._receive(Output(key, [], cached, "abort"), flight.generation.fingerprint)
            self._stop(flight, key)
        return bool(named)

    async def _ask_tokenizer(self, work: Awaitable[T | RequestError]) -> T:
        try:
            answer = await self._unless_failed(work)
        except RequestError:
            raise
        except Exception as error:
            raise _lost("tokenizer", error) from error
        if isinstance(answer, RequestError):
            raise answer
        return answer

    def _take_off(
        self, requests: list[GenerationRequest], prompts: list[Encoded], streamed: bool
    ) -> _Flight:
        if sum(self._unrouted.values()) + sum(request.n for request in requests) > MOST_WAITING:
            message = "Too many requests are waiting for a generator. Try again shortly."
            raise RequestError(message, code="queue_full", status=429)
        generation = Generation(requests, self._model.name, streamed)
        flight = _Flight(generation, asyncio.get_running_loop().create_future())
        call: list[Request] = []
        for request, encoded in zip(requests, prompts, strict=True):
            generation.hold(request.n * len(encoded.ids) if encoded.echo else 0)
            for sampling in self._sampling(request, encoded):
                key = f"{generation.id}-{len(call)}"
                flight.choices[key] = Choice(len(call), request, encoded)
                flight.labels |= {key: request.label} if request.label else {}
                call.append(Request(key, encoded.ids, sampling, request.priority, encoded.grammar))
        generation.start([choice.usage for choice in flight.choices.values()])
        flight.call = call[0].id
        self._flights |= dict.fromkeys(flight.choices, flight)
        self._unrouted[flight.call] = len(call)
        self._detach(self._call(flight, call))
        return flight

    async def _watch(self, flight: _Flight) -> None:
        try:
            await self._unless_failed(flight.accepted)
        except RequestError as error:
            self._fail(flight, error)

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

    async def _call(self, opener: _Flight, requests: list[Request]) -> None:
        self._calls.add(call := opener.call)
        cause: BaseException | None = None
        try:
            await self._carry(opener, requests)
        except (Exception, asyncio.CancelledError) as error:  # Serve relays cancellations too
            cause = error
        self._calls.remove(call)
        self._unrouted.pop(call, None)
        for flight in set(self._flights.values()):
            if (flight.carrier or flight.call) == call and flight.generating:
                self._fail(flight, _lost("generator", cause))

    async def _carry(self, opener: _Flight, requests: list[Request]) -> None:
        unwanted_since: float | None = None
        combined: str | None = None
        async with contextlib.aclosing(self._stages.generate(requests)) as messages:
            async for message in messages:
                if isinstance(message, Receipt):
                    combined = fingerprint.public(self._model.fingerprint, message.fingerprint)
                    self._accept(opener, message)
                    continue
                for output in message:
                    self._receive(output, combined)
                # No abort reaches a replica that is draining. Closing its carrier does.
                if any(f.carrier in (opener.call, None) for f in self._flights.values()):
                    unwanted_since = None
                elif unwanted_since is None:
                    unwanted_since = time.monotonic()
                elif time.monotonic() - unwanted_since > _PATIENCE_SECONDS:
                    return

    def _accept(self, flight: _Flight, receipt: Receipt) -> None:
        del self._unrouted[flight.call]
        if receipt.refusal:
            self._fail(flight, _named(receipt.refusal, flight.generation.requests[0]))
        elif receipt.carrier not in self._calls and flight.generating:
            self._fail(flight, _lost("generator", None))
        else:
            flight.carrier = receipt.carrier
            _settle(flight)
            self._abort(*flight.dropped)

    def _receive(self, output: Output, combined_fingerprint: str | None) -> None:
        flight = self._flights.get(output.id)
        if flight is None or flight.choices[output.id].finish_reason:
            if not output.finish_reason:
                self._abort(output.id)  # again: the first may have come too early, or been lost
            return
        _settle(flight)  # tokens may overtake their receipt
        generation, choice = flight.generation, flight.choices[output.id]
        generation.fingerprint = combined_fingerprint
        try:
            generation.hold(choice.receive(output))
            if output.error:
                raise RequestError(f"Generation failed: {output.error}", status=output.status)
        except RequestError as error:
            self._fail(flight, error)
            return
        if output.finish_reason or generation.streamed or choice.stops:
            self._undecoded.add(output.id)
            if not self._decoding:
                self._decoding = True
                self._detach(self._decode())

    async def _decode(self) -> None:
        """One call is in flight, for all streams. What arrives meanwhile makes up the next."""
        while keys := self._undecoded & self._flights.keys():
            self._undecoded.clear()
            jobs = [self._flights[key].choices[key].take_job() for key in keys]
            try:
                answers = await self._unless_failed(self._stages.decode(jobs))
            except (Exception, asyncio.CancelledError) as error:
                for flight in {self._flights[key] for key in keys if key in self._flights}:
                    self._fail(flight, _lost("detokenizer", error))
                continue
            for key, decoded in zip(keys, answers, strict=True):
                if key in self._flights:
                    self._write(self._flights[key], key, decoded)
        self._undecoded.clear()
        self._decoding = False

    def _write(self, flight: _Flight, key: str, decoded: Decoded) -> None:
        if delta := flight.choices[key].write(decoded):
            flight.generation.write(delta)
            if delta.finish_reason:
                self.served += flight.generation.finished
                self._land(flight, key)

    def _fail(self, flight: _Flight, error: RequestError) -> None:
        _settle(flight)
        flight.generation.fail(error)
        self._land(flight, *flight.choices)

    def _land(self, flight: _Flight, *keys: str) -> None:
        """Forgets choices, and stops the engine if that is still at them."""
        for key in keys:
            del self._flights[key]
            if not flight.choices.pop(key).finish_reason:
                self._stop(flight, key)

    def _stop(self, flight: _Flight, key: str) -> None:
        if flight.carrier:
            self._abort(key)
        else:
            flight.dropped.append(key)

    def _abort(self, *keys: str) -> None:
        self._unwanted.update(keys)
        if keys and not self._aborting:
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


def _settle(flight: _Flight) -> None:
    if not flight.accepted.done():
        flight.accepted.set_result(None)


def _named(refusal: RequestError, request: GenerationRequest) -> RequestError:
    """The engine does not know which field of the body it objects to."""
    if refusal.code == "invalid_grammar":
        name = request.shape.field if request.shape else "tools"
        return replace(refusal, message=f"{name}: {refusal.message}", param=name)
    return (
        replace(refusal, param=field_of(request.prompt)) if refusal.param == "prompt" else refusal
    )


def _lost(stage: str, cause: BaseException | None) -> RequestError:
    logger.warning("a request lost its %s: %r", stage, cause)
    return RequestError(
        f"The {stage} became unavailable. Try again.", code="replica_lost", status=503
    )
