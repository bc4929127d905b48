"""Takes each request through the tokenizer, a generator and the detokenizer.

The ingress owns a request: the other stages keep nothing that it could not give them again.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Coroutine
from dataclasses import replace
from typing import Protocol, TypeVar

from octavo import fingerprint
from octavo.config.served_model import ServedModel
from octavo.config.settings import Settings
from octavo.engine.queue_limits import Queued, fits_beside_largest
from octavo.engine.types import HEARTBEAT_SECONDS, MAX_WAITING, Ack, Output, Request, RoutingHints
from octavo.errors import OverloadedError, RequestError, UnavailableError
from octavo.frontend.choice import Choice
from octavo.frontend.input_processor import SamplingRules
from octavo.frontend.request_state import Flight, key_of
from octavo.frontend.request_stats import RequestStats
from octavo.frontend.stage_calls import ask, lost, timed_out, unless_failed
from octavo.frontend.types import Generation, GenerationRequest
from octavo.tasks import detach
from octavo.tokenizer.detokenizer import Decoded, DecodeJob
from octavo.tokenizer.types import Encoded, EncodeJob, field_of

logger = logging.getLogger(__name__)

T = TypeVar("T")
_PATIENCE_SECONDS = 0.5
_SILENCE_SECONDS = 5  # after which a stream begins though no generator has taken it
_LOST_SECONDS = 10 * HEARTBEAT_SECONDS  # of silence on a carrier, as when its node is cut off
_RETRY_SECONDS, _UNPLACED_SECONDS = 1.0, 300  # while generators turn a resumed request down


class Stages(Protocol):
    async def encode(self, jobs: list[EncodeJob]) -> list[Encoded] | RequestError: ...

    async def detokenize(self, ids: list[int]) -> str | RequestError: ...

    def generate(self, requests: list[Request]) -> AsyncGenerator[Ack | list[Output], None]:
        """A receipt, and then, if this call is the carrier, the output of many requests."""

    async def abort(self, ids: list[str]) -> None: ...

    async def decode(self, jobs: list[DecodeJob]) -> list[Decoded]: ...

    async def failed(self, stage: str) -> bool:
        """Whether that stage has given up starting, so that calls to it would wait for ever."""


class Pipeline:
    def __init__(self, stages: Stages, model: ServedModel, settings: Settings) -> None:
        self._stages, self._model = stages, model
        self._timeout = settings.request_timeout_s
        self._sampling = SamplingRules(model, settings)
        self._shares_cache = settings.share_prefix_cache
        self._flights: dict[str, Flight] = {}  # by the key of each unfinished choice
        self._calls: set[str] = set()  # to generators, still open
        self._unrouted: dict[str, Queued] = {}  # those with no receipt yet
        self._quarantine = asyncio.Lock()  # suspects resume one at a time
        self._undecoded: set[str] = set()
        self._decoding = False
        self._unwanted: set[str] = set()
        self._aborting = False
        self._tasks: set[asyncio.Task[None]] = set()
        self.served = 0

    @contextlib.asynccontextmanager
    async def open(
        self,
        requests: list[GenerationRequest],
        streamed: bool,
        route: RoutingHints | None = None,
        adapter: str | None = None,
        request_stats: RequestStats | None = None,
    ) -> AsyncIterator[Generation]:
        """Refuses before it yields, unless a stream waits long. Leaving aborts the generation."""
        jobs = [
            EncodeJob(r.prompt, r.shape, r.echo, r.add_special_tokens, bad_words=r.bad_words)
            for r in requests
        ]
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._timeout
        route, request_stats = route or RoutingHints(), request_stats or RequestStats()
        if not request_stats.caller.is_admin:
            requests, route = _cap_priorities(requests, route)
        prompts = await self.encode(jobs)
        flight = self._take_off(requests, prompts, streamed, route, adapter, request_stats)
        alarm = loop.call_at(deadline, lambda: self._fail(flight, timed_out(self._timeout)))
        watch = asyncio.create_task(self._await(flight, flight.accepted))
        try:
            await asyncio.wait([watch], timeout=_SILENCE_SECONDS if streamed else None)
            if flight.generation.error:
                raise flight.generation.error
            yield flight.generation
        finally:
            alarm.cancel()
            watch.cancel()
            self._land(flight, *flight.choices)

    async def encode(self, jobs: list[EncodeJob]) -> list[Encoded]:
        return await self._ask_tokenizer(self._stages.encode(jobs))

    async def detokenize(self, ids: list[int]) -> str:
        return await self._ask_tokenizer(self._stages.detokenize(ids))

    def cancel(self, name: str, tenant: str | None = None) -> bool:
        """Ends the choices with this id or label, of one tenant or of all, as `abort`."""
        named = [
            (key, flight)
            for key, flight in self._flights.items()
            if name in (key, flight.labels.get(key)) or name.endswith(flight.generation.id)
            if tenant is None or tenant == flight.request_stats.caller.tenant
            if flight.choices[key].finish_reason is None
        ]
        for key, flight in named:
            flight.choices[key].receive(Output(key, [], finish_reason="abort"))
            self._queue_decode(key)
            self._stop(flight, key)
            flight.accepted.set()
        return bool(named)

    def fail_all(self, error: RequestError) -> None:
        """Ends every open generation with this error."""
        for flight in dict.fromkeys(self._flights.values()):
            self._fail(flight, error)

    async def _ask_tokenizer(self, work: Awaitable[T | RequestError]) -> T:
        return await ask("tokenizer", work, self._stages.failed, self._timeout)

    def _take_off(
        self,
        requests: list[GenerationRequest],
        prompts: list[Encoded],
        streamed: bool,
        route: RoutingHints,
        adapter: str | None,
        request_stats: RequestStats,
    ) -> Flight:
        newcomer = Queued(request_stats.caller.tenant, "", sum(request.n for request in requests))
        waiting = self._unrouted.values()
        is_over = sum(each.size for each in waiting) + newcomer.size > MAX_WAITING
        if is_over and not fits_beside_largest(newcomer, waiting, MAX_WAITING):
            message = "Too many requests are waiting for a generator. Try again shortly."
            raise OverloadedError(message, code="queue_full")
        generation = Generation(requests, adapter or self._model.name, streamed)
        generation.prompt_ids = [encoded.ids for encoded in prompts]
        flight = Flight(generation, adapter, request_stats)
        for request, encoded in zip(requests, prompts, strict=True):
            generation.hold(request.n * len(encoded.ids) if encoded.echo else 0)
            owner = "" if self._shares_cache else request_stats.caller.tenant
            salt = f"{owner}:{request.cache_salt}" if owner or request.cache_salt else ""
            for sampling in self._sampling(request, encoded):
                index = len(flight.choices)
                if not index:
                    generation.sampling = sampling
                key = f"{generation.id}-{index}"
                work = Request(
                    key,
                    encoded.ids,
                    sampling,
                    request.priority,
                    encoded.grammar,
                    route=route,
                    group=generation.id,
                    tenant=request_stats.caller.tenant,
                    cache_salt=salt,
                )
                choice = Choice(index, request, encoded, self._sampling.default_stops(request))
                flight.add(choice, work, request.label)
        generation.start([choice.usage for choice in flight.choices.values()])
        request_stats.tokenized(generation, len(flight.choices))
        self._flights |= dict.fromkeys(flight.choices, flight)
        self._submit(flight)
        return flight

    def _submit(self, flight: Flight) -> None:
        requests = flight.begin_attempt()
        first = requests[0]
        self._unrouted[first.id] = Queued(first.tenant, first.group, len(requests))
        self._detach(self._call(flight, requests))

    def _lose(self, flight: Flight, cause: BaseException | None) -> None:
        # The generator may be alive, and may not yet know that its carrier is gone.
        self._abort(*map(flight.engine_id, flight.choices))
        if flight.note_loss():
            logger.warning("resuming a request that lost its generator: %r", cause)
            flight.request_stats.lost(sum(len(c.output_tokens) for c in flight.choices.values()))
            flight.end_attempt()
            self._detach(self._resume(flight, _PATIENCE_SECONDS * flight.suspect))
        else:
            self._fail(flight, lost("generator", cause))

    async def _resume(self, flight: Flight, pause: float = 0) -> None:
        await asyncio.sleep(pause)
        async with self._quarantine if flight.suspect else contextlib.nullcontext():
            if flight.generating:
                self._submit(flight)
                await self._await(flight, flight.heard)

    async def _await(self, flight: Flight, event: asyncio.Event) -> None:
        try:
            await unless_failed("generator", event.wait(), self._stages.failed)
        except RequestError as error:
            self._fail(flight, error)

    def _detach(self, work: Coroutine[None, None, None]) -> None:
        # In its starter's context, Serve would cancel shared work along with that HTTP request.
        task = detach(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _call(self, opener: Flight, requests: list[Request]) -> None:
        self._calls.add(call := requests[0].id)
        cause: BaseException | None = None
        try:
            await self._carry(opener, requests)
        except (Exception, asyncio.CancelledError) as error:  # Serve relays cancellations too
            cause = error
        self._calls.remove(call)
        self._unrouted.pop(call, None)
        for flight in dict.fromkeys(self._flights.values()):
            if (flight.stream_id or flight.call) == call and flight.generating:
                self._lose(flight, cause)

    async def _carry(self, opener: Flight, requests: list[Request]) -> None:
        call, maker, clock = requests[0].id, "", asyncio.get_running_loop().time
        unwanted_since: float | None = None
        messages = self._stages.generate(requests)
        async with contextlib.aclosing(messages), asyncio.timeout(None) as silence:
            async for message in messages:
                silence.reschedule(clock() + _LOST_SECONDS)
                if isinstance(message, Ack):
                    del self._unrouted[call]
                    maker = message.fingerprint
                    self._accept(opener, message)
                    continue
                for output in message:
                    self._receive(output, maker)
                # No abort reaches a replica that is draining. Closing its carrier does.
                if any(f.call and f.stream_id in (call, None) for f in self._flights.values()):
                    unwanted_since = None
                elif unwanted_since is None:
                    unwanted_since = clock()
                elif clock() - unwanted_since > _PATIENCE_SECONDS:
                    return

    def _accept(self, flight: Flight, ack: Ack) -> None:
        if ack.refusal:
            self._turned_down(flight, ack.refusal)
        elif ack.stream_id not in self._calls and flight.generating:
            self._lose(flight, None)
        else:
            flight.stream_id = ack.stream_id
            flight.request_stats.placed(ack.replica)
            flight.accepted.set()
            self._abort(*flight.dropped)

    def _turned_down(self, flight: Flight, refusal: RequestError) -> None:
        """A request waits for a generator that suits it, and for room if it was once admitted."""
        flight.unplaced_since = flight.unplaced_since or time.monotonic()
        patient = time.monotonic() - flight.unplaced_since < _UNPLACED_SECONDS
        if (
            isinstance(refusal, UnavailableError)
            or (isinstance(refusal, OverloadedError) and flight.attempt)
        ) and patient:
            flight.end_attempt()
            self._detach(self._resume(flight, _RETRY_SECONDS))
        else:
            self._fail(flight, _named(refusal, flight.generation.requests[0]))

    def _receive(self, output: Output, maker: str) -> None:
        flight = self._flights.get(key := key_of(output.id))
        if not flight or flight.engine_id(key) != output.id or flight.choices[key].finish_reason:
            if not output.finish_reason:
                self._abort(output.id)  # again: the first may have come too early, or been lost
            return
        flight.note_output()
        flight.request_stats.heard(output)
        generation, choice = flight.generation, flight.choices[key]
        if flight.fingerprint is None:
            flight.fingerprint, text_side = maker, self._model.fingerprint + (flight.adapter or "")
            generation.fingerprint = fingerprint.public(text_side, maker)
        try:
            generation.hold(choice.receive(output))
            if output.error:
                code = "replica_lost" if output.error_type is UnavailableError else None
                raise output.error_type(f"Generation failed: {output.error}", None, code)
        except RequestError as error:
            self._fail(flight, error)
            return
        if output.finish_reason or generation.streamed or choice.stops:
            self._queue_decode(key)

    def _queue_decode(self, key: str) -> None:
        self._undecoded.add(key)
        if not self._decoding:
            self._decoding = True
            self._detach(self._decode())

    async def _decode(self) -> None:
        """One call is in flight, for all streams. What arrives meanwhile makes up the next."""
        while keys := self._undecoded & self._flights.keys():
            self._undecoded.clear()
            await self._decode_all({k: self._flights[k].choices[k].take_job() for k in keys})
        self._undecoded.clear()
        self._decoding = False

    async def _decode_all(self, jobs: dict[str, DecodeJob]) -> None:
        try:
            work = self._stages.decode([*jobs.values()])
            answers = await unless_failed("detokenizer", work, self._stages.failed)
        except (Exception, asyncio.CancelledError) as error:
            # One job may be what kills it, and only that one's request should fail.
            apart = len(jobs) > 1 and not isinstance(error, RequestError)
            for key in filter(self._flights.__contains__, jobs):
                if apart:
                    await self._decode_all({key: jobs[key]})
                else:
                    self._fail(self._flights[key], lost("detokenizer", error))
            return
        for key, decoded in zip(jobs, answers, strict=True):
            if key in self._flights:
                self._write(self._flights[key], key, decoded)

    def _write(self, flight: Flight, key: str, decoded: Decoded) -> None:
        if delta := flight.choices[key].write(decoded):
            flight.request_stats.wrote(delta)
            flight.generation.write(delta)
            if delta.finish_reason:
                self.served += flight.generation.finished
                self._land(flight, key)

    def _fail(self, flight: Flight, error: RequestError) -> None:
        flight.accepted.set()
        flight.generation.fail(error)
        self._land(flight, *flight.choices)

    def _land(self, flight: Flight, *keys: str) -> None:
        """Forgets choices, and stops the engine if that is still at them."""
        for key in keys:
            del self._flights[key]
            if not flight.choices.pop(key).finish_reason:
                self._stop(flight, key)
        if not flight.choices:
            flight.heard.set()

    def _stop(self, flight: Flight, key: str) -> None:
        if flight.stream_id:
            self._abort(flight.engine_id(key))
        else:
            flight.dropped.append(flight.engine_id(key))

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


def _cap_priorities(
    requests: list[GenerationRequest], route: RoutingHints
) -> tuple[list[GenerationRequest], RoutingHints]:
    """Caps priorities at the default, or one tenant could make all the others wait."""
    prefill = route.prefill_priority and max(route.prefill_priority, 0)
    capped = [each if each.priority >= 0 else replace(each, priority=0) for each in requests]
    return capped, route._replace(prefill_priority=prefill)


def _named(refusal: RequestError, request: GenerationRequest) -> RequestError:
    """The engine does not know which field of the body it objects to."""
    if refusal.code == "invalid_grammar":
        name = request.shape.field if request.shape else "tools"
        return replace(refusal, message=f"{name}: {refusal.message}", param=name)
    return (
        replace(refusal, param=field_of(request.prompt)) if refusal.param == "prompt" else refusal
    )
