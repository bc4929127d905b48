"""A kernel launch as a value, and what a launcher may base its choices on.

Kernels read their row counts from memory, so a launch's arguments hold for every step of its
bucket. The bucket may change the grid and the GEMM's token tile. Nothing else depends on the batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from octavo_kernels.ops import FP8, GROUP, Batch, Rows, ceil_div

# Without this limit, ptxas spills a few registers to fit another program on a multiprocessor.
ALL_REGISTERS = {"maxnreg": 255}


class Launch:
    """A kernel with its grid and arguments. Calling it launches the kernel."""

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object
    ) -> None:
        self.kernel, self.grid, self.arguments = kernel, grid, arguments
        # A compiler left to fuse multiplies and adds may round one row differently in two tiles.
        self.constants = constants | {"enable_fp_fusion": False}

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.constants)

    @property
    def variant(self) -> tuple[object, ...]:
        """A key that is equal for launches that run the same compiled code."""
        types = tuple(getattr(argument, "dtype", type(argument)) for argument in self.arguments)
        return self.kernel.fn.__name__, types, tuple(self.constants.items())


@dataclass(frozen=True)
class GpuSpec:
    """The properties of a GPU that decide tile sizes."""

    generation: int  # the compute capability's major number; 9 is Hopper
    multiprocessors: int
    shared_bytes: int  # the shared memory that one program may use
    memory_bytes: int

    @classmethod
    def of(cls, device: torch.device) -> "GpuSpec":
        if device.type != "cuda":  # the interpreter, where small inputs should reach every path
            return cls(9, 4, 96 << 10, 1 << 34)
        found: Any = torch.cuda.get_device_properties(device)
        return cls(
            found.major,
            found.multi_processor_count,
            found.shared_memory_per_block_optin,
            found.total_memory,
        )


@dataclass(frozen=True)
class Bucket:
    """The steps of up to `tokens` tokens, which all replay one CUDA graph."""

    tokens: int
    gpu: GpuSpec
    fp8: bool  # whether kernels may use the FP8 type, which sm_80 refuses even in a pointer
    scratch: Callable[[torch.dtype, int], Tensor]  # temporary memory, valid for one op

    def rows(self, rows: Rows) -> int:
        """Returns the largest number of live rows that the buffer can have in this bucket."""
        return min(self.tokens * rows.repeat, len(rows.data))

    def grid(self, rows: Rows, items: tl.constexpr) -> tuple[int]:
        """Returns the grid of a kernel whose programs each take `items` 128-column groups."""
        return (ceil_div(self.rows(rows) * groups_of(rows), items.value),)

    def sequences(self, batch: Batch) -> int:
        """Returns the largest number of sequences that the batch can have in this bucket."""
        return min(self.tokens, len(batch.table_starts))

    def pointer_to(self, tensor: Tensor) -> Tensor:
        """Returns the tensor as a kernel's argument: FP8 as uint8 where the type is not allowed."""
        return tensor.view(torch.uint8) if tensor.dtype == FP8 and not self.fp8 else tensor


def groups_of(rows: Rows) -> int:
    """Returns the number of 128-column groups in a padded row."""
    return rows.data.shape[1] // GROUP


def pointers_of(rows: Rows) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the three pointers that `primitives.store_groups` takes."""
    return rows.data, rows.codes, rows.scales
