"""The KV cache's blocks: who holds each, and which still hold a prefix worth keeping."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

STATES = {"f": "free", "u": "used", "s": "shared", "c": "cached"}
_LETTERS = np.frombuffer(b"fuscus", np.uint8)  # by holders up to two, and then again if published


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = array("i", [0]) * size
        self._published = bytearray(size)
        # A stack, so that a block never used is taken last and its memory stays untouched.
        self._empty = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._evictable)

    def states(self) -> NDArray[np.uint8]:
        """A letter of STATES for each block. Any thread may ask."""
        holders = np.minimum(np.frombuffer(self._holders, np.intc), 2)
        letters: NDArray[np.uint8] = _LETTERS.take(
            holders + 3 * np.frombuffer(self._published, np.uint8)
        )
        return letters

    def find(self, block_hash: bytes) -> int | None:
        return self._block_of.get(block_hash)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def count_idle(self, blocks: Iterable[int]) -> int:
        """How many of these `available` counts."""
        return sum(not self._holders[block] for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self._holders[block] += 1

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
            self._published[block] = False
        self._holders[block] = 1
        return block

    def publish(self, block: int, block_hash: bytes) -> None:
        """Offers a block whose keys and values are written to later requests."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self._published[block] = True

    def release(self, blocks: Sequence[int]) -> None:
        # Tails go first: a block is of no use once the one before it is evicted.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)
