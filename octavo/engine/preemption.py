"""The preemption policy, which chooses the victims.

Within the least urgent priority, the victim is the youngest sequence of the largest group of the
largest tenant. Size is the number of running sequences.
"""

import collections
from collections.abc import Iterable

from octavo.engine.block_pool import BlockPool
from octavo.engine.fair_queue import FairQueue, by_order, is_clearly_larger
from octavo.engine.sequence import Sequence


def choose_victim(running: list[Sequence], queue: FairQueue[Sequence]) -> Sequence:
    """Returns the sequence to preempt when the KV pool runs out, from the least urgent priority."""
    return max(
        running,
        key=lambda sequence: (
            sequence.order.priority,
            len(queue.running_in_tenant(sequence)),
            len(queue.running_in_group(sequence)),
            sequence.order,
        ),
    )


def in_preemption_order(sequences: Iterable[Sequence]) -> list[Sequence]:
    """Sorts one tenant's sequences as victims: by priority, then largest group, then youngest."""
    sizes: collections.Counter[str] = collections.Counter()
    keys = {}
    for sequence in sorted(sequences, key=by_order):
        sizes[sequence.group] += 1
        keys[sequence] = sequence.order.priority, sizes[sequence.group], sequence.order
    return sorted(keys, key=keys.__getitem__, reverse=True)


def choose_victims_for(
    waiting: Sequence,
    queue: FairQueue[Sequence],
    pool: BlockPool,
    hits: list[int],
    new_blocks: int,
    needs_slot: bool,
) -> list[Sequence] | None:
    """Returns the sequences to preempt so that a waiting one can start, or None if it must wait.

    `hits` are its blocks in the prefix cache, and it needs `new_blocks` more. `needs_slot` says
    that the batch is full. Victims come from a tenant or group that has clearly more sequences
    and, if blocks are short, clearly more blocks. Each has generated a token since it last
    started, so preemption cannot go in circles.
    """
    if (imbalance := queue.imbalance(waiting)) is None:
        return None
    own, larger = imbalance
    taken = new_blocks + pool.count_unused(hits)
    missing = taken - pool.available
    if missing > 0 and not is_clearly_larger(_count_blocks(larger), _count_blocks(own) + taken):
        return None
    if missing <= 0 and not needs_slot:
        return []
    candidates = [s for s in in_preemption_order(larger) if s.is_decoding]
    victims, kept, released = [], set(hits), collections.Counter[int]()
    # The larger side stays at least as large as the waiting sequence's side becomes.
    for victim in candidates[: len(larger) - len(own) - 1]:
        victims.append(victim)
        released.update(victim.blocks)
        # A shared block comes free only once every sequence that uses it is a victim.
        missing -= sum(released[b] == pool.ref_counts[b] for b in victim.blocks if b not in kept)
        if missing <= 0:
            return victims
    return None


def _count_blocks(sequences: Iterable[Sequence]) -> int:
    return sum(len(sequence.blocks) for sequence in sequences)
