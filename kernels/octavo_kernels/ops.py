"""The `Ops` interface that models are written over, and the buffers that the ops work on.

Buffers are allocated once, on the ops' device. How many of their rows are in use ("live") is a
number in a tensor, so one recording of a forward pass serves every batch.

The optimised ops are batch invariant: a row's result does not depend on the other rows, on the
number of rows or on the number of threads.
"""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo_kernels.layer_params import ConvParams, DeltaRuleParams, MambaParams, RouterParams
from octavo_kernels.memory import lazy_zeros

WeightT = TypeVar("WeightT")
CacheT = TypeVar("CacheT")
# Runs recorded ops again. Its argument is an upper bound on the step's number of tokens.
Replay = Callable[[int], None]
Integers = NDArray[np.integer]

FP8 = torch.float8_e4m3fn
GROUP = 128  # consecutive inputs of a linear layer that share a quantisation scale
CODE_BITS, CODE_GROUPS = (4, 5, 6, 8), (16, 32, 64, GROUP)  # what a low-bit weight may have
SUPER_BLOCK = 256  # consecutive inputs of a GGUF K-quant, whose groups' scales share a scale


class KernelCheckError(RuntimeError):
    """A kernel did not compile, or its result differs from the reference's."""


class Precision(enum.Enum):
    """The lowest precision that a buffer of activations may have. On a CPU all are float32."""

    FULL = enum.auto()  # float32
    HALF = enum.auto()  # at least 16 bits
    # As HALF, with an FP8 copy for GEMMs with FP8 weights. It has one scale for each token, or for
    # weights with block scales, one for each token and GROUP inputs.
    GEMM_INPUT = enum.auto()
    BLOCK_GEMM_INPUT = enum.auto()


class Gate(enum.IntEnum):
    """How gates multiply values: activation(gates) * values.

    In a gated MLP the gates are the first half of the outputs. Only `MLP_GATES` may be used there.
    """

    NONE = 0  # an MLP has no gate; where gates are given, they have no activation
    SILU = 1
    GELU = 2  # in its tanh form
    CLAMPED_SILU = 3  # gpt-oss's: g * sigmoid(1.702 g) * (v + 1), with g <= 7 and -7 <= v <= 7
    SIGMOID = 4
    RELU = 5


MLP_GATES = Gate.SILU, Gate.GELU, Gate.CLAMPED_SILU


@dataclass(frozen=True)
class Layout:
    """The padding and dtypes of buffers."""

    padding: int = 1  # every width is zero-padded to a multiple of this
    half_dtype: torch.dtype = torch.float32  # of buffers below Precision.FULL
    cache: torch.dtype = torch.float16  # of a 16-bit KV cache
    fp8_operands: bool = False  # whether the inputs of GEMMs keep an FP8 copy


def gpu_layout(fp8_operands: bool) -> Layout:
    """Returns the layout of the Triton kernels, with which the reference rounds as they do."""
    return Layout(GROUP, torch.bfloat16, torch.bfloat16, fp8_operands)


@dataclass(frozen=True)
class Rows:
    """A buffer of activations, [capacity, padded width].

    The first `count * repeat` rows are live, and the columns past `width` are zero.
    """

    data: Tensor
    width: int
    count: Tensor  # int32 scalar: the number of tokens in the step
    repeat: int = 1  # rows for each token: top_k in an MoE layer, else 1
    codes: Tensor | None = None  # `data` in FP8
    scales: Tensor | None = None  # of `codes`, [rows, 1] or [rows, groups]

    @property
    def live(self) -> Tensor:
        """A view of the live rows, without padding. On a GPU, reading `count` waits for it."""
        return self.data[: int(self.count) * self.repeat, : self.width]

    def edit(self, call: Callable[[Tensor], None], tokens: int | None = None) -> None:
        """Passes `call` the padded rows of `tokens` tokens (default: the live ones), if any."""
        if tokens is None:
            tokens = int(self.count)
        if tokens:
            call(self.data[: tokens * self.repeat])

    def columns(self, start: int, size: int, groups: int = 1, stride: int = 0) -> "Columns":
        """Returns groups of `size` columns, such as heads. By default they are adjacent."""
        return Columns(self, start, size, groups, stride or size)

    def whole(self) -> "Columns":
        """Returns all columns, with a group for each of a token's rows."""
        return Columns(self, 0, self.width, self.repeat, self.data.shape[1])


