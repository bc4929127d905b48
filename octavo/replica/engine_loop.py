"""The engine's thread: a bounded queue in, paced output out."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable

import torch

from octavo.engine.core import Engine
from octavo.engine.fair_queue import group_of
from octavo.engine.queue_limits import Queued, fits_beside_largest
from octavo.engine.types import MAX_WAITING, EngineStats, Output, Request
from octavo.errors import OverloadedError, RequestError
from octavo.replica.engine_events import Observer

logger = logging.getLogger(__name__)

_QUEUED_STEPS = 512


class EngineLoop:
    """`deliver` and `on_death` are called on the engine's thread."""

    def __init__(
        self,
        engine: Engine,
        deliver: Callable[[list[Output]], object],
        on_death: Callable[[], None],
        interval: float,
        max_queued_tokens: int | None = None,
        patience: float = 120,
        replica: str = "",
    ) -> None:
        self._engine, self._deliver, self._on_death = engine, deliver, on_death
        self._interval, self._patience = interval, patience
        self._most_queued = max_queued_tokens or _QUEUED_STEPS * engine.scheduler.limits.max_tokens
        # Requests to add, ids to abort, or None to stop.
        self._inbox: queue.SimpleQueue[list[Request] | set[str] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # over a request's move from the inbox to the scheduler
        self._reserved: dict[str, Request] = {}  # those that the scheduler does not have yet
        self._inbox_requests = self._inbox_tokens = self._admitted = self._admissions = 0
        self._step_started: float | None = None
        self._slowest_step = 0.0
        self.answered_steps = 0  # those that gave a token
        self._held: dict[str, Output] = {}
        self._unanswered: set[str] = set()
        self._sent_at = 0.0
        self.observer = Observer(engine, replica, lambda: self._inbox_requests)
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def idle(self) -> bool:
        return not (self._engine.busy or self._inbox_requests)

    def submit(self, calls: list[list[Request]]) -> list[RequestError | None]:
        """Queues all of each call's requests, or says why none."""
        refusals = self.reserve(calls)
        taken = (requests for requests, refusal in zip(calls, refusals, strict=True) if not refusal)
        self.enter([request for requests in taken for request in requests])
        return refusals

    def reserve(self, calls: list[list[Request]]) -> list[RequestError | None]:
        """Takes places in the queue, each of which `enter` or `withdraw` must follow."""
        self._admissions += 1
        with self._lock:
            return [self._reserve(requests) for requests in calls]

    def enter(self, requests: list[Request]) -> None:
        self._inbox.put(requests)

    def withdraw(self, request: Request) -> None:
        with self._lock:
            self._leave_inbox(request)

    def abort(self, ids: Iterable[str]) -> None:
        self._inbox.put(set(ids))

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def fault(self) -> str | None:
        if not self._thread.is_alive():
            return "the engine's thread has ended"
        started = self._step_started
        # A large model on a few cores takes long over an honest step.
        if started and time.monotonic() - started > self._patience + 20 * self._slowest_step:
            return f"the engine has been in one step for {time.monotonic() - started:.0f} s"
        return None

    def stats(self) -> EngineStats:
        scheduler = self._engine.scheduler
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + self._inbox_requests,
            used_blocks=scheduler.pool.size - scheduler.pool.available,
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
        self._inbox_requests += len(requests)
        self._inbox_tokens += sum(len(request.prompt) for request in requests)
        self._admitted += len(requests)
        return None

    def _has_room(self, requests: list[Request], tokens: int) -> bool:
        """An empty queue takes any number of tokens."""
        scheduler = self._engine.scheduler
        queued = scheduler.waiting_tokens + self._inbox_tokens
        count_fits = len(scheduler.waiting) + self._inbox_requests + len(requests) <= MAX_WAITING
        tokens_fit = not queued or queued + tokens <= self._most_queued
        if count_fits and tokens_fit:
            return True
        queue = [Queued(s.tenant, s.group, len(s.tokens)) for s in scheduler.waiting[:]]
        queue += [Queued(r.tenant, group_of(r), len(r.prompt)) for r in self._reserved.values()]
        asker = requests[0].tenant, group_of(requests[0])
        if not (
            tokens_fit or fits_beside_largest(Queued(*asker, tokens), queue, self._most_queued)
        ):
            return False
        ones = (Queued(tenant, group, 1) for tenant, group, _ in queue)
        return count_fits or fits_beside_largest(Queued(*asker, len(requests)), ones, MAX_WAITING)

    def _run(self) -> None:
        try:
            while self._read_inbox():
                self._step_started = started = time.monotonic()
                outputs = self._engine.step()
                self._step_started, seconds = None, time.monotonic() - started
                self._slowest_step = max(self._slowest_step, seconds)
                drawn = sum(len(output.tokens) for output in outputs)  # pacing merges them
                self.answered_steps += any(not output.error for output in outputs)
                self._pace(outputs)
                self.observer.stepped(seconds, drawn)
        except BaseException:
            logger.exception("the engine's thread died")
            self._on_death()

    def _read_inbox(self) -> bool:
        while not (self._engine.busy and self._inbox.empty()):
            message = self._inbox.get()
            if message is None:
                return False
            if isinstance(message, set):
                self._pace([output for key in message for output in self._engine.abort(key)])
                self.observer.changed()
                continue
            for request in message:
                with self._lock:  # not around them all: the event loop may be waiting for it
                    self._engine.add(request)
                    self._unanswered.add(request.id)
                    self._leave_inbox(request)
        return True

    def _leave_inbox(self, request: Request) -> None:
        self._reserved.pop(request.id, None)
        self._inbox_requests -= 1
        self._inbox_tokens -= len(request.prompt)

    def _pace(self, outputs: list[Output]) -> None:
        """Holding tokens back here thins every later hop. First and last tokens go at once."""
        now, due = time.monotonic(), []
        for output in outputs:
            if earlier := self._held.get(output.id):
                output.tokens[:0] = earlier.tokens
                if earlier.logprobs:
                    output = output._replace(logprobs=earlier.logprobs + output.logprobs)
            self._held[output.id] = output
            if output.finish_reason or output.id in self._unanswered:
                self._unanswered.discard(output.id)
                due.append(self._held.pop(output.id))
        if now - self._sent_at >= self._interval and (due or self._held):
            due += self._held.values()
            self._held, self._sent_at = {}, now
        if due:
            self._deliver(due)
