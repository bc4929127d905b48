"""Zeroed host memory that costs nothing until it is touched, on huge pages where Linux has them."""

import contextlib
import mmap

import torch
from torch import Tensor

_ARENA_BYTES = 256 << 20


def untouched(size: int, huge: bool = True) -> Tensor:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Arena:
    """Lays allocations end to end, so that small ones share huge pages."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._rest):
            self._rest = untouched(max(size, _ARENA_BYTES))
        taken, self._rest = self._rest[:size], self._rest[size + -size % 64 :]
        return taken
