"""Chooses each step's work: by priority, then arrival, within a token budget and the KV pool."""

import bisect
import math
import operator
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from octavo.engine.block_pool import BlockPool
from octavo.engine.messages import Parcel
from octavo.engine.sequence import Guess, Sequence

_RANK = operator.attrgetter("rank")


class Chunk(NamedTuple):
    """The next `length` tokens of a sequence. Only one that reaches its end samples."""

    sequence: Sequence
    length: int
    samples: bool
    scores: range = range(0)  # the positions among them whose logits score the prompt
    draft: tuple[Guess, ...] = ()  # these follow its last token, and each samples too


class Arrival(NamedTuple):
    """Blocks that the last of a parcel's must be written to, before the step runs."""

    blocks: list[int]
    parcel: Parcel


@dataclass(frozen=True)
class Limits:
    block_size: int
    max_sequences: int  # and so the rows of logits
    max_tokens: int  # in one step
    # The context at which a token's attention costs as much as the rest of it. Prompt chunks
    # shrink beyond it, so that a long prompt does not stall the other streams.
    costly_context: int
    prefix_caching: bool = True


class Scheduler:
    def __init__(self, limits: Limits, pool: BlockPool) -> None:
        self.limits, self.pool = limits, pool
        self.waiting: list[Sequence] = []  # both in order of rank
        self.running: list[Sequence] = []
        self.waiting_tokens = 0
        self.preemptions = 0
        self.on_preempt: Callable[[Sequence], None] = lambda sequence: None
        self.arrivals: list[Arrival] = []
        self._slots = list(reversed(range(limits.max_sequences)))  # a stack, like the blocks

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=_RANK)
        self.waiting_tokens += len(sequence.tokens)

    def remove(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self.running.remove(sequence)
            self.pool.release(sequence.blocks)
            del sequence.blocks[:]
            self._slots.append(sequence.slot)
            sequence.state = None
        else:
            self.waiting.remove(sequence)
            self.waiting_tokens -= len(sequence.tokens)

    def schedule(self) -> list[Chunk]:
        preemptions = self.preemptions
        for sequence in self.running:  # preemption shortens the list only from its end
            self._make_room(sequence)

        chunks = [Chunk(s, 1, True) for s in self.running if s.computed + 1 == len(s.tokens)]
        budget = self.limits.max_tokens - len(chunks)
        rows = self.limits.max_sequences - len(chunks)
        prompts = [s for s in self.running if s.computed + 1 < len(s.tokens)]
        in_flight: set[bytes] = set()  # the hashes of the blocks that are being computed

        def advance(sequence: Sequence) -> None:
            nonlocal budget, rows
            cost = max(1.0, sequence.computed / self.limits.costly_context)
            left = len(sequence.tokens) - sequence.computed
            count = min(left, max(1, int(budget / cost)))
            scores = range(0)
            if sequence.scored < sequence.prompt_length - 1:
                count = min(count, sequence.scored - sequence.computed + rows)
                end = min(sequence.computed + count, sequence.prompt_length - 1)
                scores = range(sequence.scored, end)
            chunks.append(Chunk(sequence, count, count == left, scores))
            rows -= len(scores) + (count == left)
            budget -= round(count * cost)
            in_flight.update(self._hash(sequence, i) for i in self._filled(sequence, count))

        def admit_before(priority: float) -> None:
            # A step that preempted admits nobody, or the newcomer would be next.
            while budget > 0 and rows and self.waiting and self.preemptions == preemptions:
                newcomer = self.waiting[0]
                if newcomer.rank[0] >= priority or not self._admit(newcomer, in_flight):
                    return
                advance(newcomer)

        for sequence in prompts:
            admit_before(sequence.rank[0])
            if budget > 0 and rows:
                advance(sequence)
        admit_before(math.inf)
        return chunks

    def complete(self, chunk: Chunk) -> None:
        """Notes that a chunk's keys and values are written."""
        sequence = chunk.sequence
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

    def _make_room(self, sequence: Sequence) -> None:
        """Gives a sequence a block for its newest token, at the last-ranked one's expense."""
        while len(sequence.blocks) * self.limits.block_size < len(sequence.tokens):
            if self.pool.available:
                sequence.blocks.append(self.pool.allocate())
                continue
            victim = self.running[-1]
            self.remove(victim)
            self.add(victim)
            self.preemptions += 1
            victim.preemptions += 1
            self.on_preempt(victim)
            if victim is sequence:
                return

    def _admit(self, sequence: Sequence, in_flight: set[bytes]) -> bool:
        if len(self.running) >= self.limits.max_sequences:
            return False
        size = self.limits.block_size
        hits: list[int] = []
        for index in range(sequence.reusable // size if self.limits.prefix_caching else 0):
            block_hash = self._hash(sequence, index)
            if (block := self.pool.find(block_hash)) is None:
                if block_hash in in_flight:
                    return False  # one step later it is a hit
                break
            hits.append(block)
        needed = -(-len(sequence.tokens) // size) - len(hits)
        headroom = len(self.running)  # each of them may need its next block soon
        if needed + self.pool.count_idle(hits) + headroom > self.pool.available:
            return False
        self.remove(sequence)
        bisect.insort(self.running, sequence, key=_RANK)
        sequence.slot = self._slots.pop()
        self.pool.share(hits)
        sequence.blocks.extend([*hits, *(self.pool.allocate() for _ in range(needed))])
        sequence.computed = len(hits) * size
        cached = sequence.computed
        parcel, sequence.parcel = sequence.parcel, None
        sequence.started = sequence.started or time.monotonic() - (parcel.seconds if parcel else 0)
        # It leaves out what was cached here when it was ordered, which may be gone by now.
        if parcel and parcel.first <= len(hits) and cached < (known := len(sequence.tokens) - 1):
            blocks = sequence.blocks[len(hits) : -(-known // size)]
            self.arrivals.append(Arrival(blocks.tolist(), parcel))
            self.complete(Chunk(sequence, known - cached, False))
            cached = max(cached, parcel.cached_tokens)
        if not sequence.generated:
            sequence.cached = cached
        return True

    def _filled(self, sequence: Sequence, count: int) -> range:
        """The blocks that `count` more tokens complete, if they are to be cached."""
        if not self.limits.prefix_caching:
            return range(0)
        size = self.limits.block_size
        return range(sequence.computed // size, (sequence.computed + count) // size)

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        return sequence.block_hash(index, self.limits.block_size)
