"""Implements the ops with the C++ kernels. The headers in kernels/csrc give each layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from octavo_kernels import _native, numa
from octavo_kernels.layer_params import ConvParams, DeltaRuleParams, MambaParams, RouterParams
from octavo_kernels.low_bit import HalfScales, input_orders, scale_multipliers
from octavo_kernels.memory import lazy_zeros
from octavo_kernels.ops import (
    CODE_BITS,
    CODE_GROUPS,
    FP8,
    SUPER_BLOCK,
    Batch,
    CacheShape,
    Coding,
    Columns,
    Gate,
    Layout,
    Matrix,
    Ops,
    QueryScaling,
    Replay,
    Routing,
    Rows,
    Sampling,
    ceil_div,
    round_up,
)

_FORMATS = {
    FP8: _native.Format.fp8,
    torch.int8: _native.Format.int8,
    torch.bfloat16: _native.Format.bfloat16,
    torch.float16: _native.Format.float16,
    torch.float32: _native.Format.float32,
}
_CACHE_FORMATS = {  # by the bytes of an element
    1: _native.CacheFormat.fp8,
    2: _native.CacheFormat.int16,
    4: _native.CacheFormat.float32,
}
_GATES = [_native.Gate[gate.name.lower()] for gate in Gate]
_DENSE = _native.Routing(0, 0, 0, 0, 0, 0)  # the routing of a layer that has no experts
_NO_COLUMNS, _NO_BATCH = _native.Columns(*[0] * 6), _native.Batch(*[0] * 9)
_NOT_LOW_BIT = _native.LowBit(0, 0, False, False, 0, 0, 0)
_PER_CHANNEL = Coding(8, 0)  # W8A8 runs as a low-bit weight with no groups
# Bits, group, offsets and table of Q4_K, Q5_K, Q6_K and IQ4_XS, which may have super-blocks.
# low_bit.h's `with_kind` has a kernel for each.
_K_QUANTS = (4, 32, True, False), (5, 32, True, False), (6, 16, False, False), (4, 32, False, True)
_ARENA_BYTES = 256 << 20
_ALIGNMENT = 64  # a cache line
_PARTIAL_FLOATS = 16 << 20  # for attention that is split over threads; only the used part is backed


@dataclass(frozen=True)
class LowBit:
    """What a weight in the layout of kernels/csrc/low_bit.h has besides."""

    coding: Coding
    has_offsets: bool
    has_super_blocks: bool
    table: Tensor | None
    order: Tensor | None
    max_squares: Tensor  # a tensor, so that new weights can be copied over these


@dataclass(frozen=True)
class Weight:
    """A weight in the packed layout of kernels/csrc/weights.h."""

    data: Tensor
    scales: Tensor | None
    bias: Tensor | None
    dtype: torch.dtype
    outputs: int
    inputs: int
    gated: Gate
    grouped: bool
    low_bit: LowBit | None = None

    def kernel(self, name: str) -> str:
        """Returns the name of the kernel that does `name` for this kind of weight."""
        return f"low_bit_{name}" if self.low_bit else name


@dataclass(frozen=True)
class Cache:
    """One layer's KV cache, in the paged layout of kernels/csrc/kv_cache.h."""

    data: Tensor  # [blocks, bytes]
    shape: CacheShape
    scales: tuple[float, float]


@dataclass(frozen=True)
class _States:
    """Marks an argument as recurrent states, of which an op needs `floats` in each slot."""

    data: Tensor
    floats: int


