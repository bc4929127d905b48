"""A decode replica's way in: each prompt goes to a prefill replica, and comes back as KV blocks.

The blocks cover all tokens but the last, which is this engine's first step of decoding. So the
prefill replica draws no token, and losing it or its blocks can change no answer.
"""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field, replace

from octavo.engine.fair_queue import FairQueue, Rank, group_of
from octavo.engine.queue_limits import Queued, fits_beside_largest
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scheduler import Scheduler
from octavo.engine.sequence import Sequence
from octavo.engine.types import KVPayload, Output, Request
from octavo.errors import OverloadedError, RequestError, UnavailableError
from octavo.replica.engine_loop import EngineLoop
from octavo.routing.retries import RETRY_SECONDS, Retries
from octavo.tasks import detach

logger = logging.getLogger(__name__)

_GATE_SECONDS = 0.02
_UNPACKED_STEPS = 8  # the tokens that may wait in parcels, which take the host's memory
_MAX_AWAY_PER_GROUP = 64  # calls to prefill, which Serve sends in order of arrival


@dataclass(eq=False)
class _Leg:
    """One prefill, for the choices that have the same tokens."""

    tokens: list[int]  # but the last
    rank: Rank
    tenant: str
    group: str
    requests: dict[str, Request] = field(default_factory=dict)
    task: asyncio.Task[None] | None = None


class KVTransfers:
    """Stands in for the loop's `submit` and `abort`, on the event loop that calls them."""

    def __init__(
        self,
        loop: EngineLoop,
        scheduler: Scheduler,
        prefill: Callable[[Request], Awaitable[Output | RequestError]],
        deliver: Callable[[list[Output]], None],
    ) -> None:
        self._loop, self._scheduler = loop, scheduler
        self._prefill, self._deliver = prefill, deliver
        self._legs: dict[str, _Leg] = {}  # by the id of each request that is not yet in the engine
        self._gated: FairQueue[_Leg] = FairQueue()  # those that are away count as running
        self._away: set[_Leg] = set()
        self._gate: asyncio.Task[None] | None = None
        self._quarantine = asyncio.Lock()

    def away(self) -> list[Request]:
        """The requests that wait for the prefill pool, and not for this replica."""
        return [request for leg in self._away for request in leg.requests.values()]

    def submit(self, calls: list[list[Request]]) -> list[RequestError | None]:
        refusals = self._loop.reserve(calls)
        for requests, refusal in zip(calls, refusals, strict=True):
            if not refusal:
                self._sort(requests)
        if self._gated and (self._gate is None or self._gate.done()):
            self._gate = detach(self._let_through())
        return refusals

    def abort(self, ids: Iterable[str]) -> None:
        self._loop.abort(ids := list(ids))
        stopped = [key for key in set(ids) if key in self._legs]
        for key in stopped:
            leg = self._legs.pop(key)
            self._loop.withdraw(leg.requests.pop(key))
            if not leg.requests and leg.task:
                leg.task.cancel()
                self._leave_away(leg)
            elif not leg.requests:
                self._gated.withdraw(leg)
        self._deliver([Output(key, [], finish_reason="abort") for key in stopped])

    def _sort(self, requests: list[Request]) -> None:
        legs: dict[object, _Leg] = {}
        for request in requests:
            if request.sampling.prompt_logprobs:  # it needs the logits, which no parcel has
                self._loop.enter([request])
                continue
            same = id(request.prompt), request.output_tokens, request.adapter, request.cache_salt
            if same not in legs:
                tokens = [*request.prompt, *request.output_tokens][:-1]
                legs[same] = _Leg(tokens, Rank.of(request), request.tenant, group_of(request))
                self._gated.add(legs[same])
            legs[same].requests[request.id] = request
            self._legs[request.id] = legs[same]

    async def _let_through(self) -> None:
        while self._gated:
            leg = next(filter(self._may_call, self._gated.heads()), None)
            if leg is None or not (self._has_room(leg) or self._is_crowded_out(leg)):
                await asyncio.sleep(_GATE_SECONDS)
                continue
            self._gated.start(leg)
            self._away.add(leg)
            leg.task = asyncio.create_task(self._fetch(leg))

    def _may_call(self, leg: _Leg) -> bool:
        return len(self._gated.running_in_group(leg)) < _MAX_AWAY_PER_GROUP

    def _has_room(self, leg: _Leg) -> bool:
        limits, waiting = self._scheduler.limits, self._scheduler.waiting_tokens
        promised = waiting + sum(len(other.tokens) for other in self._away)
        fits = promised + len(leg.tokens) <= self._scheduler.pool.available * limits.block_size
        return not promised or (fits and waiting <= _UNPACKED_STEPS * limits.max_tokens)

    def _is_crowded_out(self, leg: _Leg) -> bool:
        """Whether a larger tenant or request has the room. The scheduler will then make some."""
        promised = [Queued(s.tenant, s.group, len(s.tokens)) for s in self._scheduler.waiting[:]]
        promised += [Queued(other.tenant, other.group, len(other.tokens)) for other in self._away]
        if any(other.group == leg.group for other in promised):
            return False
        limit = _UNPACKED_STEPS * self._scheduler.limits.max_tokens
        return fits_beside_largest(Queued(leg.tenant, leg.group, len(leg.tokens)), promised, limit)

    def _leave_away(self, leg: _Leg) -> None:
        if leg in self._away:
            self._away.remove(leg)
            self._gated.finish(leg)

    async def _fetch(self, leg: _Leg) -> None:
        try:
            kv_payload = await self._order(leg)
        except RequestError as error:
            for request in self._close(leg):
                self._loop.withdraw(request)
                self._deliver([Output(request.id, [], 0, "error", error.message, type(error))])
        else:
            self._loop.enter(
                [replace(request, kv_payload=kv_payload) for request in self._close(leg)]
            )

    def _close(self, leg: _Leg) -> list[Request]:
        self._leave_away(leg)
        for key in leg.requests:
            del self._legs[key]
        return list(leg.requests.values())

    async def _order(self, leg: _Leg) -> KVPayload | None:
        """None leaves the prompt to this replica."""
        size, asker = self._scheduler.limits.block_size, next(iter(leg.requests.values()))
        priority = asker.route.prefill_priority
        priority = asker.priority if priority is None else priority
        order = Request(
            "",
            leg.tokens,
            SamplingParams(0),
            priority,
            route=asker.route,
            adapter=asker.adapter,
            group=asker.group,
            tenant=asker.tenant,
            cache_salt=asker.cache_salt,
        )
        cached = self._scheduler.cached_blocks(Sequence(order))
        if len(leg.tokens) - cached * size < size:
            return None
        retries, may_retry = Retries(), True
        while may_retry:
            try:
                async with retries.attempt(self._quarantine):
                    name = f"{asker.id}.{uuid.uuid4().hex}"  # events show whose it is
                    attempt = replace(order, id=name, export_from=cached)
                    answer = await self._prefill(attempt)
            except Exception as error:
                logger.warning("a prompt lost its prefill replica: %r", error)
                may_retry = retries.note_loss()
            else:
                if isinstance(answer, Output):
                    return answer.kv_payload
                if not isinstance(answer, OverloadedError):
                    logger.warning("computing a prompt that prefill turned down: %s", answer)
                    return None
            await asyncio.sleep(RETRY_SECONDS)
        raise UnavailableError("the prefill replicas became unavailable")
