"""The paged KV cache's block allocator: reference counts, cached blocks and LRU eviction.

prefix_cache.py decides which blocks are cached, and looks prompts up in them.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

STATES = {"f": "free", "u": "used", "s": "shared", "c": "cached"}
# Maps a block to its letter in STATES. The index is its reference count (capped at 2), plus 3 if
# it is cached.
_STATE_LETTERS = np.frombuffer(b"fus" + b"cus", np.uint8)


class BlockPool:
    """Hands out the numbers of KV blocks. The model runner holds the memory itself.

    A cached block that no sequence uses keeps its contents until the empty blocks run out.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.ref_counts = array("i", [0]) * size  # how many sequences use each block
        self._is_cached = bytearray(size)
        # A stack, so that a block never used is taken last and its memory stays untouched.
        self._empty = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        """How many blocks `allocate` could return: the empty ones and the evictable ones."""
        return len(self._empty) + len(self._evictable)

    def states(self) -> NDArray[np.uint8]:
        """Returns a letter of STATES for each block. Any thread may call this."""
        ref_counts = np.minimum(np.frombuffer(self.ref_counts, np.intc), 2)
        index = ref_counts + 3 * np.frombuffer(self._is_cached, np.uint8)
        letters: NDArray[np.uint8] = _STATE_LETTERS.take(index)
        return letters

    def find(self, block_hash: bytes) -> int | None:
        """Returns the cached block that has this hash, if there is one."""
        return self._block_of.get(block_hash)

    def count_unused(self, blocks: Iterable[int]) -> int:
        """Counts the given blocks that no sequence uses. Acquiring each lowers `available` by 1."""
        return sum(not self.ref_counts[block] for block in blocks)

    def acquire(self, blocks: Iterable[int]) -> None:
        """Takes a reference to each of these cached blocks, which keeps it from being evicted."""
        for block in blocks:
            self._evictable.pop(block, None)
            self.ref_counts[block] += 1

    def allocate(self) -> int:
        """Takes an empty block, or else evicts the least recently used cached one."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            self._uncache(block)
        self.ref_counts[block] = 1
        return block

    def cache(self, block: int, block_hash: bytes) -> None:
        """Lets later requests find a full block, unless another block already has its hash."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self._is_cached[block] = True

    def discard(self, block_hash: bytes) -> None:
        """Empties the cached block that has this hash, unless a sequence uses it."""
        if (block := self.find(block_hash)) is not None and block in self._evictable:
            del self._evictable[block]
            self._uncache(block)
            self._empty.append(block)

    def uncache_all(self) -> None:
        """Forgets every cached block. A sequence that uses one keeps it."""
        self._empty += self._evictable
        self._evictable.clear()
        for block in list(self._hash_of):
            self._uncache(block)

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        """Drops a sequence's reference to each of its blocks.

        With `evict_first`, the cached ones count as the least recently used.
        """
        # The last blocks are to be evicted first: a block is of no use without the one before it.
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if self.ref_counts[block]:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
                self._evictable.move_to_end(block, last=not evict_first)
            else:
                self._empty.append(block)

    def _uncache(self, block: int) -> None:
        del self._block_of[self._hash_of.pop(block)]
        self._is_cached[block] = False
