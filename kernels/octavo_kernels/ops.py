"""The ops that models are written over, and the buffers that they work on.

Buffers are sized once. How much of each is live is data, so one recording serves every batch.
No op's result for a row depends on the other rows, on the row count or on the thread count.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

WeightT = TypeVar("WeightT")
CacheT = TypeVar("CacheT")

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Rows:
    """float32 activations, of which the first `count` rows and `width` columns are live."""

    data: Tensor
    width: int
    count: Tensor  # an int32 scalar on the host

    @property
    def live(self) -> Tensor:
        return self.data[: int(self.count), : self.width]


@dataclass(frozen=True)
class Matrix:
    """A row-major weight, [outputs, inputs]. One-byte values have a scale for each output."""

    values: Tensor
    scales: Tensor | None = None


@dataclass(frozen=True)
class Batch:
    """Which sequence and position each row of a step belongs to. All int32, on the host."""

    sequences: Tensor  # a scalar
    row_starts: Tensor  # [sequences + 1]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows], block * block_size + offset
    block_tables: Tensor  # [sequences, blocks]


@dataclass(frozen=True)
class Sampling:
    """How each row of logits is sampled. On the host."""

    temperature: Tensor  # float32; 0 is greedy
    top_p: Tensor  # float32; 1 is off
    top_k: Tensor  # int32; 0 is off
    keys: Tensor  # int64; the only source of randomness


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int
    head_dim: int
    block_size: int
    dtype: torch.dtype  # the model's; the ops keep keys and values in as many bits


class Ops(Protocol[WeightT, CacheT]):
    name: str
    device: torch.device

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that has the effect of `calls`, which may call only ops."""

    def rows(self, capacity: int, width: int, count: Tensor) -> Rows: ...

    def vector(self, values: Tensor) -> Tensor:
        """A norm's weight or the rotary frequencies, as the ops read them."""

    def quantize(self, values: Tensor, dtype: torch.dtype) -> Matrix:
        """Rounds to FP8 or int8. A row that is not finite gets a NaN scale."""

    def weight(self, matrix: Matrix, bias: Tensor | None = None, gated: bool = False) -> WeightT:
        """In a gated matrix, the first half of the outputs gate the second half."""

    def cache_dtype(self, shape: CacheShape) -> str: ...

    def block_bytes(self, shape: CacheShape) -> int: ...

    def cache(self, shape: CacheShape, blocks: int) -> list[CacheT]:
        """One cache for each layer. On a CPU no page is touched until it is written."""

    def embed(self, out: Rows, table: WeightT, ids: Tensor) -> None: ...

    def gather(self, out: Rows, x: Rows, index: Tensor) -> None: ...

    def norm(
        self, out: Rows, residual: Rows, delta: Rows | None, weight: Tensor, eps: float
    ) -> None:
        """Adds `delta` to the residual, and writes the sum's RMS norm."""

    def linear(self, out: Rows, x: Rows, weight: WeightT) -> None:
        """x @ weight.T + bias, and then silu(gate) * up if the weight is gated."""

    def angles(self, out: Rows, positions: Tensor, frequencies: Tensor, amplitude: float) -> None:
        """The cosines, then the sines, of position * frequency."""

    def rotary(
        self,
        qkv: Rows,
        angles: Rows | None,
        head_norms: tuple[Tensor, Tensor] | None,
        eps: float,
        cache: CacheT,
        batch: Batch,
    ) -> None:
        """Normalises and rotates queries and keys in place, and caches keys and values."""

    def attention(self, out: Rows, qkv: Rows, cache: CacheT, batch: Batch, window: int) -> None:
        """Causal attention over the last `window` cached positions, or all if that is 0."""

    def sample(self, out: Tensor, logits: Rows, sampling: Sampling) -> None:
        """One id for each row, or -1 where the logits hold NaN or +infinity."""
