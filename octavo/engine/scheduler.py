"""Chooses each step's work, within a token budget and the KV pool: by priority, then fairly."""

import bisect
import itertools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from octavo.engine.block_pool import BlockPool
from octavo.engine.fair_queue import FairQueue, by_rank, remove_by_rank
from octavo.engine.preemption import choose_victim, choose_victims_for, in_order_of_giving_way
from octavo.engine.sequence import Sequence
from octavo.engine.step import Chunk, Limits, Step
from octavo.engine.ttft import shorten_for_first_token
from octavo.engine.types import KVPayload

__all__ = ["MAX_OVERTAKES", "Chunk", "Limits", "Scheduler"]

MAX_OVERTAKES = 64  # of a sequence that does not fit; then the pool drains until it does
_LOOKAHEAD = 16  # waiting groups that are tried for each start
_PROMPT_SHARE = 0.25  # of a step, which a large group's streams leave to a small one's prompt


class Arrival(NamedTuple):
    """Blocks that the last of a parcel's must be written to, before the step runs."""

    blocks: list[int]
    kv_payload: KVPayload


class Scheduler:
    """Continuous batching with chunked prefill, prefix caching and fair shares.

    A step has one token of each stream, and then chunks of prompts: those under way in order of
    rank, and newcomers in the order of a `FairQueue`.
    """

    def __init__(self, limits: Limits, pool: BlockPool) -> None:
        self.limits, self.pool = limits, pool
        self.waiting: list[Sequence] = []  # both in order of rank; any thread may copy them
        self.running: list[Sequence] = []
        self.waiting_tokens = 0
        self.preemptions = 0
        self.on_preempt: Callable[[Sequence], None] = lambda sequence: None
        self.arrivals: list[Arrival] = []
        self._queue: FairQueue[Sequence] = FairQueue()
        self._shortened = False  # the last step; never two in a row, so large requests go on
        self._slots = list(reversed(range(limits.max_sequences)))  # a stack, like the blocks

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=by_rank)
        self.waiting_tokens += len(sequence.tokens)
        self._queue.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.blocks:
            remove_by_rank(self.running, sequence)
            self._queue.finish(sequence)
            self.pool.release(sequence.blocks)
            del sequence.blocks[:]
            self._slots.append(sequence.slot)
            sequence.state = None
        else:
            self._leave_waiting(sequence)
            self._queue.withdraw(sequence)

    def schedule(self) -> list[Chunk]:
        preempted = self._grow()
        step = Step(self.limits, [s for s in self.running if s.computed + 1 == len(s.tokens)])
        step.unfit.update(preempted)
        prompts = [s for s in self.running if s.computed + 1 < len(s.tokens)]
        if prompts or self.waiting:
            self._pause_streams(step, prompts)
        for sequence in prompts:
            self._admit(step, sequence.rank.priority - 1)
            if step.has_room and sequence not in step.prompts:
                self._prefill_shorter(step, sequence, prompts)
                self._prefill(step, sequence)
        self._admit(step, math.inf)
        chunks = full = step.chunks()
        if step.prompts and not self._shortened:
            chunks = shorten_for_first_token(full, step, self._queue, self.limits)
        self._shortened = len(chunks) < len(full)
        return chunks

    def complete(self, chunk: Chunk) -> None:
        """Notes that a chunk's keys and values are written."""
        sequence = chunk.sequence
        size = self.limits.block_size
        if sequence.computed % size + chunk.length >= size:  # most chunks fill no block
            for index in self._filled(sequence, chunk.length):
                self.pool.publish(sequence.blocks[index], self._hash(sequence, index))
        sequence.computed += chunk.length
        sequence.scored += len(chunk.scores)

    def stretch(self, sequence: Sequence, count: int) -> int:
        """Finds room for up to so many tokens beyond its own, in blocks that nobody needs soon."""
        size, length = self.limits.block_size, len(sequence.tokens)
        while len(sequence.blocks) * size < length + count and self.pool.available > len(
            self.running
        ):
            sequence.blocks.append(self.pool.allocate())
        return min(count, len(sequence.blocks) * size - length)

    def cached_blocks(self, sequence: Sequence) -> int:
        """How many of its first blocks are cached. Any thread may ask."""
        count, full = 0, len(sequence.tokens) // self.limits.block_size
        while count < full and self.pool.find(self._hash(sequence, count)) is not None:
            count += 1
        return count

    def _grow(self) -> list[Sequence]:
        """Gives each sequence a block for its newest token. Returns those preempted for that."""
        size, preempted = self.limits.block_size, []
        for sequence in [s for s in self.running if len(s.blocks) * size < len(s.tokens)]:
            while sequence.blocks and len(sequence.blocks) * size < len(sequence.tokens):
                if self.pool.available:
                    sequence.blocks.append(self.pool.allocate())
                else:
                    preempted.append(choose_victim(self.running, self._queue))
                    self._preempt(preempted[-1])
        return preempted

    def _preempt(self, victim: Sequence) -> None:
        self.remove(victim)
        self.add(victim)
        self.preemptions += 1
        victim.preemptions += 1
        self.on_preempt(victim)

    def _pause_streams(self, step: Step, prompts: list[Sequence]) -> None:
        """Keeps a large group's streams from leaving a small one's prompt only a token a step."""
        tokens = math.ceil(_PROMPT_SHARE * self.limits.max_tokens) - step.budget
        rows = math.ceil(_PROMPT_SHARE * self.limits.max_sequences) - step.rows
        if tokens <= 0 and rows <= 0:
            return
        for sequence in [*prompts, *itertools.islice(self._queue.heads(), 1)]:
            missing = max(tokens, rows) if sequence.is_scoring else tokens
            if missing > 0 and (imbalance := self._queue.imbalance(sequence)):
                larger = in_order_of_giving_way(imbalance[1])
                streams = [s for s in larger if s.is_decoding]
                for stream in streams[: min(missing, len(larger) // 2)]:
                    step.pause(stream)
                return

    def _prefill(self, step: Step, sequence: Sequence) -> None:
        if step.has_room:
            filled = self._filled(sequence, step.add_prompt(sequence).length)
            step.in_flight.update(self._hash(sequence, index) for index in filled)

    def _prefill_shorter(self, step: Step, long: Sequence, prompts: list[Sequence]) -> None:
        """Offers half of the step to prompts with at most half as much work left as `long`."""
        priority, most_work = long.rank.priority, self._work_left(long) / 2
        if long.computed + self.limits.block_size <= long.reusable and self.limits.prefix_caching:
            step.in_flight.add(self._hash(long, long.computed // self.limits.block_size))
        shorter = [s for s in prompts if s.rank.priority == priority and s not in step.prompts]
        kept_budget, kept_rows = step.budget // 2, step.rows // 2
        step.budget, step.rows = step.budget - kept_budget, step.rows - kept_rows
        for sequence in sorted(shorter, key=self._work_left):
            if (work := self._work_left(sequence)) > most_work:
                break
            self._admit(step, priority, work / 2)
            self._prefill(step, sequence)
        self._admit(step, priority, most_work)
        step.budget, step.rows = step.budget + kept_budget, step.rows + kept_rows

    def _admit(self, step: Step, last_priority: float, most_work: float = math.inf) -> None:
        """Starts waiting sequences for as long as the step has room."""
        # In a full batch a newcomer gets the row of the stream that is preempted for it.
        while self.waiting and step.budget > 0 and (step.rows > 0 or self._is_full):
            if (newcomer := self._start_next(step, last_priority, most_work)) is None:
                return
            self._prefill(step, newcomer)

    def _start_next(self, step: Step, last_priority: float, most_work: float) -> Sequence | None:
        """Starts the first in turn that can start. Only a group with nothing running overtakes."""
        unfit: list[Sequence] = []
        for sequence in itertools.islice(self._queue.heads(), _LOOKAHEAD):
            if sequence.rank.priority > last_priority:
                break
            if unfit and self._queue.running_in_group(sequence):
                continue
            if sequence not in step.unfit and self._may_fit(sequence):
                if most_work < len(sequence.tokens) and most_work < self._uncached(sequence):
                    continue
                if (hits := self._find_hits(sequence, step.in_flight)) is None:
                    continue
                if self._make_room(step, sequence, hits):
                    for other in unfit:
                        other.overtaken += 1
                    self._start(sequence, hits)
                    return sequence
                step.unfit.add(sequence)
            if sequence.overtaken >= MAX_OVERTAKES:
                break
            unfit.append(sequence)
            last_priority = sequence.rank.priority
        return None

    @property
    def _is_full(self) -> bool:
        return len(self.running) >= self.limits.max_sequences

    @property
    def _spare_blocks(self) -> int:
        """What the pool has, less a block for each running sequence, which may need it soon."""
        return self.pool.available - len(self.running)

    def _may_fit(self, sequence: Sequence) -> bool:
        """A quick test that spares a full batch the search of the prefix cache."""
        has_room = not self._is_full and self._spare_blocks > 0
        return has_room or self._queue.imbalance(sequence) is not None

    def _make_room(self, step: Step, sequence: Sequence, hits: list[int]) -> bool:
        """Whether a waiting sequence fits, after preempting for it where that is fair."""
        new_blocks = self._blocks_for(sequence) - len(hits)
        if not self._is_full and new_blocks + self.pool.count_idle(hits) <= self._spare_blocks:
            return True
        victims = choose_victims_for(
            sequence, self._queue, self.pool, hits, new_blocks, needs_slot=self._is_full
        )
        for victim in victims or ():
            self._preempt(victim)
            step.drop(victim)
            step.unfit.add(victim)  # its last token may not be known yet, nor so its hashes
        return victims is not None

    def _find_hits(self, sequence: Sequence, in_flight: set[bytes]) -> list[int] | None:
        """Its first blocks in the prefix cache, or None if one step later there will be more."""
        hits: list[int] = []
        for index in range(self._reusable_blocks(sequence)):
            block_hash = self._hash(sequence, index)
            if (block := self.pool.find(block_hash)) is None:
                return None if block_hash in in_flight else hits
            hits.append(block)
        return hits

    def _uncached(self, sequence: Sequence) -> int:
        """Estimates how many tokens a waiting sequence has to compute, in a few look-ups."""

        def is_missing(index: int) -> bool:
            return self.pool.find(self._hash(sequence, index)) is None

        if sequence.kv_payload:
            return 1
        if not (reusable := self._reusable_blocks(sequence)) or is_missing(0):
            return len(sequence.tokens)
        cached = bisect.bisect_left(range(reusable), True, key=is_missing)
        return len(sequence.tokens) - cached * self.limits.block_size

    def _start(self, sequence: Sequence, hits: list[int]) -> None:
        size, new_blocks = self.limits.block_size, self._blocks_for(sequence) - len(hits)
        self._leave_waiting(sequence)
        self._queue.start(sequence)
        bisect.insort(self.running, sequence, key=by_rank)
        sequence.slot, sequence.length_at_start = self._slots.pop(), len(sequence.tokens)
        self.pool.share(hits)
        sequence.blocks.extend([*hits, *(self.pool.allocate() for _ in range(new_blocks))])
        sequence.computed = len(hits) * size
        cached = sequence.computed
        kv_payload, sequence.kv_payload = sequence.kv_payload, None
        sequence.started = sequence.started or time.monotonic() - (
            kv_payload.seconds if kv_payload else 0
        )
        # It leaves out what was cached here when it was ordered, which may be gone by now.
        if (
            kv_payload
            and kv_payload.first <= len(hits)
            and cached < (known := len(sequence.tokens) - 1)
        ):
            blocks = sequence.blocks[len(hits) : -(-known // size)]
            self.arrivals.append(Arrival(blocks.tolist(), kv_payload))
            self.complete(Chunk(sequence, known - cached, False))
            cached = max(cached, kv_payload.cached_tokens)
        if not sequence.generated:
            sequence.cached = cached

    def _leave_waiting(self, sequence: Sequence) -> None:
        remove_by_rank(self.waiting, sequence)
        self.waiting_tokens -= len(sequence.tokens)

    def _work_left(self, sequence: Sequence) -> float:
        left = len(sequence.tokens) - sequence.computed
        return left * self.limits.token_cost(sequence.computed)

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self.limits.block_size)

    def _reusable_blocks(self, sequence: Sequence) -> int:
        return sequence.reusable // self.limits.block_size if self.limits.prefix_caching else 0

    def _filled(self, sequence: Sequence, count: int) -> range:
        """The blocks that `count` more tokens complete, if they are to be cached."""
        if not self.limits.prefix_caching:
            return range(0)
        size = self.limits.block_size
        return range(sequence.computed // size, (sequence.computed + count) // size)

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        return sequence.block_hash(index, self.limits.block_size)
