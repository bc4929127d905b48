"""KV transfer for disaggregated prefill: a decode replica fetches each prompt's KV blocks.

The decode replica sends the prompt to a prefill replica, and the blocks come back as a KV payload.
They cover all tokens but the last, which is this engine's first decode step. So the prefill replica
samples no token, and losing it or its blocks can change no answer.
"""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from octavo.engine.fair_queue import FairQueue, Queued, QueueOrder, fits_beside_largest, group_of
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scheduler import Scheduler
from octavo.engine.sequence import Sequence
from octavo.engine.types import KVPayload, Output, Request
from octavo.errors import OverloadedError, RequestError, UnavailableError, one_line
from octavo.replica.engine_loop import EngineLoop
from octavo.routing.retries import RETRY_SECONDS, Retries
from octavo.tasks import SingleFlight

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_MAX_PAYLOAD_STEPS = 8  # steps' worth of tokens that may wait as payloads in host memory
# Serve sends calls in order of arrival, so without a limit one group could delay all the others.
_MAX_CALLS_PER_GROUP = 64

# Runs a request on a prefill replica. It returns a refusal, and raises if the replica is lost.
Prefill = Callable[[Request], Awaitable[Output | RequestError]]


def pinned(payload: KVPayload) -> KVPayload:
    """Copies the first rank's shard to pinned memory, from which a GPU reads it asynchronously.

    That takes as long as many steps, so call it off the engine's thread.
    """

    def pin(shards: list[Any]) -> list[Any]:
        return [torch.as_tensor(shards[0]).pin_memory(), *shards[1:]]

    try:
        hybrid = payload.hybrid_shards and pin(payload.hybrid_shards)
        return payload._replace(shards=pin(payload.shards), hybrid_shards=hybrid)
    except RuntimeError as error:
        logger.warning("copying a KV payload from pageable memory: %s", one_line(error))
        return payload


@dataclass(eq=False)
class _Transfer:
    """One call to the prefill pool, shared by a request's choices that have the same tokens."""

    tokens: list[int]  # all but the last
    order: QueueOrder
    tenant: str
    group: str
    requests: dict[str, Request] = field(default_factory=dict)
    task: asyncio.Task[None] | None = None

    def as_queued(self) -> Queued:
        return Queued(self.tenant, self.group, len(self.tokens))


