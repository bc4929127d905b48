"""Runs the engine's thread: requests come in by a bounded queue, and outputs go out in batches."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable

import torch

from octavo.engine.core import Engine
from octavo.engine.fair_queue import Queued, fits_beside_largest, group_of
from octavo.engine.types import MAX_WAITING, EngineStats, Output, Request
from octavo.errors import InternalError, OverloadedError, RequestError
from octavo.replica.engine_events import EngineObserver

logger = logging.getLogger(__name__)

# Requests to add, ids to abort, a function to call, or None to stop.
_Message = list[Request] | set[str] | Callable[[], None] | None
_QUEUED_STEPS = 512  # the queue's default size, in steps' worth of tokens
_CHECK_SECONDS = 0.5  # how soon a wait for the engine's thread notices that it has died
_STALL_FACTOR = 20  # a step may take this many times the slowest so far, beyond the timeout


def engine_died() -> InternalError:
    return InternalError("The engine has failed; the log has the cause.", code="engine_died")


class EngineLoop:
    """Steps an engine on a thread of its own, and takes requests and aborts from an event loop.

    `deliver` gets the outputs at most once each `interval` seconds. But a request's first and last
    tokens go at once, and so do the waiting outputs when a prompt arrives that will take longer
    than that. `deliver` and `on_death` are called on the engine's thread. `fault` reports a step
    that outlasts `step_timeout` seconds plus `_STALL_FACTOR` times the slowest step so far.
    `replica` names this replica in events.
    """

    def __init__(
        self,
        engine: Engine,
        deliver: Callable[[list[Output]], object],
        on_death: Callable[[], None],
        interval: float,
        max_queued_tokens: int | None = None,
        step_timeout: float = 120,
        replica: str = "",
    ) -> None:
        self._engine, self._deliver, self._on_death = engine, deliver, on_death
        self._interval, self._timeout = interval, step_timeout
        self._capacity = max_queued_tokens or _QUEUED_STEPS * engine.scheduler.limits.max_tokens
        self._inbox: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._lock = threading.Lock()  # held while a request moves from inbox to scheduler
        self._reserved: dict[str, Request] = {}  # those that the scheduler does not have yet
        self._inbox_tokens = self._admitted = self._admissions = 0
        self._step_started: float | None = None
        self._slowest_step = 0.0
        self.answered_steps = 0  # steps that gave an output other than an error
        self._held: dict[str, Output] = {}  # what waits for the next interval, by request id
        self._awaiting_first_token: dict[str, str | None] = {}  # each one's fingerprint
        self._sent_at = 0.0
        self.observer = EngineObserver(engine, replica, lambda: len(self._reserved))
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def idle(self) -> bool:
        return not (self._reserved or self._engine.busy)  # in the order that requests move

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def require_alive(self) -> None:
        if not self.is_alive:
            raise engine_died()

    def adapters_in_use(self) -> set[str | None]:
        with self._lock:
            return {r.adapter for r in self._reserved.values()} | self._engine.adapters_in_use()

    async def between_steps(self, call: Callable[[], None]) -> None:
        """Runs a function on the engine's thread. If it raises, the engine dies."""
        done, event_loop = asyncio.Event(), asyncio.get_running_loop()

        def run() -> None:
            call()
            event_loop.call_soon_threadsafe(done.set)

        self._inbox.put(run)
        while not done.is_set():
            self.require_alive()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(done.wait(), _CHECK_SECONDS)

    def submit(self, calls: list[list[Request]]) -> list[RequestError | None]:
        """Queues each call's requests, all or none. Returns each call's refusal, or None."""
        refusals = self.reserve(calls)
        taken = (requests for requests, refusal in zip(calls, refusals, strict=True) if not refusal)
        self.enter([request for requests in taken for request in requests])
        return refusals

    def reserve(self, calls: list[list[Request]]) -> list[RequestError | None]:
        """Takes places in the queue for each call's requests, or returns why not.

        Each request that gets a place must later be passed to `enter` or `withdraw`.
        """
        self._admissions += 1
        with self._lock:
            return [self._reserve(requests) for requests in calls]

    def enter(self, requests: list[Request]) -> None:
        """Hands requests that have a reserved place to the engine."""
        self._inbox.put(requests)

    def withdraw(self, request: Request) -> None:
        """Gives up a request's reserved place."""
        with self._lock:
            self._leave_inbox(request)

    def abort(self, ids: Iterable[str]) -> None:
        self._inbox.put(set(ids))

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def fault(self) -> str | None:
        """Returns why the engine is dead or stuck, or None if it is healthy."""
        if not self.is_alive:
            return "the engine's thread has ended"
        seconds = time.monotonic() - started if (started := self._step_started) else 0
        # A large model on a few cores takes long over a healthy step.
        if seconds > self._timeout + _STALL_FACTOR * self._slowest_step:
            return f"the engine has been in one step for {seconds:.0f} s"
        return None

    def stats(self) -> EngineStats:
        scheduler = self._engine.scheduler
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._reserved),
            used_blocks=scheduler.used_blocks,
            preemptions=scheduler.preemptions,
            admitted=self._admitted,
            admissions=self._admissions,
            cuda_allocated_bytes=torch.cuda.memory_allocated(),
            waiting_tokens=scheduler.waiting_tokens + self._inbox_tokens,
            uncomputed_tokens=sum(len(s.tokens) - s.computed - 1 for s in scheduler.running[:]),
            prefilled_tokens=self._engine.prefilled_tokens,
            received_blocks=self._engine.received_blocks,
        )

    def _reserve(self, requests: list[Request]) -> RequestError | None:
        # The choices of one prompt share its list, and differ only in their seeds and answers.
        by_length = sorted(requests, key=lambda request: len(request.output_tokens))
        distinct = {id(request.prompt): request for request in by_length}.values()
        try:
            for request in distinct:
                self._engine.check(request)
        except RequestError as error:
            return error
        if not self._has_room(requests, sum(len(request.prompt) for request in distinct)):
            queued = self._engine.scheduler.waiting_tokens + self._inbox_tokens
            message = f"The server is busy, with {queued} prompt tokens waiting. Try again shortly."
            return OverloadedError(message, code="queue_full")
        self._reserved.update((request.id, request) for request in requests)
        self._inbox_tokens += sum(len(request.prompt) for request in requests)
        self._admitted += len(requests)
        return None

    def _has_room(self, requests: list[Request], tokens: int) -> bool:
        """Whether the queue takes these requests, which have so many prompt `tokens`.

        An empty queue takes any number of tokens. A full one still takes a small sender's requests
        if a larger tenant or request has filled it.
        """
        scheduler = self._engine.scheduler
        queued = scheduler.waiting_tokens + self._inbox_tokens
        count_fits = len(scheduler.waiting) + len(self._reserved) + len(requests) <= MAX_WAITING
        tokens_fit = not queued or queued + tokens <= self._capacity
        if count_fits and tokens_fit:
            return True
        queue = [Queued(s.tenant, s.group, len(s.tokens)) for s in scheduler.waiting[:]]
        queue += [Queued(r.tenant, group_of(r), len(r.prompt)) for r in self._reserved.values()]
        sender = requests[0].tenant, group_of(requests[0])
        if not (tokens_fit or fits_beside_largest(Queued(*sender, tokens), queue, self._capacity)):
            return False
        ones = (Queued(tenant, group, 1) for tenant, group, _ in queue)
        return count_fits or fits_beside_largest(Queued(*sender, len(requests)), ones, MAX_WAITING)

    def _run(self) -> None:
        try:
            while self._read_inbox():
                self._step_started = started = time.monotonic()
                outputs = self._engine.step()
                self._step_started, seconds = None, time.monotonic() - started
                self._slowest_step = max(self._slowest_step, seconds)
                sampled = sum(len(output.tokens) for output in outputs)  # before they are merged
                if any(not output.error for output in outputs):
                    self.answered_steps += 1
                self._send(outputs)
                self.observer.stepped(seconds, sampled)
        except BaseException:
            logger.exception("the engine's thread died")
            self._on_death()

    def _read_inbox(self) -> bool:
        """Applies the waiting messages, and blocks while the engine is idle. False means stop."""
        while not (self._engine.busy and self._inbox.empty()):
            message = self._inbox.get()
            if message is None:
                return False
            if callable(message):
                message()
                del message  # it may hold a model's worth of memory
                continue
            if isinstance(message, set):
                self._send([output for key in message for output in self._engine.abort(key)])
                self.observer.changed()
                continue
            for request in message:
                with self._lock:  # taken for each, since the event loop may be waiting for it
                    self._engine.add(request)
                    self._awaiting_first_token[request.id] = request.fingerprint
                    self._leave_inbox(request)
            tokens = sum(len(request.prompt) for request in message)
            if self._engine.scheduler.pacer.prefill_seconds(tokens) > self._interval:
                self._send([], flush=True)
        return True

    def _leave_inbox(self, request: Request) -> None:
        self._reserved.pop(request.id, None)
        self._inbox_tokens -= len(request.prompt)

    def _send(self, outputs: list[Output], flush: bool = False) -> None:
        """Delivers first and last tokens at once, and merges the rest until the interval is over.

        Holding tokens back here saves messages on every later hop.
        """
        now, due = time.monotonic(), []
        for output in outputs:
            if earlier := self._held.get(output.id):
                output.tokens[:0] = earlier.tokens
                if earlier.logprobs:
                    output = output._replace(logprobs=earlier.logprobs + output.logprobs)
            self._held[output.id] = output
            if output.id in self._awaiting_first_token:
                fingerprint = self._awaiting_first_token.pop(output.id)
                due.append(self._held.pop(output.id)._replace(fingerprint=fingerprint))
            elif output.finish_reason:
                due.append(self._held.pop(output.id))
        if (flush or now - self._sent_at >= self._interval) and (due or self._held):
            due += self._held.values()
            self._held, self._sent_at = {}, now
        if due:
            self._deliver(due)
