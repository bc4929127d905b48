"""Allocates zeroed host memory lazily, on huge pages where Linux has them."""

import contextlib
import mmap

import torch
from torch import Tensor


def lazy_zeros(size: int, huge: bool = True) -> Tensor:
    """Returns `size` zero bytes, whose pages use no memory until they are written."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # Linux may be built without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