class _Arena:
    """A bump allocator, so that small allocations share huge pages. It never reuses memory."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._rest):
            self._rest = lazy_zeros(max(size, _ARENA_BYTES))
        taken, self._rest = self._rest[:size], self._rest[round_up(size, _ALIGNMENT) :]
        return taken


class _Program:
    """A recorded list of kernel calls. It keeps alive the tensors whose addresses they hold."""

    def __init__(self, executor: _native.Executor) -> None:
        self._executor = executor
        self._native: _native.Program | None = None  # the calls since the last Python one
        self._calls: list[Callable[[], None]] = []
        self._arguments: list[object] = []

    def add(self, kernel: str, *arguments: object) -> None:
        """Appends a kernel call. Consecutive ones run as one native call, without the GIL."""
        if self._native is None:
            self._native = _native.Program(self._executor)
            self._calls.append(self._native.run)
        self._arguments += arguments
        getattr(self._native, kernel)(*map(_lower, arguments))

    def add_python(self, call: Callable[[], None]) -> None:
        """Appends a Python call, which runs between the kernels before and after it."""
        self._native = None
        self._calls.append(call)

    def run(self) -> None:
        for call in self._calls:
            call()


class CpuOps(Ops[Weight, Cache]):
    """The `Ops` of a CPU, on the instruction set `name` and a pool of `threads` threads.

    The kernels take bare addresses, so each method checks its shapes first.
    """

    device = torch.device("cpu")
    layout = Layout(padding=_native.PADDING)
    optimized = batch_invariant = True

    def __init__(self, name: str, threads: int) -> None:
        self.name, self._threads = name, threads
        self._executor = _native.Executor(name, numa.cpus_of_threads(threads))
        self._recording: _Program | None = None
        self._arena = _Arena()
        self._staged = torch.empty(0, dtype=torch.uint8)
        self._partials = lazy_zeros(4 * _PARTIAL_FLOATS, huge=False)

    def record(self, calls: Callable[[], None], max_tokens: int) -> Replay:
        self._recording = program = _Program(self._executor)
        try:
            calls()
        finally:
            self._recording = None
        return lambda tokens: program.run()

    def routing(self, capacity: int, experts: int, top_k: int) -> Routing:
        """Allocates a routing. `sorted_pairs` has room after the pairs for the list of blocks."""
        sorted_pairs = self._zeros(torch.int32, 4 * capacity * top_k + 1)
        return replace(super().routing(capacity, experts, top_k), sorted_pairs=sorted_pairs)

    def vector(self, values: Tensor) -> Tensor:
        # The extra padding is for the weights of conv1d and of groups' norms, which
        # are loaded from any offset.
        padded = self._floats(round_up(len(values), _native.PADDING) + _native.PADDING)
        padded[: len(values)] = values
        return padded

    def quantize(self, values: Tensor, target: torch.dtype | Coding) -> Matrix:
        coding, dtype = (target, torch.int8) if isinstance(target, Coding) else (None, target)
        groups = [ceil_div(values.shape[1], coding.group)] if coding else []
        codes, scales = torch.empty(values.shape, dtype=dtype), torch.empty(len(values), *groups)
        formats, sizes = (_FORMATS[values.dtype], _FORMATS[dtype]), coding[:2] if coding else (0, 0)
        self._call("quantize", *formats, values.contiguous(), codes, scales, *values.shape, *sizes)
        return Matrix(codes, scales, coding)

    def weight(
        self, matrices: Sequence[Matrix], bias: Tensor | None = None, gated: Gate = Gate.NONE
    ) -> Weight:
        _require(len(set(map(_layout_of, matrices))) == 1, "experts are alike")
        if coding := _coding_of(matrices[0]):
            return self._low_bit_weight(matrices, coding, bias, gated)
        values, scales = matrices[0].values, matrices[0].scales
        outputs, inputs = values.shape
        padded_outputs = len(matrices) * round_up(outputs, 2 * self._executor.lanes)
        groups = 0 if scales is None else scales.numel() // outputs
        _require(bool(groups) == (values.itemsize == 1), "scales go with bytes")
        _require(groups < 2 or values.dtype == FP8, "only FP8 has scales for groups")
        _require(groups < 2 or groups == ceil_div(inputs, _native.GROUP), "a scale for each group")
        weight = Weight(
            self._arena.take(padded_outputs * round_up(inputs, _native.PADDING) * values.itemsize),
            self._floats(padded_outputs * groups) if groups else None,
            None if bias is None else self._floats(padded_outputs),
            values.dtype,
            outputs,
            inputs,
            gated,
            groups > 1,
        )
        biases = None if bias is None else bias.float().expand(len(matrices), outputs)
        for expert, matrix in enumerate(matrices):
            scales = None if matrix.scales is None else matrix.scales.contiguous()
            own_bias = None if biases is None else biases[expert].contiguous()
            parts = matrix.values.contiguous(), scales, own_bias
            self._call("pack", weight, expert, *parts, None, None, None)
        return weight

    def packed_bytes(self, matrix: Matrix) -> int:
        if not matrix.coding:
            return super().packed_bytes(matrix)
        return len(matrix.values) * (_low_bit_row_bytes(matrix, matrix.values.shape[1]) + 4)

    def cache_dtype(self, shape: CacheShape) -> str:
        return _CACHE_FORMATS[shape.dtype.itemsize].name

    def block_bytes(self, shape: CacheShape) -> int:
        dims, size = round_up(shape.head_dim, _native.PADDING), shape.dtype.itemsize
        scale_bytes = 0 if size == 4 else 4  # only FP8 and int16 have a scale for each token
        token = shape.parts * (size * dims + scale_bytes)
        return shape.layers * shape.heads * shape.block_size * token

    def cache(self, shape: CacheShape, blocks: int) -> list[Cache]:
        _require(shape.block_size % _native.PAGE_SLOTS == 0, "a block is whole pages")
        data = lazy_zeros(blocks * self.block_bytes(shape)).view(blocks, shape.layers, -1)
        return [Cache(layer, shape, shape.scales_of(i)) for i, layer in enumerate(data.unbind(1))]

    def states(self, slot_floats: int, slots: int) -> Tensor:
        return self._zeros(torch.float32, slots, slot_floats, huge=True)

    def embed(self, out: Rows, table: Weight, ids: Tensor, sampled: Tensor) -> None:
        _require(out.width == table.inputs, "an embedding is as wide as its table")
        _require(not table.low_bit or table.low_bit.order is None, "a table's inputs are in order")
        self._call(table.kernel("embed"), out, table, ids, sampled)

    def gather(self, out: Rows, x: Rows, index: Tensor) -> None:
        _require(out.width == x.width, "gathered rows keep their width")
        self._call("gather", out, x, index)

    def rms_norm(
        self,
        out: Rows,
        residual: Rows,
        delta: Rows | None,
        weight: Tensor,
        eps: float,
        gain: float = 1.0,
    ) -> None:
        _require(out.width == residual.width == (delta or out).width, "a norm keeps its width")
        self._call("rms_norm", out, residual, delta and delta.data, weight, eps, gain)

    def scale(self, rows: Rows, factor: float, cap: float = 0.0) -> None:
        self._call("scale", rows, factor, cap)

    def add_and_gate(self, out: Rows, x: Rows, delta: Rows, gate: Gate) -> None:
        _require(out.width * (2 if gate else 1) == x.width == delta.width, "a sum keeps its width")
        self._call("add_and_gate", out, x, delta, _GATES[gate])

    def norm_and_gate(
        self,
        out: Columns,
        x: Columns,
        weight: Tensor | None = None,
        eps: float = 0.0,
        gates: Columns | None = None,
        gate: Gate = Gate.NONE,
    ) -> None:
        sizes = {(each.groups, each.size) for each in (out, x, gates or x)}
        _require(len(sizes) == 1, "all columns have the same groups")
        _require(weight is None or len(weight) >= x.groups * x.size, "a weight for each column")
        self._call("norm_and_gate", out, x, weight, eps, gates or _NO_COLUMNS, _GATES[gate])

    def linear(self, out: Rows, x: Rows, weight: Weight, routing: Routing | None = None) -> None:
        outputs = out.width * (2 if weight.gated else 1)
        _require((outputs, x.width) == (weight.outputs, weight.inputs), "the weight fits its rows")
        _require(out.repeat == (routing.top_k if routing else 1), "a row for each pair")
        size = 4 * len(out.data) * round_up(x.width, _native.GROUP)
        if size > len(self._staged):
            self._staged = lazy_zeros(size)
        routes, pairs_per_row = routing or _DENSE, out.repeat // x.repeat
        for kernel in map(weight.kernel, ("gemm_input", "gemm")):
            self._call(kernel, out, x, weight, self._staged, routes, pairs_per_row, self._threads)

    def moe_route(self, routing: Routing, logits: Rows, router: RouterParams) -> None:
        _require(routing.top_k <= routing.experts <= logits.width, "a logit for each expert")
        eligible = routing.experts // router.groups * router.top_groups
        _require(routing.top_k <= eligible, "the top groups have enough experts")
        scoring = router.normalize, router.sigmoid, router.bias, router.scales
        for kernel in ("moe_top_k", "moe_sort"):
            self._call(
                kernel, routing, logits, *scoring, router.groups, router.top_groups, router.eps
            )

    def moe_sum(
        self, out: Rows, routed: Rows, routing: Routing, shared: Rows | None, logits: Rows
    ) -> None:
        _require(out.width == routed.width == (shared or out).width, "a mix keeps its width")
        self._call("moe_sum", out, routed, routing, shared and shared.data, logits)

    def rope_cos_sin(
        self, out: Rows, positions: Tensor, frequencies: Tensor, amplitude: float
    ) -> None:
        self._call("rope_cos_sin", out, positions, frequencies, amplitude)

    def rotary(
        self,
        qkv: Rows,
        cos_sin: Rows | None,
        head_norms: tuple[Tensor, Tensor] | None,
        eps: float,
        cache: Cache,
        batch: Batch | None,
        query_scaling: QueryScaling | None = None,
    ) -> None:
        table: tuple[object, ...] = None, 0, 0
        if cos_sin:
            _require(cos_sin.width <= cache.shape.head_dim, "no more than a head rotates")
            table = cos_sin.data, cos_sin.data.stride(0), cos_sin.width // 2
        norms, scaling = head_norms or (None, None), query_scaling or (0, 1)
        self._call("rotary", qkv, *table, *norms, eps, cache, batch or _NO_BATCH, *scaling)

    def attention(
        self,
        out: Rows,
        qkv: Rows,
        cache: Cache,
        batch: Batch,
        window: int,
        scale: float | None = None,
        cap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> None:
        scale = scale or cache.shape.head_dim**-0.5
        splitting = self._threads, self._partials, _PARTIAL_FLOATS
        for kernel in ("attention", "merge_spans"):
            self._call(kernel, out, qkv, cache, batch, window, scale, cap, sinks, *splitting)

    def causal_conv1d(
        self, out: Rows, x: Rows, layer: ConvParams, states: Tensor, batch: Batch
    ) -> None:
        _require(out.width == layer.channels <= x.width, "an input and an output for each channel")
        filters = layer.taps, layer.weight, layer.bias, layer.silu
        self._call("causal_conv1d", out, x, _States(states, layer.state_floats), batch, *filters)

    def selective_scan(
        self,
        out: Rows,
        projected: Rows,
        convolved: Rows,
        layer: MambaParams,
        states: Tensor,
        batch: Batch,
    ) -> None:
        widths = layer.inner, layer.channels + layer.inner + layer.heads, layer.channels
        _require((out.width, projected.width, convolved.width) == widths, "the layer fits")
        buffers = out, projected, convolved, _States(states, layer.state_floats), batch
        sizes = layer.heads, layer.head_dim, layer.state_size, layer.groups
        vectors = layer.dt_bias, layer.A, layer.D
        self._call("selective_scan", *buffers, *sizes, *vectors, *layer.dt_limits)

    def gated_delta_rule(
        self,
        out: Rows,
        qkv: Rows,
        rates: Rows,
        layer: DeltaRuleParams,
        states: Tensor,
        batch: Batch,
    ) -> None:
        widths = layer.inner, layer.channels, 2 * layer.heads
        _require((out.width, qkv.width, rates.width) == widths, "the layer fits")
        buffers = out, qkv, rates, _States(states, layer.state_floats), batch
        sizes = layer.key_heads, layer.heads, layer.key_dim, layer.value_dim
        self._call("gated_delta_rule", *buffers, *sizes, layer.dt_bias, layer.A)

    def sample(self, out: Tensor, logits: Rows, sampling: Sampling) -> None:
        settings = sampling.temperature, sampling.top_p, sampling.top_k, sampling.keys
        self._call("sample", out, logits, *settings)

    def edit(self, rows: Rows, call: Callable[[Tensor], None]) -> None:
        if self._recording:
            self._recording.add_python(lambda: rows.edit(call))
        else:
            rows.edit(call)

    def _low_bit_weight(
        self, matrices: Sequence[Matrix], coding: Coding, bias: Tensor | None, gated: Gate
    ) -> Weight:
        first, (bits, group, levels) = matrices[0], coding
        outputs, inputs = first.values.shape
        shapes = {each.shape for each in (first.scales, first.offsets) if each is not None}
        is_known = bits in CODE_BITS and group in CODE_GROUPS
        _require(is_known or not first.coding, "the kernels have this coding")
        _require(first.values.dtype == torch.int8 and not inputs % CODE_GROUPS[0], "whole units")
        shape = (outputs, ceil_div(inputs, group)) if group else (outputs,)
        _require(shapes == {shape}, "a scale for each group")
        _require(not levels or (len(levels), bits, first.offsets) == (16, 4, None), "a plain table")
        rows = len(matrices) * round_up(outputs, 2 * self._executor.lanes)
        padded, has_offsets = round_up(inputs, _native.PADDING), first.offsets is not None
        has_super_blocks = first.super_scales is not None
        if (supers := first.super_scales) is not None:
            _require((bits, group, has_offsets, bool(levels)) in _K_QUANTS, "a K-quant's coding")
            _require(supers.shape == (outputs, inputs / SUPER_BLOCK, 2), "whole super-blocks")
        table, level_size = _byte_table(levels) if levels else (None, 1.0)
        order, max_squares = input_orders(matrices, padded), torch.zeros(1, dtype=torch.int32)
        low_bit = LowBit(coding, has_offsets, has_super_blocks, table, order, max_squares)
        memory = self._arena.take(rows * _low_bit_row_bytes(first, padded)), self._floats(rows)
        own_bias = None if bias is None else self._floats(rows)
        weight = Weight(*memory, own_bias, torch.int8, outputs, inputs, gated, False, low_bit)
        biases = None if bias is None else bias.float().expand(len(matrices), outputs)
        for expert, matrix in enumerate(matrices):
            row_scales, *headers = _low_bit_scales(matrix)
            vectors = (
                row_scales * level_size,
                None if biases is None else biases[expert].contiguous(),
            )
            self._call(
                "low_bit_pack", weight, expert, matrix.values.contiguous(), *vectors, *headers
            )
        return weight

    def _floats(self, count: int) -> Tensor:
        return self._arena.take(4 * count).view(torch.float32)

    def _call(self, kernel: str, *arguments: object) -> None:
        """Appends a kernel call to the recording, or runs it at once if there is none."""
        program = self._recording or _Program(self._executor)
        program.add(kernel, *arguments)
        if program is not self._recording:
            program.run()


def _lower(value: object) -> Any:
    """Converts an argument to what the extension takes: tensors become addresses."""
    match value:
        case None:
            return 0
        case Tensor():
            return value.data_ptr()
        case Rows(data, width, count):
            return _native.Rows(data.data_ptr(), width, data.stride(0), count.data_ptr())
        case Columns(rows, start, size, groups, stride):
            first, view = rows.data[0, start:], (size, groups, stride, value.token_stride)
            return _native.Columns(first.data_ptr(), *view, rows.count.data_ptr())
        case LowBit(coding, has_offsets, has_super_blocks, table, order, max_squares):
            kind = coding.bits, coding.group, has_offsets, has_super_blocks
            return _native.LowBit(*kind, *map(_lower, (table, order, max_squares)))
        case Weight(data, scales, bias, dtype, outputs, inputs, gated, grouped, low_bit):
            memory = data.data_ptr(), len(data), _lower(scales), _lower(bias)
            form = _GATES[gated], grouped, _lower(low_bit) if low_bit else _NOT_LOW_BIT
            return _native.Weight(_FORMATS[dtype], *memory, outputs, inputs, *form)
        case Routing(experts, top_k, expert_ids, weights, sorted_pairs):
            lists = expert_ids, weights, sorted_pairs, sorted_pairs[len(expert_ids) :]
            return _native.Routing(experts, top_k, *map(_lower, lists))
        case Cache(data, shape, scales):
            sizes = data.stride(0), shape.block_size, shape.heads, shape.head_dim, shape.latent
            cache_format = _CACHE_FORMATS[shape.dtype.itemsize]
            return _native.Cache(cache_format, data.data_ptr(), *sizes, *scales)
        case Batch(sequences, row_starts, positions, slots, table_starts, tables):
            metadata = sequences, row_starts, positions, slots, table_starts, tables
            optional = value.state_slots, value.state_stores, value.ends
            return _native.Batch(*map(_lower, (*metadata, *optional)))
        case _States(data, floats):
            _require(data.shape[1] == floats, "a slot holds the layer's state")
            return _native.States(data.data_ptr(), data.stride(0))
    return value


def _layout_of(matrix: Matrix) -> tuple[object, ...]:
    scales = 0 if matrix.scales is None else matrix.scales.numel()
    offsets = None if matrix.offsets is None else matrix.offsets.shape
    supers = None if matrix.super_scales is None else matrix.super_scales.shape
    return matrix.values.shape, matrix.values.dtype, scales, _coding_of(matrix), offsets, supers


def _coding_of(matrix: Matrix) -> Coding | None:
    """Returns a matrix's coding if it runs on the low-bit kernels."""
    values = matrix.values
    is_w8a8 = matrix.int8_inputs and values.dtype == torch.int8
    if is_w8a8 and not matrix.coding and not values.shape[1] % CODE_GROUPS[0]:
        return _PER_CHANNEL
    return matrix.coding


