"""A kernel launch as a value, and what a launcher may base its choices on.

Counts are read from memory, so the arguments of a launch hold for every step of its bucket. The
bucket may change the grid and the matmul's token tile. Nothing else depends on the batch.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.ops import FP8, GROUP, Batch, Rows

Pointer: TypeAlias = tl.tensor  # or None
Value: TypeAlias = tl.tensor  # a scalar or a block; from a function, also several

# Or ptxas spills a few registers to fit another program on a multiprocessor.
ALL_REGISTERS = {"maxnreg": 255}


def kernel(function: Callable[..., None]) -> Any:
    """Triton would compile anew for an integer that is 1 or a multiple of 16. This never does."""
    parameters = inspect.signature(function).parameters.values()
    integers = [parameter.name for parameter in parameters if parameter.annotation is int]
    return triton.jit(function, do_not_specialize=integers)


class Launch:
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
        """Equal for launches that run the same machine code."""
        types = tuple(getattr(argument, "dtype", type(argument)) for argument in self.arguments)
        return self.kernel.fn.__name__, types, tuple(self.constants.items())


@dataclass(frozen=True)
class Card:
    generation: int  # the compute capability's major number; 9 is Hopper
    multiprocessors: int
    shared_bytes: int  # that one program may use
    memory_bytes: int

    @classmethod
    def of(cls, device: torch.device) -> "Card":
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
    """The steps of up to `tokens` tokens."""

    tokens: int
    card: Card
    fp8: bool  # whether kernels may use the FP8 type, which sm_80 refuses even in a pointer
    scratch: Callable[[torch.dtype, int], Tensor]  # holds nothing from one op to the next

    def rows(self, rows: Rows) -> int:
        """The most that can be live."""
        return min(self.tokens * rows.repeat, len(rows.data))

    def sequences(self, batch: Batch) -> int:
        """The most that can be live."""
        return min(self.tokens, len(batch.table_starts))

    def passed(self, tensor: Tensor) -> Tensor:
        return tensor.view(torch.uint8) if tensor.dtype == FP8 and not self.fp8 else tensor


def groups_of(rows: Rows) -> int:
    return rows.data.shape[1] // GROUP


def written(rows: Rows) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The three pointers that `blocks.store_groups` takes."""
    return rows.data, rows.codes, rows.scales
