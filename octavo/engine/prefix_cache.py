"""Automatic prefix caching: a prompt reuses the KV blocks of earlier text with the same prefix.

Only full blocks are cached. A block's key is a chained hash of all tokens up to its end (see
`Sequence.block_hash`), so a lookup walks a prompt's blocks until one is missing. The `BlockPool`
keeps the table of hashes, and evicts the least recently used block when it needs room.
"""

import bisect

from octavo.engine.block_pool import BlockPool
from octavo.engine.sequence import Sequence


class PrefixCache:
    """Looks sequences up in a pool's cached blocks, and adds the blocks that they fill."""

    def __init__(self, pool: BlockPool, block_size: int, enabled: bool) -> None:
        self._pool, self._block_size, self._enabled = pool, block_size, enabled

    def lookup(self, sequence: Sequence, pending_hashes: set[bytes]) -> list[int] | None:
        """Returns the cached blocks that a waiting sequence begins with.

        Returns None if the next block is being computed for another sequence, as `pending_hashes`
        says. Waiting for that lets simultaneous requests compute a shared prefix only once.
        """
        hits: list[int] = []
        for index in range(self._reusable_blocks(sequence)):
            block_hash = sequence.block_hash(index, self._block_size)
            if (block := self._pool.find(block_hash)) is None:
                return None if block_hash in pending_hashes else hits
            hits.append(block)
        return hits

    def store(self, sequence: Sequence, count: int) -> None:
        """Caches the blocks that a sequence's next `count` tokens fill."""
        for index, block_hash in self.filled_by(sequence, count).items():
            self._pool.cache(sequence.blocks[index], block_hash)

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
        return len(sequence.tokens) - hits * self._block_size

    def _is_missing(self, sequence: Sequence, index: int) -> bool:
        return self._pool.find(sequence.block_hash(index, self._block_size)) is None

    def _reusable_blocks(self, sequence: Sequence) -> int:
        return sequence.reusable_tokens // self._block_size if self._enabled else 0
