"""A decode replica's way in: each prompt goes to a prefill replica, and comes back as KV blocks.

The blocks cover all tokens but the last, which is this engine's first step of decoding. So the
prefill replica draws no token, and losing it or its blocks can change no answer.
"""

import asyncio
import bisect
import contextlib
import contextvars
import logging
import uuid
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field, replace

from octavo.engine.loop import EngineLoop
from octavo.engine.messages import MOST_STRIKES, Output, Parcel, Request, SamplingParams
from octavo.engine.scheduler import Scheduler
from octavo.engine.sequence import Sequence
from octavo.errors import RequestError

logger = logging.getLogger(__name__)

_GATE_SECONDS, _RETRY_SECONDS = 0.02, 0.5
_UNPACKED_STEPS = 8  # the tokens that may wait in parcels, which take the host's memory


@dataclass(eq=False)
class _Leg:
    """One prefill, for the choices that have the same tokens."""

    tokens: list[int]  # but the last
    rank: tuple[int, bool]
    requests: dict[str, Request] = field(default_factory=dict)
    task: asyncio.Task[None] | None = None


class Handovers:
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
        self._gated: list[_Leg] = []  # in order of rank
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
            # In its starter's context, Serve would cancel every prefill along with that call.
            self._gate = asyncio.create_task(self._let_through(), context=contextvars.Context())
        return refusals

    def abort(self, ids: Iterable[str]) -> None:
        self._loop.abort(ids := list(ids))
        stopped = [key for key in set(ids) if key in self._legs]
        for key in stopped:
            leg = self._legs.pop(key)
            self._loop.withdraw(leg.requests.pop(key))
            if not leg.requests and leg.task:
                leg.task.cancel()
                self._away.discard(leg)
            elif not leg.requests:
                self._gated.remove(leg)
        self._deliver([Output(key, [], finish_reason="abort") for key in stopped])

    def _sort(self, requests: list[Request]) -> None:
        legs: dict[object, _Leg] = {}
        for request in requests:
            if request.sampling.scores_prompt:  # it needs the logits, which no parcel has
                self._loop.enter([request])
                continue
            same = id(request.prompt), request.answered, request.adapter, request.cache_salt
            if same not in legs:
                tokens = [*request.prompt, *request.answered][:-1]
                legs[same] = _Leg(tokens, (request.priority, not request.answered))
                bisect.insort(self._gated, legs[same], key=lambda leg: leg.rank)
            legs[same].requests[request.id] = request
            self._legs[request.id] = legs[same]

    async def _let_through(self) -> None:
        while self._gated:
            if not self._has_room(leg := self._gated[0]):
                await asyncio.sleep(_GATE_SECONDS)
                continue
            self._away.add(self._gated.pop(0))
            leg.task = asyncio.create_task(self._fetch(leg))

    def _has_room(self, leg: _Leg) -> bool:
        limits, waiting = self._scheduler.limits, self._scheduler.waiting_tokens
        promised = waiting + sum(len(other.tokens) for other in self._away)
        fits = promised + len(leg.tokens) <= self._scheduler.pool.available * limits.block_size
        return not promised or (fits and waiting <= _UNPACKED_STEPS * limits.max_tokens)

    async def _fetch(self, leg: _Leg) -> None:
        try:
            parcel = await self._order(leg)
        except RequestError as error:
            for request in self._close(leg):
                self._loop.withdraw(request)
                self._deliver([Output(request.id, [], 0, "error", error.message, error.status)])
        else:
            self._loop.enter([replace(request, parcel=parcel) for request in self._close(leg)])

    def _close(self, leg: _Leg) -> list[Request]:
        self._away.discard(leg)
        for key in leg.requests:
            del self._legs[key]
        return list(leg.requests.values())

    async def _order(self, leg: _Leg) -> Parcel | None:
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
        strikes = 0
        while strikes < MOST_STRIKES:
            try:
                # A prompt that kills its replica looks just like those that shared its batch.
                async with self._quarantine if strikes > 1 else contextlib.nullcontext():
                    name = f"{asker.id}.{uuid.uuid4().hex}"  # events show whose it is
                    attempt = replace(order, id=name, export_from=cached)
                    answer = await self._prefill(attempt)
            except Exception as error:
                logger.warning("a prompt lost its prefill replica: %r", error)
                strikes += 1
            else:
                if isinstance(answer, Output):
                    return answer.parcel
                if answer.status != 429:
                    logger.warning("computing a prompt that prefill turned down: %s", answer)
                    return None
            await asyncio.sleep(_RETRY_SECONDS)
        raise RequestError("the prefill replicas became unavailable", status=503)
