"""The scheduler: continuous batching with chunked prefill, preemption and fair shares.

Each step it chooses which sequences run and how many tokens of each, within the token budget and
the KV pool. A lower priority number goes first. Within a priority, tenants and groups get equal
shares (see fair_queue.py). preemption.py chooses who is preempted, and ttft.py and
prefill_pacer.py may shorten a step.
"""

import bisect
import itertools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from octavo.engine.block_pool import BlockPool
from octavo.engine.fair_queue import FairQueue, by_order, remove_sorted
from octavo.engine.hybrid_cache.manager import HybridManager
from octavo.engine.hybrid_cache.recurrent_state import RecurrentStateManager
from octavo.engine.hybrid_cache.sliding_window import SlidingWindowManager
from octavo.engine.preemption import choose_victim, choose_victims_for, in_preemption_order
from octavo.engine.prefill_pacer import PrefillPacer
from octavo.engine.prefix_cache import PrefixCache, PrefixHit
from octavo.engine.sequence import Sequence, SequenceStatus
from octavo.engine.step import Chunk, Limits, Step
from octavo.engine.ttft import shorten_for_first_token
from octavo.engine.types import KVPayload

# How many later sequences may start ahead of one that does not fit. After that, nothing behind it
# in the queue starts until there is room for it.
MAX_OVERTAKES = 64
_LOOKAHEAD = 16  # how many waiting groups are tried for each sequence that starts
# The share of a step that a large group's decodes must leave free for a small group's prefill.
_PREFILL_SHARE = 0.25


class ReceivedKV(NamedTuple):
    """A KV payload, and where its last blocks and its hybrid part are to be copied."""

    payload: KVPayload
    blocks: list[int]
    hybrid_blocks: list[int]


