"""Cuts a small request's time to first token (TTFT), by deferring a large request's work.

A full step can take a second on a CPU. A request already waits for the step during which it
arrives. Without this, it would wait for a second full step too.
"""

from octavo.engine.fair_queue import FairQueue, is_clearly_larger
from octavo.engine.sequence import Sequence
from octavo.engine.step import Chunk, Limits, Step

# As a share of the token budget. A smaller saving is not worth an extra pass over the weights.
_MIN_SAVING = 0.25


def shorten_for_first_token(
    chunks: list[Chunk], step: Step, queue: FairQueue[Sequence], limits: Limits
) -> list[Chunk]:
    """Drops the chunks that can wait a step. Returns all chunks if that would save little.

    The small request is one whose first token this step samples. The chunks that can wait are those
    of a clearly larger tenant or group, and those of unfinished prompts that it has overtaken.
    """
    firsts = [s for s, chunk in step.prefills.items() if chunk.samples and not s.generated]
    if not firsts:
        return chunks
    small = min(firsts, key=lambda s: (len(queue.running_in_group(s)), step.prefills[s].length))
    deferred = {
        sequence
        for sequence, chunk in step.prefills.items()
        if not chunk.samples
        and sequence.group != small.group
        and sequence.order.priority >= small.order.priority
        and sequence.order.arrival < small.order.arrival
    }
    if imbalance := queue.imbalance(small):
        deferred.update(imbalance.larger)
    if not deferred:
        return chunks
    kept = [chunk for chunk in chunks if chunk.sequence not in deferred]
    cost = _cost(kept, limits)
    saving = _cost(chunks, limits) - cost
    worthwhile = saving >= _MIN_SAVING * limits.max_tokens and is_clearly_larger(saving, cost)
    return kept if worthwhile else chunks


def _cost(chunks: list[Chunk], limits: Limits) -> int:
    """Returns how much of the token budget these chunks take."""
    return round(sum(c.length * limits.token_cost(c.sequence.computed) for c in chunks))
