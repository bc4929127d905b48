"""Automatic prefix caching: a prompt reuses the KV blocks of earlier text with the same prefix.

Only full blocks are cached. A block's key is a chained hash of all tokens up to its end (see
`Sequence.block_hash`), so a lookup walks a prompt's blocks until one is missing. The `BlockPool`
keeps the table of hashes, and evicts the least recently used block when it needs room.

A hybrid model can go on only from where its second pool has kept something (see `hybrid_cache`). So
each sequence gets resume points, where later prompts are likely to leave it: near the end of its
prompt, and where another prompt has been seen to branch off.
"""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

from octavo.engine.block_pool import BlockPool
from octavo.engine.hybrid_cache.manager import HybridManager
from octavo.engine.sequence import Sequence
from octavo.engine.step import Chunk

# A chat template ends a prompt with a few tokens, such as an opening <think>, that the next turn's
# prompt may not repeat.
_UNREPEATED_TOKENS = 8


class PrefixHit(NamedTuple):
    """The cached blocks that a sequence begins with, and how many tokens it can skip.

    A hybrid model may skip less than the blocks hold. It then writes the same bits to them again.
    """

    blocks: list[int]
    tokens: int


class PrefixCache:
    """Looks sequences up in a pool's cached blocks, and adds the blocks that they fill."""

    def __init__(
        self, pool: BlockPool, block_size: int, enabled: bool, hybrid: HybridManager | None = None
    ) -> None:
        self._pool = pool
        self._block_size = block_size
        self._enabled = enabled
        self._hybrid = hybrid

    def lookup(self, sequence: Sequence, pending_hashes: set[bytes]) -> PrefixHit | None:
        """Returns what the cache has of a waiting sequence.

        Returns None if some of what it lacks is being computed for another sequence, as
        `pending_hashes` says. Waiting for that lets simultaneous requests compute a shared prefix
        only once.
        """
        size, reusable, hits = self._block_size, self._reusable_blocks(sequence), list[int]()
        for index in range(reusable):
            if (block := self._pool.find(sequence.block_hash(index, size))) is None:
                break
            hits.append(block)
        skipped = self.resume_point(sequence, len(hits))
        lacking = range(skipped, min(len(hits) + 1, reusable)) if pending_hashes else ()
        if any(sequence.block_hash(index, size) in pending_hashes for index in lacking):
            return None
        return PrefixHit(hits, skipped * size)

    def resume_point(self, sequence: Sequence, blocks: int) -> int:
        """Returns how many of its cached blocks a sequence can skip. Any thread may call this."""
        return self._hybrid.resume_point(sequence, blocks) if self._hybrid else blocks

    def set_resume_points(self, sequence: Sequence, hit: PrefixHit) -> None:
        """Gives a sequence that starts its first resume points."""
        prompt_end = max(sequence.prompt_length - _UNREPEATED_TOKENS, 0) // self._block_size
        sequence.resume_points = {hit.tokens // self._block_size, len(hit.blocks), prompt_end}

    def note_branches(self, chunks: Iterable[Chunk], waiting: list[Sequence]) -> None:
        """Adds a resume point wherever a waiting sequence leaves one of these chunks."""
        size = self._block_size
        for sequence, count, *_ in chunks:
            first, last = sequence.computed // size, (sequence.computed + count) // size
            known = (len(sequence.tokens) - 1) // size
            for other in waiting:
                shared, limit = first, min(last + 1, known, self._reusable_blocks(other))
                while shared < limit and sequence.block_hash(shared, size) == other.block_hash(
                    shared, size
                ):
                    shared += 1
                if first < shared <= last:
                    sequence.resume_points.add(shared)

    def store(self, sequence: Sequence, count: int) -> None:
        """Caches the blocks that a sequence's next `count` tokens fill."""
        for index, block_hash in self.filled_by(sequence, count).items():
            self._pool.cache(sequence.blocks[index], block_hash)

    def reset(self) -> None:
        """Forgets all that is cached. Running sequences go on."""
        self._pool.uncache_all()
        if self._hybrid:
            self._hybrid.pool.uncache_all()

    def filled_by(self, sequence: Sequence, count: int) -> dict[int, bytes]:
        """Returns the hash of each block that the next `count` tokens would cache, by index."""
        if not self._enabled:
            return {}
        size = self._block_size
        indices = range(sequence.computed // size, (sequence.computed + count) // size)
        return {index: sequence.block_hash(index, size) for index in indices}

    def count_cached_blocks(self, sequence: Sequence) -> int:
        """Counts the cached blocks that a sequence begins with. Any thread may call this."""
        count, full = 0, len(sequence.tokens) // self._block_size
        while count < full and not self._is_missing(sequence, count):
            count += 1
        return count

    def estimate_uncached_tokens(self, sequence: Sequence) -> int:
        """Estimates how many tokens a waiting sequence has to compute, by a binary search."""
        if sequence.kv_payload:
            return 1
        reusable = self._reusable_blocks(sequence)
        if not reusable or self._is_missing(sequence, 0):
            return len(sequence.tokens)
        hits = bisect.bisect(range(reusable), False, key=lambda i: self._is_missing(sequence, i))
        return len(sequence.tokens) - self.resume_point(sequence, hits) * self._block_size

    def _is_missing(self, sequence: Sequence, index: int) -> bool:
        return self._pool.find(sequence.block_hash(index, self._block_size)) is None

    def _reusable_blocks(self, sequence: Sequence) -> int:
        return sequence.reusable_tokens // self._block_size if self._enabled else 0