def _low_bit_row_bytes(matrix: Matrix, inputs: int) -> int:
    """Returns the size of one output's codes, scales and offsets, for so many inputs."""
    if not matrix.coding:
        return inputs
    (bits, group, _), parts = matrix.coding, 1 if matrix.offsets is None else 2
    if matrix.super_scales is None:
        return ceil_div(inputs, group) * (group * bits // 8 + 2 * parts)
    return inputs * bits // 8 + parts * (inputs // group + 2 * inputs // SUPER_BLOCK)


def _low_bit_scales(matrix: Matrix) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Returns each output's scale, the float16 scales and offsets, and any int8 multipliers."""
    if not matrix.coding:
        assert matrix.scales is not None
        return matrix.scales, None, None, None
    if matrix.super_scales is None:
        return *HalfScales.of(matrix), None
    scales, minimums = matrix.super_scales.half().permute(2, 0, 1).contiguous()
    return torch.ones(len(scales)), scales, minimums, scale_multipliers(matrix)


def _byte_table(levels: tuple[float, ...]) -> tuple[Tensor, float]:
    """Rounds a table's levels to bytes, 128 meaning zero. Returns those and the size of their step.

    Of the steps that fit, it takes the most accurate, and of equals the largest: small levels leave
    the inputs more bits. FP4's levels come out exact.
    """
    exact = torch.tensor(levels, dtype=torch.float64)
    steps = exact.abs().max() / torch.arange(8, 127.25, 0.25)[:, None]
    rounded = (exact / steps).round()
    best = (rounded * steps - exact).norm(dim=1).argmin()
    return (rounded[best] + 128).to(torch.uint8), float(steps[best])


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(f"mismatched arguments to a kernel: {rule}")
