"""Chooses which running sequences give way: the youngest of the largest tenant and group."""

import collections
from collections.abc import Iterable

from octavo.engine.block_pool import BlockPool
from octavo.engine.fair_queue import FairQueue, by_rank, is_clearly_larger
from octavo.engine.sequence import Sequence


def choose_victim(running: list[Sequence], queue: FairQueue[Sequence]) -> Sequence:
    """The sequence to preempt when the KV pool runs out. It is of the last priority."""
    return max(
        running,
        key=lambda sequence: (
            sequence.rank.priority,
            len(queue.running_in_tenant(sequence)),
            len(queue.running_in_group(sequence)),
            sequence.rank,
        ),
    )


def in_order_of_giving_way(sequences: Iterable[Sequence]) -> list[Sequence]:
    """Sorts one tenant's sequences so that each is the youngest of the largest group left."""
    sizes: collections.Counter[str] = collections.Counter()
    keys = {}
    for sequence in sorted(sequences, key=by_rank):
        sizes[sequence.group] += 1
        keys[sequence] = sequence.rank.priority, sizes[sequence.group], sequence.rank
    return sorted(keys, key=keys.__getitem__, reverse=True)


def choose_victims_for(
    newcomer: Sequence,
    queue: FairQueue[Sequence],
    pool: BlockPool,
    hits: list[int],
    new_blocks: int,
    needs_slot: bool,
) -> list[Sequence] | None:
    """The sequences to preempt so that a newcomer can start, or None if it has to wait.

    `hits` are its blocks in the prefix cache, and it needs `new_blocks` more. Victims come from a
    tenant or group that has clearly more sequences and, if blocks are short, clearly more blocks.
    Each has generated a token since it last started, so preemption cannot go in circles.
    """
    if (imbalance := queue.imbalance(newcomer)) is None:
        return None
    own, larger = imbalance
    taken = new_blocks + pool.count_idle(hits)
    missing = taken - pool.available
    if missing > 0 and not is_clearly_larger(_blocks_of(larger), _blocks_of(own) + taken):
        return None
    if missing <= 0 and not needs_slot:
        return []
    candidates = [s for s in in_order_of_giving_way(larger) if s.is_decoding]
    victims, kept, released = [], set(hits), collections.Counter[int]()
    for victim in candidates[: len(larger) - len(own) - 1]:  # it stays at least as large
        victims.append(victim)
        released.update(victim.blocks)
        missing -= sum(released[b] == pool.holders(b) for b in victim.blocks if b not in kept)
        if missing <= 0:
            return victims
    return None


def _blocks_of(sequences: Iterable[Sequence]) -> int:
    return sum(len(sequence.blocks) for sequence in sequences)
