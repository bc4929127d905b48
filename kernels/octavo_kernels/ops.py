"""The ops that models are written over, and the buffers that they work on.

Buffers are sized once and lie on the ops' device. How much of each is live is data, so one
recording serves every batch. No op's result for a row depends on the other rows, on the row count
or on the thread count.
"""

import enum
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

WeightT = TypeVar("WeightT")
CacheT = TypeVar("CacheT")
Replay = Callable[[int], None]  # takes a count that no live count of tokens exceeds

FP8 = torch.float8_e4m3fn
GROUP = 128  # inputs of a linear layer that share a scale


class KernelCheckError(RuntimeError):
    """A kernel did not compile, or its result is not the reference's."""


class Kind(enum.Enum):
    """The least that a buffer of activations must keep. On a CPU all are float32."""

    EXACT = enum.auto()  # float32
    NARROW = enum.auto()  # 16 bits
    OPERAND = enum.auto()  # 16 bits, and FP8 for the FP8 weights that it meets


class Gate(enum.IntEnum):
    """The activation by which the first half of a layer's outputs gates the second half."""

    NONE = 0
    SILU = 1
    GELU = 2  # in its tanh form


@dataclass(frozen=True)
class Rows:
    """Activations. The first `count * repeat` rows are live, and columns past `width` are zero."""

    data: Tensor
    width: int
    count: Tensor  # tokens, an int32 scalar
    repeat: int = 1  # rows for each token
    codes: Tensor | None = None  # `data` in FP8
    scales: Tensor | None = None  # of the codes, [rows, groups]

    @property
    def live(self) -> Tensor:
        return self.data[: int(self.count) * self.repeat, : self.width]

    def edit(self, call: Callable[[Tensor], None], tokens: int | None = None) -> None:
        """Hands `call` the whole rows of so many tokens, by default the live ones, if any."""
        if tokens := int(self.count) if tokens is None else tokens:
            call(self.data[: tokens * self.repeat])


@dataclass(frozen=True)
class Matrix:
    """A row-major weight, [outputs, inputs]."""

    values: Tensor
    scales: Tensor | None = None  # of one-byte values: [outputs], or for FP8 [outputs, groups]


@dataclass(frozen=True)
class Batch:
    """Which sequence and position each row of a step belongs to. All int32."""

    sequences: Tensor  # a scalar
    row_starts: Tensor  # [sequences + 1]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows], block * block_size + offset
    table_starts: Tensor  # [sequences], into `tables`
    tables: Tensor  # each sequence's blocks, end to end
    longest: int  # above every position that it will ever hold
    state_slots: Tensor | None = None  # [sequences], for recurrent layers


@dataclass(frozen=True)
class Routing:
    """Each token's experts, likeliest first. A pair is token * choices + choice."""

    experts: int
    choices: int
    chosen: Tensor  # int32, [pairs]
    weights: Tensor  # float32, [pairs]
    plan: Tensor  # int32: the pairs sorted by expert, in the ops' own layout


@dataclass(frozen=True)
class Sampling:
    """How each row of logits is sampled."""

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
    dtype: torch.dtype  # the ops keep keys and values in as many bits
    scales: Sequence[tuple[float, float]] = ()  # of each layer's FP8 keys and values; else 1

    def scales_of(self, layer: int) -> tuple[float, float]:
        return self.scales[layer] if self.scales and self.dtype == FP8 else (1.0, 1.0)


@dataclass(frozen=True)
class Recurrence:
    """A Mamba-2 layer. Its projected rows hold x, B and C (the channels), gates, and steps."""

    heads: int
    head_dim: int
    state_size: int
    taps: int
    filters: Tensor  # [taps * channels], the oldest input's first. All five are from `vector`
    bias: Tensor  # [channels]
    step_bias: Tensor  # [heads], like the next two
    rates: Tensor  # A, which is negative
    skips: Tensor  # D
    step_limits: tuple[float, float]

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        return self.inner + 2 * self.state_size

    @property
    def slot_floats(self) -> int:
        """Room for the convolution's history and the scan's state, in the ops' own layout."""
        history = (self.taps - 1) * round_up(self.channels, 32)
        return history + self.heads * round_up(self.head_dim, 32) * self.state_size


