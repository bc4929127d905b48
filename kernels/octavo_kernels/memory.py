"""Allocates zeroed host memory lazily, on huge pages where Linux has them."""

import contextlib
import mmap

import torch
from torch import Tensor

from octavo_kernels.ops import round_up

_ARENA_BYTES = 256 << 20
_ALIGNMENT = 64  # a cache line


def lazy_zeros(size: int, huge: bool = True) -> Tensor:
    """Returns `size` zero bytes, whose pages use no memory until they are written."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # Linux may be built without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Arena:
    """A bump allocator, so that small allocations share huge pages. It never reuses memory."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._rest):
            self._rest = lazy_zeros(max(size, _ARENA_BYTES))
        taken, self._rest = self._rest[:size], self._rest[round_up(size, _ALIGNMENT) :]
        return taken