@dataclass(frozen=True)
class Columns:
    """A strided view of a buffer: for each token, `groups` runs of `size` columns."""

    rows: Rows
    start: int
    size: int
    groups: int
    stride: int  # from one group's start to the next one's

    def __post_init__(self) -> None:
        if self.start + (self.groups - 1) * self.stride + self.size > self.token_stride:
            raise ValueError("the columns do not fit their buffer")

    @property
    def token_stride(self) -> int:
        return self.rows.repeat * self.rows.data.shape[1]

    @property
    def live(self) -> Tensor:
        """A view of the live tokens' values, [tokens, groups, size]."""
        tokens = self.rows.data.view(-1, self.token_stride)[: int(self.rows.count)]
        return tokens[:, self.start :].unfold(1, self.size, self.stride)[:, : self.groups]


class QueryScaling(NamedTuple):
    """Llama 4's scaling of a query by its position: 1 + beta * log(1 + position // period)."""

    beta: float
    period: int


class Coding(NamedTuple):
    """The form of a low-bit weight: signed codes of so many bits, in groups that share a scale.

    A weight is its code's level times its group's scale, plus the group's offset if there is one.
    """

    bits: int  # one of `CODE_BITS`
    group: int  # consecutive inputs; one of `CODE_GROUPS`
    table: tuple[float, ...] | None = (
        None  # the levels of codes -8 to 7, if not the codes themselves
    )


@dataclass(frozen=True)
class Matrix:
    """A row-major weight, [outputs, inputs], before `Ops.weight` packs it.

    With a `coding` it is a low-bit weight, whose values are int8 codes. Its inputs are then a
    multiple of the smallest group.
    """

    values: Tensor
    # float32. For int8 and FP8: [outputs]. For FP8 in blocks, and for low-bit: [outputs, groups].
    scales: Tensor | None = None
    coding: Coding | None = None
    offsets: Tensor | None = None  # of a low-bit weight with no table, shaped like its scales
    order: Tensor | None = None  # of a low-bit weight: the input that each column multiplies
    # Of a K-quant: each super-block's scale and minimum, as float16 [outputs, super-blocks, 2]. A
    # group's scale is an int8 multiple of the first. Its minimum (the weight of its lowest code) is
    # one of the second. With them, the CPU's kernels hold `scales` and `offsets` exactly, in bytes.
    super_scales: Tensor | None = None
    # W8A8: whether the CPU's kernels may round this matrix's inputs to int8, as they do those of a
    # low-bit weight. It has an effect only on int8 values with one scale for each output.
    int8_inputs: bool = False


@dataclass(frozen=True)
class AttentionShape:
    """What decides how an attention layer's work is divided. Such layers share a work list."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int  # in tokens; 0 for full attention


class AttentionPlanner(Protocol):
    """Divides a step's attention among a GPU's programs. It runs on the host, before each step."""

    @property
    def size(self) -> int:
        """The greatest length of a work list."""

    def plan(
        self,
        row_starts: Integers,
        positions: Integers,
        table_starts: Integers,
        *,
        ends: Integers | None = None,
    ) -> Integers:
        """Returns the work list, given the live parts of these arrays of the step's `Batch`."""


@dataclass(frozen=True)
class Batch:
    """A step's attention metadata: each row's sequence, position and KV slot. All int32."""

    sequences: Tensor  # a scalar: the number of sequences
    row_starts: Tensor  # [sequences + 1], each sequence's first row (vLLM's query_start_loc)
    positions: Tensor  # [rows]
    slots: Tensor  # [rows], the slot mapping: block * block_size + offset
    table_starts: Tensor  # [sequences], into `tables`
    tables: Tensor  # the sequences' block tables, concatenated
    max_model_len: int  # every position, in every step, is below this
    # For the recurrent ops. A sequence starts from the state in its slot, or at position 0 from
    # zeros. The state after each row goes to the slot that `state_stores` names, or nowhere for -1.
    # A sequence may store to the slot that it starts from, but to none that another one uses.
    state_slots: Tensor | None = None  # [sequences]
    state_stores: Tensor | None = None  # [rows]
    # From `Ops.attention_planner`, if the ops have one.
    work_lists: Mapping[AttentionShape, Tensor] = field(default_factory=dict)
    # [rows]: the position after the last key that each row sees, if attention is not only causal.
    # It is above the row's own position, never falls along a sequence, and stays within the step.
    ends: Tensor | None = None


