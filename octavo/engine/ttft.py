"""Shortens the step that gives a small request its first token, by deferring a large one's work.

A full step can take a second on a CPU. A request already waits for the one during which it arrives,
and without this it would wait for a second one.
"""

from octavo.engine.fair_queue import FairQueue, is_clearly_larger
from octavo.engine.sequence import Sequence
from octavo.engine.step import Chunk, Limits, Step

_LEAST_SAVING = 0.25  # of a full step; less is not worth reading the weights once more


def shorten_for_first_token(
    chunks: list[Chunk], step: Step, queue: FairQueue[Sequence], limits: Limits
) -> list[Chunk]:
    """The chunks without those that can wait a step, or all of them if that would gain little.

    Those that can wait are a clearly larger tenant's or group's, and those of unfinished prompts
    that the small request has overtaken.
    """
    firsts = [s for s, chunk in step.prompts.items() if chunk.samples and not s.generated]
    if not firsts:
        return chunks
    small = min(firsts, key=lambda s: (len(queue.running_in_group(s)), step.prompts[s].length))
    deferred = {
        sequence
        for sequence, chunk in step.prompts.items()
        if not chunk.samples
        and sequence.group != small.group
        and sequence.rank.priority >= small.rank.priority
        and sequence.rank.arrival < small.rank.arrival
    }
    if imbalance := queue.imbalance(small):
        deferred.update(imbalance[1])
    if not deferred:
        return chunks
    kept = [chunk for chunk in chunks if chunk.sequence not in deferred]
    cost = _cost(kept, limits)
    saving = _cost(chunks, limits) - cost
    worthwhile = saving >= _LEAST_SAVING * limits.max_tokens and is_clearly_larger(saving, cost)
    return kept if worthwhile else chunks


def _cost(chunks: list[Chunk], limits: Limits) -> int:
    return round(sum(c.length * limits.token_cost(c.sequence.computed) for c in chunks))