class Ops(Protocol[WeightT, CacheT]):
    """The kernels of one device. Callers read these attributes, and never branch on `name`."""

    name: str  # for reports
    device: torch.device
    optimized: bool  # False for the torch reference
    batch_invariant: bool  # whether a row's bits are the same in any batch
    compute_dtype: torch.dtype | None  # the only one that they compute in, or None if any will do
    compiles_at_runtime: bool  # if so, each kernel is compiled and checked at start
    graphs: bool  # whether `record` captures CUDA graphs

    def checking(self) -> AbstractContextManager[None]:
        """Compares each kernel that is compiled within with the reference."""

    def record(self, calls: Callable[[], None], most: int) -> Replay:
        """Returns what has the effect of `calls`, which calls only ops, on up to `most` tokens.

        Every count must be 0 while it records.
        """

    def rows(
        self, capacity: int, width: int, count: Tensor, kind: Kind = Kind.EXACT, repeat: int = 1
    ) -> Rows: ...

    def routing(self, capacity: int, experts: int, choices: int) -> Routing: ...

    def vector(self, values: Tensor) -> Tensor:
        """A norm's weight or the rotary frequencies, as the ops read them."""

    def quantize(self, values: Tensor, dtype: torch.dtype) -> Matrix:
        """Rounds to FP8 or int8. A row that is not finite gets a NaN scale."""

    def weight(
        self, matrices: Sequence[Matrix], bias: Tensor | None = None, gated: Gate = Gate.NONE
    ) -> WeightT:
        """One matrix, or one for each expert. If gated, the first half gates the second half."""

    def cache_dtype(self, shape: CacheShape) -> str: ...

    def block_bytes(self, shape: CacheShape) -> int: ...

    def cache(self, shape: CacheShape, blocks: int) -> list[CacheT]:
        """One cache for each layer. On a CPU no page is touched until it is written."""

    def states(self, layer: Recurrence, slots: int) -> Tensor:
        """float32, [slots, slot_floats]. On a CPU no page is touched until it is written."""

    def embed(self, out: Rows, table: WeightT, ids: Tensor, drawn: Tensor) -> None:
        """An id of -1 - i stands for drawn[i], which the host has not seen, or 0 if that failed."""

    def gather(self, out: Rows, x: Rows, index: Tensor) -> None: ...

    def norm(
        self,
        out: Rows,
        residual: Rows,
        delta: Rows | None,
        weight: Tensor,
        eps: float,
        gain: float = 1.0,
    ) -> None:
        """Adds `delta` times `gain` to the residual, and writes the sum's RMS norm."""

    def scale(self, rows: Rows, factor: float, cap: float = 0.0) -> None:
        """In place: x * factor, and then cap * tanh(x / cap) unless the cap is 0."""

    def combine(self, out: Rows, x: Rows, delta: Rows, gate: Gate) -> None:
        """x + delta, and then the gate. With none, `out` may be `x`."""

    def linear(self, out: Rows, x: Rows, weight: WeightT, routing: Routing | None = None) -> None:
        """x @ weight.T + bias, and then activation(gate) * up if the weight is gated.

        With a routing, `out` has a row for each pair, and `x` one for each pair or each token.
        """

    def route(self, routing: Routing, logits: Rows, normalize: bool) -> None:
        """The top of a softmax over the experts, ties to the lower index."""

    def mix(
        self, out: Rows, routed: Rows, routing: Routing, shared: Rows | None, logits: Rows
    ) -> None:
        """Sums a token's weighted pairs, then `shared`, times the sigmoid of any spare logit."""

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
        """Normalises and rotates queries and keys in place, and caches keys and values.

        As many of a head's first dimensions rotate as `angles` is wide.
        """

    def attention(
        self,
        out: Rows,
        qkv: Rows,
        cache: CacheT,
        batch: Batch,
        window: int,
        scale: float | None = None,
        cap: float = 0.0,
    ) -> None:
        """Causal attention over the last `window` cached positions, or all if that is 0.

        Scores are scaled, by default by 1 / sqrt(head_dim), and capped as in `scale`.
        """

    def convolve(
        self, out: Rows, projected: Rows, layer: Recurrence, states: Tensor, batch: Batch
    ) -> None:
        """silu of each channel's causal convolution. Position 0 finds its slot as if zeroed."""

    def scan(
        self,
        out: Rows,
        projected: Rows,
        convolved: Rows,
        layer: Recurrence,
        states: Tensor,
        batch: Batch,
    ) -> None:
        """For each token and head, with step = softplus(step + step_bias) within its limits:

        state = state * exp(step * A) + step * x B^T; out = (state C + D * x) * silu(gate).
        The state is float32 after each token, and position 0 finds its slot as if zeroed.
        """

    def sample(self, out: Tensor, logits: Rows, sampling: Sampling) -> None:
        """One id for each row, or -1 where the logits hold NaN or +infinity."""

    def edit(self, rows: Rows, call: Callable[[Tensor], None]) -> None:
        """Has torch code change the live rows in place. On a GPU it must fit into a CUDA graph.

        It gets whole rows, and perhaps some dead ones: how many depends on the counts alone.
        """


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