@dataclass(frozen=True)
class Routing:
    """The experts that an MoE router chose for each token, best first.

    The (token, expert) pairs are numbered token * top_k + rank.
    """

    experts: int
    top_k: int
    expert_ids: Tensor  # int32, [pairs]
    weights: Tensor  # float32, [pairs]
    sorted_pairs: Tensor  # int32: the pairs sorted by expert, in the ops' own layout


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters of each row of logits."""

    temperature: Tensor  # float32; 0 is greedy
    top_p: Tensor  # float32; 1 is off
    top_k: Tensor  # int32; 0 is off
    keys: Tensor  # int64; the only source of randomness


@dataclass(frozen=True)
class CacheShape:
    """The sizes and dtype of a paged KV cache. `heads` counts KV heads."""

    layers: int
    heads: int
    head_dim: int
    block_size: int
    dtype: torch.dtype  # only its size is binding: the ops pick their own format of that size
    scales: Sequence[tuple[float, float]] = ()  # each layer's FP8 (key, value) scales, if any
    # For latent attention (MLA): no values are stored, and a key's last so many dimensions are its
    # value. 0 for any other attention.
    latent: int = 0

    @property
    def parts(self) -> int:
        """How many vectors a token has for each head: its key, and perhaps its value."""
        return 1 if self.latent else 2

    def scales_of(self, layer: int) -> tuple[float, float]:
        """Returns one layer's key and value scales. They are 1 unless the cache is FP8."""
        return self.scales[layer] if self.scales and self.dtype == FP8 else (1.0, 1.0)