class KVTransfers:
    """A decode replica's intake: holds each request until its KV blocks have arrived.

    It has the `submit` and `abort` of `EngineLoop`, and passes requests on to one. Transfers start
    in fair order, and only while this replica has room for their blocks. Not thread-safe: use it
    from one event loop.
    """

    def __init__(
        self,
        loop: EngineLoop,
        scheduler: Scheduler,
        prefill: Prefill,
        deliver: Callable[[list[Output]], None],
        on_gpu: bool = False,
    ) -> None:
        self._loop, self._scheduler = loop, scheduler
        self._prefill, self._deliver, self._on_gpu = prefill, deliver, on_gpu
        self._transfers: dict[str, _Transfer] = {}  # by request id, until it enters the engine
        self._queue: FairQueue[_Transfer] = FairQueue()  # one in prefill counts as running
        self._in_prefill: set[_Transfer] = set()
        self._dispatcher = SingleFlight(self._dispatch)
        self._quarantine = asyncio.Lock()

    def in_prefill(self) -> list[Request]:
        """Returns the requests that wait for the prefill pool, and not for this replica."""
        return [request for transfer in self._in_prefill for request in transfer.requests.values()]

    def submit(self, calls: list[list[Request]]) -> list[RequestError | None]:
        refusals = self._loop.reserve(calls)
        for requests, refusal in zip(calls, refusals, strict=True):
            if not refusal:
                self._enqueue(requests)
        if self._queue:
            self._dispatcher.start()
        return refusals

    def abort(self, ids: Iterable[str]) -> None:
        ids = set(ids)
        self._loop.abort(ids)
        stopped = ids & self._transfers.keys()
        for request_id in stopped:
            transfer = self._transfers.pop(request_id)
            self._loop.withdraw(transfer.requests.pop(request_id))
            if not transfer.requests and transfer.task:
                transfer.task.cancel()
                self._end_prefill(transfer)
            elif not transfer.requests:
                self._queue.withdraw(transfer)
        self._deliver([Output(request_id, [], finish_reason="abort") for request_id in stopped])

    def _enqueue(self, requests: list[Request]) -> None:
        """Queues one transfer for each distinct prompt among a call's requests."""
        transfers: dict[object, _Transfer] = {}
        for request in requests:
            if request.sampling.prompt_logprobs:  # they need the logits, which no KV payload has
                self._loop.enter([request])
                continue
            same = id(request.prompt), request.output_tokens, request.adapter, request.cache_salt
            if same not in transfers:
                tokens = [*request.prompt, *request.output_tokens][:-1]
                new = _Transfer(tokens, QueueOrder.of(request), request.tenant, group_of(request))
                transfers[same] = new
                self._queue.add(new)
            transfers[same].requests[request.id] = request
            self._transfers[request.id] = transfers[same]

    async def _dispatch(self) -> None:
        """Starts the queued transfers as room appears, until none is left."""
        while self._queue:
            transfer = next(filter(self._may_call, self._queue.heads()), None)
            if transfer is None or not (self._has_room(transfer) or self._is_crowded_out(transfer)):
                await asyncio.sleep(_POLL_SECONDS)
                continue
            self._queue.start(transfer)
            self._in_prefill.add(transfer)
            transfer.task = asyncio.create_task(self._fetch(transfer))

    def _may_call(self, transfer: _Transfer) -> bool:
        return len(self._queue.running_in_group(transfer)) < _MAX_CALLS_PER_GROUP

    def _has_room(self, transfer: _Transfer) -> bool:
        """Whether the KV cache can take this transfer's blocks, after those already promised."""
        limits, waiting = self._scheduler.limits, self._scheduler.waiting_tokens
        promised = waiting + sum(len(other.tokens) for other in self._in_prefill)
        fits = promised + len(transfer.tokens) <= self._scheduler.pool.available * limits.block_size
        return not promised or (fits and waiting <= _MAX_PAYLOAD_STEPS * limits.max_tokens)

    def _is_crowded_out(self, transfer: _Transfer) -> bool:
        """Whether the room is taken by a clearly larger tenant or group.

        If so, the transfer starts anyway, and the scheduler will preempt to make room for it.
        """
        promised = [Queued(s.tenant, s.group, len(s.tokens)) for s in self._scheduler.waiting[:]]
        promised += [other.as_queued() for other in self._in_prefill]
        if any(other.group == transfer.group for other in promised):
            return False
        limit = _MAX_PAYLOAD_STEPS * self._scheduler.limits.max_tokens
        return fits_beside_largest(transfer.as_queued(), promised, limit)

    def _end_prefill(self, transfer: _Transfer) -> None:
        if transfer in self._in_prefill:
            self._in_prefill.remove(transfer)
            self._queue.finish(transfer)

    async def _fetch(self, transfer: _Transfer) -> None:
        """Runs a transfer, and then hands its requests to the engine or fails them."""
        try:
            kv_payload = await self._call_prefill(transfer)
        except RequestError as error:
            for request in self._close(transfer):
                self._loop.withdraw(request)
                self._deliver([Output(request.id, [], 0, "error", error.message, type(error))])
        else:
            if kv_payload and self._on_gpu:
                kv_payload = await asyncio.to_thread(pinned, kv_payload)
            requests = self._close(transfer)
            self._loop.enter([replace(request, kv_payload=kv_payload) for request in requests])

    def _close(self, transfer: _Transfer) -> list[Request]:
        """Forgets a transfer that has ended, and returns the requests that still want it."""
        self._end_prefill(transfer)
        for request_id in transfer.requests:
            del self._transfers[request_id]
        return list(transfer.requests.values())

    async def _call_prefill(self, transfer: _Transfer) -> KVPayload | None:
        """Returns the blocks that the prefix cache lacks, or None to compute the prompt here.

        It waits out a busy prefill pool, and retries after a lost replica as `Retries` allows.
        """
        size, first = self._scheduler.limits.block_size, next(iter(transfer.requests.values()))
        priority = first.route.prefill_priority
        prefill_request = Request(
            "",
            transfer.tokens,
            SamplingParams(0),
            first.priority if priority is None else priority,
            fingerprint=first.fingerprint,
            route=first.route,
            adapter=first.adapter,
            group=first.group,
            tenant=first.tenant,
            cache_salt=first.cache_salt,
            spans=first.spans,
        )
        cache, sequence = self._scheduler.prefix_cache, Sequence(prefill_request)
        cached = cache.count_cached_blocks(sequence)
        if len(transfer.tokens) - cache.resume_point(sequence, cached) * size < size:
            return None
        retries, may_retry = Retries(), True
        while may_retry:
            try:
                async with retries.attempt(self._quarantine):
                    name = f"{first.id}.{uuid.uuid4().hex}"  # so events name the original request
                    attempt = replace(prefill_request, id=name, export_from=cached)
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