class Scheduler:
    """Keeps the waiting and running sequences, and chooses each step's chunks from them.

    A step first takes one token of each decoding sequence. The rest of its budget goes to chunks
    of prompts: running ones by priority and then arrival, and waiting ones in the
    order of a `FairQueue`.

    Preemption is by recomputation. The victim frees its blocks and waits again, and later finds
    in the prefix cache whatever has not been evicted.
    """

    def __init__(self, limits: Limits, num_blocks: int) -> None:
        self.limits, self.pool = limits, BlockPool(num_blocks)
        self.hybrid: HybridManager | None = None
        if limits.state_slots:
            self.hybrid = RecurrentStateManager(limits)
        elif limits.window:
            self.hybrid = SlidingWindowManager(limits)
        self.prefix_cache = PrefixCache(
            self.pool, limits.block_size, limits.prefix_caching, self.hybrid
        )
        # Both lists are sorted by `QueueOrder`. Any thread may copy them.
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.waiting_tokens = 0
        self.preemptions = 0
        self.pacer = PrefillPacer(limits)  # the engine gives it the time of each step
        self.on_preempt: Callable[[Sequence], None] = lambda sequence: None
        self.received_kv: list[ReceivedKV] = []  # the engine copies these before the step runs
        self._queue: FairQueue[Sequence] = FairQueue()
        # ttft.py never shortens two steps in a row, so that large requests still make progress.
        self._was_shortened = False

    @property
    def used_blocks(self) -> int:
        """The blocks in use, or as large a share of them as is in use of the window's, if more."""
        pools = [self.pool, self.hybrid.pool] if self.hybrid and self.limits.window else [self.pool]
        return max((pool.size - pool.available) * self.pool.size // pool.size for pool in pools)

    def add(self, sequence: Sequence) -> None:
        """Puts a new or preempted sequence in the waiting queue."""
        sequence.status = SequenceStatus.WAITING
        bisect.insort(self.waiting, sequence, key=by_order)
        self.waiting_tokens += len(sequence.tokens)
        self._queue.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Takes a sequence out, if it is still in, and frees its blocks and its slot."""
        if sequence.status is SequenceStatus.RUNNING:
            remove_sorted(self.running, sequence)
            self._queue.finish(sequence)
            self.pool.release(sequence.blocks)
            del sequence.blocks[:]
            if self.hybrid:
                self.hybrid.release(sequence)
            sequence.runner_state = None
        elif sequence.status is SequenceStatus.WAITING:
            self._leave_waiting(sequence)
            self._queue.withdraw(sequence)
        sequence.status = SequenceStatus.FINISHED

    def schedule(self) -> list[Chunk]:
        """Chooses the next step's chunks, starting and preempting sequences as needed."""
        preempted = self._allocate_next_blocks()
        step = Step(self.limits, [s for s in self.running if s.computed + 1 == len(s.tokens)])
        step.blocked.update(preempted)
        prefills = [s for s in self.running if s.computed + 1 < len(s.tokens)]
        if prefills or self.waiting:
            budget = self.pacer.budget(self.limits.max_tokens - step.tokens_left)
            self._pause_decodes(step, prefills)
            step.take(self.limits.max_tokens - budget, 0)
        for sequence in prefills:
            self._admit(step, max_priority=sequence.order.priority - 1)
            if step.has_room and sequence not in step.prefills:
                self._prefill_shorter_first(step, sequence, prefills)
                self._prefill(step, sequence)
        self._admit(step, max_priority=math.inf)
        chunks = all_chunks = step.chunks()
        if step.prefills and not self._was_shortened:
            chunks = shorten_for_first_token(all_chunks, step, self._queue, self.limits)
        self._was_shortened = len(chunks) < len(all_chunks)
        if self.hybrid:
            if step.prefills and self.waiting:
                heads = list(itertools.islice(self._queue.heads(), _LOOKAHEAD))
                self.prefix_cache.note_branches(step.prefills.values(), heads)
            self.hybrid.plan(chunks)
        return chunks

    def complete(self, chunk: Chunk) -> None:
        """Notes that a chunk's keys and values are written, and caches the blocks that it fills."""
        (sequence, length, _, logprobs_at, _), size = chunk, self.limits.block_size
        if sequence.computed % size + length >= size:  # most chunks fill no block
            self.prefix_cache.store(sequence, length)
        if self.hybrid:
            self.hybrid.complete(sequence, length)
        sequence.computed += length
        if logprobs_at:
            sequence.logprob_position += len(logprobs_at)

    def allocate_for_draft(self, sequence: Sequence, count: int) -> int:
        """Gives a sequence spare blocks for up to `count` draft tokens. Returns how many fit."""
        size, length = self.limits.block_size, len(sequence.tokens)
        while len(sequence.blocks) * size < length + count and self._spare_blocks > 0:
            sequence.blocks.append(self.pool.allocate())
        count = min(count, len(sequence.blocks) * size - length)
        if self.hybrid:
            return self.hybrid.allocate_for_draft(sequence, count, len(self.running))
        return count

    def _allocate_next_blocks(self) -> list[Sequence]:
        """Gives each sequence a block for its newest token. Returns those preempted for that."""
        size, preempted = self.limits.block_size, []
        for sequence in [s for s in self.running if len(s.blocks) * size < len(s.tokens)]:
            # A preempted sequence has no blocks, and the victim may be this very one.
            while sequence.blocks and len(sequence.blocks) * size < len(sequence.tokens):
                if self.pool.available:
                    sequence.blocks.append(self.pool.allocate())
                else:
                    preempted.append(self._preempt(choose_victim(self.running, self._queue)))
        if hybrid := self.hybrid:
            for sequence in hybrid.begin_step(self.running):
                while sequence.blocks and not hybrid.grow(sequence):
                    preempted.append(self._preempt(choose_victim(self.running, self._queue)))
        return preempted

    def _preempt(self, victim: Sequence) -> Sequence:
        self.remove(victim)
        self.add(victim)
        self.preemptions += 1
        victim.preemptions += 1
        self.on_preempt(victim)
        return victim

    def _pause_decodes(self, step: Step, prefills: list[Sequence]) -> None:
        """Pauses up to half of a large group's decodes, to make room for a small group's prefill.

        Without this, a step that is full of decodes would leave that prompt one token at a time.
        """
        tokens = math.ceil(_PREFILL_SHARE * self.limits.max_tokens) - step.tokens_left
        rows = math.ceil(_PREFILL_SHARE * self.limits.max_sequences) - step.rows_left
        if tokens <= 0 and rows <= 0:
            return
        for sequence in [*prefills, *itertools.islice(self._queue.heads(), 1)]:
            missing = max(tokens, rows) if sequence.needs_prompt_logprobs else tokens
            if missing > 0 and (imbalance := self._queue.imbalance(sequence)):
                decodes = [s for s in in_preemption_order(imbalance.larger) if s.is_decoding]
                for decode in decodes[: min(missing, len(imbalance.larger) // 2)]:
                    step.pause(decode)
                return

    def _prefill(self, step: Step, sequence: Sequence) -> None:
        """Adds the next chunk of a running sequence's prompt, if the step has room."""
        if step.has_room:
            chunk = step.add_prefill(sequence)
            step.pending_hashes.update(self.prefix_cache.filled_by(sequence, chunk.length).values())

    def _prefill_shorter_first(self, step: Step, long: Sequence, prefills: list[Sequence]) -> None:
        """Offers half of the step to prompts with at most half as much work left as `long`."""
        priority, max_work = long.order.priority, self._work_left(long) / 2
        size = self.limits.block_size
        # A prompt that shares the block which `long` computes next should wait for it.
        if long.computed + size <= long.reusable_tokens:
            step.pending_hashes.update(self.prefix_cache.filled_by(long, size).values())
        others = [s for s in prefills if s.order.priority == priority and s not in step.prefills]
        kept_tokens, kept_rows = step.tokens_left // 2, step.rows_left // 2
        step.take(kept_tokens, kept_rows)
        for sequence in sorted(others, key=self._work_left):
            if (work := self._work_left(sequence)) > max_work:
                break
            self._admit(step, priority, work / 2)
            self._prefill(step, sequence)
        self._admit(step, priority, max_work)
        step.give_back(kept_tokens, kept_rows)

    def _admit(self, step: Step, max_priority: float, max_work: float = math.inf) -> None:
        """Starts waiting sequences and adds their first chunks, for as long as the step has room.

        It takes none whose priority number is above `max_priority`, and none that has more than
        `max_work` tokens to compute.
        """
        # A full batch has no row of logits left, but preempting for a new sequence frees one.
        while self.waiting and step.tokens_left > 0 and (step.rows_left > 0 or self._is_full):
            if (sequence := self._start_next(step, max_priority, max_work)) is None:
                return
            self._prefill(step, sequence)

    def _start_next(self, step: Step, max_priority: float, max_work: float) -> Sequence | None:
        """Starts the first waiting sequence that can start, in the queue's order, and returns it.

        If a sequence does not fit, a later one may start ahead of it, but only one that has the
        same priority and whose group has nothing running.
        """
        overtaken: list[Sequence] = []
        for sequence in itertools.islice(self._queue.heads(), _LOOKAHEAD):
            if sequence.order.priority > max_priority:
                break
            if overtaken and self._queue.running_in_group(sequence):
                continue
            if sequence not in step.blocked and self._may_fit(sequence):
                is_long = len(sequence.tokens) > max_work
                if is_long and self.prefix_cache.estimate_uncached_tokens(sequence) > max_work:
                    continue
                if (hit := self.prefix_cache.lookup(sequence, step.pending_hashes)) is None:
                    continue
                if self._make_room(step, sequence, hit):
                    for other in overtaken:
                        other.overtaken += 1
                    self._start(sequence, hit)
                    return sequence
                step.blocked.add(sequence)
            if sequence.overtaken >= MAX_OVERTAKES:
                break
            overtaken.append(sequence)
            max_priority = sequence.order.priority
        return None

    @property
    def _is_full(self) -> bool:
        return len(self.running) >= self.limits.max_sequences

    @property
    def _spare_blocks(self) -> int:
        """The available blocks, less one for each running sequence, which may need it soon."""
        return self.pool.available - len(self.running)

    def _may_fit(self, sequence: Sequence) -> bool:
        """Rules a waiting sequence out cheaply, so that a full batch skips the cache lookup."""
        has_room = not self._is_full and self._spare_blocks > 0
        return has_room or self._queue.imbalance(sequence) is not None

    def _make_room(self, step: Step, sequence: Sequence, hit: PrefixHit) -> bool:
        """Returns whether a waiting sequence fits, after preempting for it where that is fair."""
        new_blocks, received = self._new_blocks(sequence, hit), _received_tokens(sequence, hit)

        def preempt(needs_slot: bool) -> bool:
            victims = choose_victims_for(
                sequence, self._queue, self.pool, hit.blocks, new_blocks, needs_slot
            )
            for victim in victims or ():
                step.drop(self._preempt(victim))
                step.blocked.add(victim)  # its last token, and so its hashes, may not be known yet
            return victims is not None

        fits = new_blocks + self.pool.count_unused(hit.blocks) <= self._spare_blocks
        if (self._is_full or not fits) and not preempt(needs_slot=self._is_full):
            return False
        start = received or hit.tokens, bool(received)
        while self.hybrid and not self.hybrid.fits(sequence, *start, len(self.running)):
            if not preempt(needs_slot=True):
                return False
        return True

    def _new_blocks(self, sequence: Sequence, hit: PrefixHit) -> int:
        return math.ceil(len(sequence.tokens) / self.limits.block_size) - len(hit.blocks)

    def _start(self, sequence: Sequence, hit: PrefixHit) -> None:
        """Moves a sequence from waiting to running, with its cached blocks and new ones."""
        self._leave_waiting(sequence)
        self._queue.start(sequence)
        sequence.status = SequenceStatus.RUNNING
        bisect.insort(self.running, sequence, key=by_order)
        sequence.length_at_start = len(sequence.tokens)
        self.pool.acquire(hit.blocks)
        new = [self.pool.allocate() for _ in range(self._new_blocks(sequence, hit))]
        sequence.blocks.extend(hit.blocks + new)
        cached = sequence.computed = hit.tokens
        received, hybrid = _received_tokens(sequence, hit), self.hybrid
        payload, sequence.kv_payload = sequence.kv_payload, None
        if hybrid:
            self.prefix_cache.set_resume_points(sequence, hit)
            hybrid.start(sequence, received or cached, bool(received))
        if not sequence.started:  # the time on a prefill replica counts as prefill time here
            sequence.started = time.monotonic() - (payload.seconds if payload else 0)
        if payload and received:
            blocks = new[: math.ceil(received / self.limits.block_size) - len(hit.blocks)]
            hybrid_blocks = hybrid.transferred(sequence, received) if hybrid else []
            self.received_kv.append(ReceivedKV(payload, blocks, hybrid_blocks))
            self.complete(Chunk(sequence, received - cached, False))
            cached = max(cached, payload.cached_tokens)
        if not sequence.generated:
            sequence.cached = cached

    def _leave_waiting(self, sequence: Sequence) -> None:
        remove_sorted(self.waiting, sequence)
        self.waiting_tokens -= len(sequence.tokens)

    def _work_left(self, sequence: Sequence) -> float:
        """Returns how much of the token budget the rest of a prompt would take."""
        left = len(sequence.tokens) - sequence.computed
        return left * self.limits.token_cost(sequence.computed)


def _received_tokens(sequence: Sequence, hit: PrefixHit) -> int:
    """Returns how many tokens a sequence's KV payload covers, or 0 if it has none that is of use.

    A payload covers all tokens but the last. It leaves out the blocks that were in this prefix
    cache when it was requested, so it is of no use if some of those have been evicted.
    """
    payload, covered = sequence.kv_payload, len(sequence.tokens) - 1
    return covered if payload and payload.first <= len(hit.blocks) and hit.tokens < covered else 0