class Ops(Protocol[WeightT, CacheT]):
    """The kernels of one device: methods that allocate buffers, and ops that write into them.

    Whatever differs between devices is an attribute or a method here. Callers never branch on
    `name`. `ReferenceOps` is the exact definition of each op. The few methods with a body
    here are defaults, which the implementations inherit.
    """

    name: str  # for logs and reports only
    device: torch.device
    layout: Layout
    optimized: bool  # False for the torch reference
    batch_invariant: bool  # whether a row's result is bit-identical in any batch
    compute_dtype: torch.dtype | None = None  # the only dtype that they support, or None for any
    compiles_at_runtime: bool = False  # if so, each kernel is compiled and checked at start
    graphs: bool = False  # whether `record` captures CUDA graphs

    def checking(self) -> AbstractContextManager[None]:
        """Returns a context in which each newly compiled kernel is compared with the reference."""
        return nullcontext()

    def record(self, calls: Callable[[], None], max_tokens: int) -> Replay:
        """Records the ops that `calls` runs, and returns a function that replays them.

        `calls` may call only ops, on at most `max_tokens` tokens. Every buffer's count must be 0
        during the recording. On a GPU the result is a CUDA graph for each bucket of tokens.
        """
        return lambda tokens: calls()

    def attention_planner(
        self, shape: AttentionShape, max_tokens: int, max_sequences: int, max_model_len: int
    ) -> AttentionPlanner | None:
        """Returns what writes `Batch.work_lists[shape]`, or None if `attention` reads no list."""
        return None

    def rows(
        self,
        capacity: int,
        width: int,
        count: Tensor,
        precision: Precision = Precision.FULL,
        repeat: int = 1,
    ) -> Rows:
        """Allocates activations for `capacity` tokens, of which `count` says how many are live."""
        rows, stride = capacity * repeat, round_up(width, self.layout.padding)
        dtype = torch.float32 if precision is Precision.FULL else self.layout.half_dtype
        data = self._zeros(dtype, rows, stride)
        if precision in (Precision.FULL, Precision.HALF) or not self.layout.fp8_operands:
            return Rows(data, width, count, repeat)
        groups = 1 if precision is Precision.GEMM_INPUT else stride // GROUP
        scales = self._zeros(torch.float32, rows, groups)
        return Rows(data, width, count, repeat, self._zeros(FP8, rows, stride), scales)

    def routing(self, capacity: int, experts: int, top_k: int) -> Routing:
        """Allocates an MoE routing for `capacity` tokens.

        By default, `sorted_pairs` holds experts + 1 offsets, and then the pairs.
        """
        pairs = capacity * top_k
        expert_ids, weights = self._zeros(torch.int32, pairs), self._zeros(torch.float32, pairs)
        sorted_pairs = self._zeros(torch.int32, experts + 1 + pairs)
        return Routing(experts, top_k, expert_ids, weights, sorted_pairs)

    def vector(self, values: Tensor) -> Tensor:
        """Copies a 1-D parameter, such as an RMSNorm weight, into the form that the ops read."""

    def quantize(self, values: Tensor, target: torch.dtype | Coding) -> Matrix:
        """Quantises a weight to FP8, int8 or integer codes. What is not finite gets a NaN scale."""

    def weight(
        self, matrices: Sequence[Matrix], bias: Tensor | None = None, gated: Gate = Gate.NONE
    ) -> WeightT:
        """Packs one matrix, or one for each expert, for `linear` or `embed`.

        A gated matrix has the gate projection in its first half and the up projection in its
        second. `bias` is [outputs], or [experts, outputs].
        """

    def packed_bytes(self, matrix: Matrix) -> int:
        """Returns the memory that `weight` takes for a matrix, without padding."""
        values = matrix.values
        scales = sum(each.numel() for each in (matrix.scales, matrix.offsets) if each is not None)
        if not matrix.coding:
            return values.nbytes + 4 * scales
        return values.numel() * matrix.coding.bits // 8 + 2 * scales + 4 * len(values)

    def cache_dtype(self, shape: CacheShape) -> str:
        """Names the format in which these ops store such a KV cache."""

    def block_bytes(self, shape: CacheShape) -> int:
        """Returns the size of one KV block, over all layers."""

    def cache(self, shape: CacheShape, blocks: int) -> list[CacheT]:
        """Allocates a paged KV cache for each layer. On a CPU, memory is committed on first use."""

    def states(self, slot_floats: int, slots: int) -> Tensor:
        """Allocates recurrent states, float32 [slots, slot_floats]. Lazily, on a CPU.

        An op takes the range of columns that holds its own state.
        """

    def embed(self, out: Rows, table: WeightT, ids: Tensor, sampled: Tensor) -> None:
        """Looks up the embedding of each token id.

        An id of -1 - i means sampled[i]: a token of the previous step that the host has not read
        yet. If sampling it failed, token 0 is used.
        """

    def gather(self, out: Rows, x: Rows, index: Tensor) -> None:
        """Copies rows: out[i] = x[index[i]]."""

    def rms_norm(
        self,
        out: Rows,
        residual: Rows,
        delta: Rows | None,
        weight: Tensor,
        eps: float,
        gain: float = 1.0,
    ) -> None:
        """Fused add and RMSNorm: residual += delta * gain, then out = RMSNorm(residual)."""

    def scale(self, rows: Rows, factor: float, cap: float = 0.0) -> None:
        """In place: multiplies by `factor`, then soft-caps to cap * tanh(x / cap) if cap > 0."""

    def add_and_gate(self, out: Rows, x: Rows, delta: Rows, gate: Gate) -> None:
        """Computes x + delta, then applies the gate. With Gate.NONE, `out` may be `x`."""

    def norm_and_gate(
        self,
        out: Columns,
        x: Columns,
        weight: Tensor | None = None,
        eps: float = 0.0,
        gates: Columns | None = None,
        gate: Gate = Gate.NONE,
    ) -> None:
        """Applies an RMSNorm to each group of `x` if there is a `weight`, and then any `gates`.

        `weight` is [groups * size]. All views have the same sizes, and `out` may be one of the
        others.
        """

    def copy(self, out: Columns, x: Columns) -> None:
        """Copies columns."""
        self.norm_and_gate(out, x)

    def linear(self, out: Rows, x: Rows, weight: WeightT, routing: Routing | None = None) -> None:
        """The GEMM: x @ weight.T + bias, and then activation(gate) * up if the weight is gated.

        With a routing it is a grouped GEMM over the experts. `out` then has a row for each (token,
        expert) pair, and `x` has one for each pair or for each token.
        """

    def moe_route(self, routing: Routing, logits: Rows, router: RouterParams) -> None:
        """Picks each token's top-k experts and their weights. Ties go to the lower id."""

    def moe_sum(
        self, out: Rows, routed: Rows, routing: Routing, shared: Rows | None, logits: Rows
    ) -> None:
        """Sums each token's expert outputs by their weights, then adds the shared expert's.

        If `logits` has a column after the experts', its sigmoid gates the shared expert.
        """

    def rope_cos_sin(
        self, out: Rows, positions: Tensor, frequencies: Tensor, amplitude: float
    ) -> None:
        """Writes RoPE's cosines, then its sines, of position * frequency, times `amplitude`."""

    def rotary(
        self,
        qkv: Rows,
        cos_sin: Rows | None,
        head_norms: tuple[Tensor, Tensor] | None,
        eps: float,
        cache: CacheT,
        batch: Batch | None,
        query_scaling: QueryScaling | None = None,
    ) -> None:
        """Applies QK-norm and RoPE to queries and keys in place, and writes the KV cache.

        `head_norms` holds the RMSNorm weights of the queries and of the keys. The first
        `cos_sin.width` dimensions of each head are rotated. Either step is skipped if its argument
        is None. For a latent cache, `qkv` has no values.

        A layer that reads another layer's cache gives no `batch`. Its `qkv` holds only queries.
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
        sinks: Tensor | None = None,
    ) -> None:
        """Causal paged attention, over a sliding window of `window` positions, or all if 0.

        Scores are multiplied by `scale`, by default 1 / sqrt(head_dim), and soft-capped at `cap`
        unless that is 0. `rotary` must have written this step's keys and values. `sinks` has
        one more score for each head, which joins the softmax and has no value.

        With `batch.ends`, a row also sees later keys, as the tokens of an image may.
        The blocks before a window may have been freed, so no result depends on them.
        """

    def causal_conv1d(
        self, out: Rows, x: Rows, layer: ConvParams, states: Tensor, batch: Batch
    ) -> None:
        """A causal conv1d of the first columns of `x`. Its state is the last inputs."""

    def selective_scan(
        self,
        out: Rows,
        projected: Rows,
        convolved: Rows,
        layer: MambaParams,
        states: Tensor,
        batch: Batch,
    ) -> None:
        """Mamba-2's selective scan, with its gate.

        `convolved` holds x, B and C. `projected` has as many columns, then the gates, then each
        head's dt. For each token and head, with dt = softplus(dt + dt_bias) clamped to dt_limits:

            state = state * exp(dt * A) + dt * x B^T
            out = (state C + D * x) * silu(gate)

        The state is float32 after each token.
        """

    def gated_delta_rule(
        self,
        out: Rows,
        qkv: Rows,
        rates: Rows,
        layer: DeltaRuleParams,
        states: Tensor,
        batch: Batch,
    ) -> None:
        """The recurrence of a gated delta net.

        `rates` holds each head's b, then each head's a. Queries and keys are scaled to an L2 norm
        of 1. For each token and head:

            state = state * exp(A * softplus(a + dt_bias))
            state = state + sigmoid(b) * (v - state k) k^T
            out = state q / sqrt(key_dim)

        The state is float32 after each token.
        """

    def sample(self, out: Tensor, logits: Rows, sampling: Sampling) -> None:
        """Samples a token id from each row, or gives -1 where it holds NaN or +infinity."""

    def edit(self, rows: Rows, call: Callable[[Tensor], None]) -> None:
        """Runs torch code, such as an all-reduce, that changes the live rows in place.

        `call` gets padded rows, and perhaps some that are not live; how many depends only on the
        counts. On a GPU it must be possible to capture it in a CUDA graph.
        """
        rows.edit(call)

    def _zeros(self, dtype: torch.dtype, *shape: int, huge: bool = False) -> Tensor:
        """Allocates zeros on the device. On a CPU they use no memory until they are written.

        Leave `huge` off for a buffer that is mostly unused, since a huge page is committed whole.
        """
        size = math.prod(shape) * dtype.itemsize
        if self.device.type == "cpu":
            return lazy_zeros(size, huge).view(dtype).view(shape)
        return torch.zeros(size, dtype=torch.uint8, device=self.device).view(dtype).view(shape)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
