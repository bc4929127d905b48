"""The reference implementation, which defines each op in torch and runs on any device.

The kernels are tested against it. Sums are taken in float64 and rounded back, so the order in which
torch adds hardly matters.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo_kernels import low_bit
from octavo_kernels import reference_recurrent as recurrent
from octavo_kernels.layer_params import ConvParams, DeltaRuleParams, MambaParams, RouterParams
from octavo_kernels.ops import (
    FP8,
    GROUP,
    Batch,
    CacheShape,
    Coding,
    Columns,
    Gate,
    Layout,
    Matrix,
    Ops,
    QueryScaling,
    Routing,
    Rows,
    Sampling,
    round_up,
)
from octavo_kernels.quantization import dequantize, quantize_activations, quantize_rows

# How many weights are dequantised at once. On a CPU they should stay in its cache.
_HOST_SLICE = 1 << 18
_DEVICE_SLICE = 1 << 25
_QUERY_SLICE = 128  # queries whose attention scores are held at once
_UINT32_MASK = 0xFFFFFFFF


@dataclass(frozen=True)
class LowBit:
    """What a low-bit `Weight` has besides its codes and the scale of each output."""

    coding: Coding
    scales: Tensor  # float16, [experts, parts, outputs, groups]
    offsets: Tensor | None  # likewise
    table: Tensor | None  # float32: the coding's
    order: Tensor | None  # int32, [experts, inputs]


@dataclass(frozen=True)
class Weight:
    """A padded weight. A gated one has two parts, the gate and the up projection.

    `outputs` is the size of one part, without its padding.
    """

    values: Tensor  # [experts, parts, outputs, inputs], or rows of `low_bit.to_planes`
    scales: Tensor  # [experts, parts, outputs / scale_rows, groups or 1]
    bias: Tensor  # [experts, parts, outputs]
    outputs: int
    inputs: int
    gate: Gate
    has_bias: bool  # without one, `bias` is zeros
    low_bit: LowBit | None = None

    @property
    def scale_rows(self) -> int:
        """How many outputs share a scale: 1, or the block size of block-quantised FP8."""
        return self.values.shape[2] // self.scales.shape[2]

    def rows(self, expert: int, part: int, index: Tensor) -> Tensor:
        """Dequantises some outputs of one matrix exactly, to float64."""
        scales = self.scales[expert, part, index // self.scale_rows]
        values = self.values[expert, part].view(torch.uint8)[index].view(self.values.dtype)
        if not (form := self.low_bit):
            return dequantize(values[:, : self.inputs], scales)
        matrix = Matrix(
            low_bit.from_planes(values, form.coding.bits, self.inputs),
            form.scales[expert, part, index],
            form.coding,
            None if form.offsets is None else form.offsets[expert, part, index],
            None if form.order is None else form.order[expert, : self.inputs],
        )
        return low_bit.dequantize(matrix, torch.float64) * scales


@dataclass(frozen=True)
class Cache:
    """One layer's paged KV cache."""

    data: Tensor  # [blocks, block_size, key and value, heads, head_dim]
    scales: tuple[float, float]  # of keys and of values
    latent: int = 0  # as in `CacheShape`

    @property
    def value_dim(self) -> int:
        return self.latent or self.data.shape[4]

    @property
    def value_scale(self) -> float:
        return self.scales[0 if self.latent else 1]


class ReferenceOps(Ops[Weight, Cache]):
    """The `Ops` in plain torch: accurate and slow."""

    name = "reference"
    optimized = batch_invariant = False

    def __init__(self, device: torch.device, layout: Layout | None = None) -> None:
        self.device, self.layout = device, layout or Layout()

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self.device, torch.float32, copy=True)

    def quantize(self, values: Tensor, target: torch.dtype | Coding) -> Matrix:
        slices = (
            each.to(self.device).float() for each in values.split(self._rows_per_slice(values))
        )
        if isinstance(target, Coding):
            parts, coding = [low_bit.quantize(each, target) for each in slices], target
        else:
            parts, coding = [quantize_rows(each, target) for each in slices], None
        codes = torch.cat([codes.view(torch.uint8) for codes, _ in parts]).view(parts[0][0].dtype)
        return Matrix(codes, torch.cat([scales for _, scales in parts]), coding)

    def weight(
        self, matrices: Sequence[Matrix], bias: Tensor | None = None, gated: Gate = Gate.NONE
    ) -> Weight:
        first, parts, padding = matrices[0].values, 2 if gated else 1, self.layout.padding
        outputs, inputs = len(first) // parts, first.shape[1]
        shape = len(matrices), parts, round_up(outputs, padding)
        if matrices[0].coding:
            values, given, form = self._pack_low_bit(matrices, shape)
        else:
            values, form = self._zeros(first.dtype, *shape, round_up(inputs, padding)), None
            for expert, matrix in zip(values, matrices, strict=True):
                expert[:, :outputs, :inputs] = matrix.values.view(parts, outputs, inputs)
            given = [torch.ones(len(first)) if m.scales is None else m.scales for m in matrices]
        scales = torch.stack([s.to(self.device) for s in given]).view(*shape[:2], outputs, -1)
        # Block-quantised FP8 repeats each scale over `padding` outputs. One of each is kept.
        blocks = scales[:, :, ::padding]
        repeated = blocks.repeat_interleave(padding, 2)[:, :, :outputs]
        if scales.shape[3] > 1 and repeated.equal(scales):
            scales = blocks.contiguous()
        else:
            scales = torch.nn.functional.pad(scales, (0, 0, 0, shape[2] - outputs))
        biases = self._zeros(torch.float32, *shape)
        if bias is not None:
            biases[..., :outputs] = bias.view(-1, parts, outputs)
        return Weight(values, scales, biases, outputs, inputs, Gate(gated), bias is not None, form)

    def cache_dtype(self, shape: CacheShape) -> str:
        dtype = self._cache_dtype(shape)
        return "fp8" if dtype == FP8 else str(dtype).removeprefix("torch.")

    def block_bytes(self, shape: CacheShape) -> int:
        return shape.layers * math.prod(_block_shape(shape)) * shape.dtype.itemsize

    def cache(self, shape: CacheShape, blocks: int) -> list[Cache]:
        dtype, sizes = self._cache_dtype(shape), (blocks, *_block_shape(shape))
        layers = [self._zeros(dtype, *sizes, huge=True) for _ in range(shape.layers)]
        return [Cache(data, shape.scales_of(i), shape.latent) for i, data in enumerate(layers)]

    def states(self, slot_floats: int, slots: int) -> Tensor:
        return self._zeros(torch.float32, slots, slot_floats)

    def embed(self, out: Rows, table: Weight, ids: Tensor, sampled: Tensor) -> None:
        ids = _live(ids, out)
        ids = ids.where(ids >= 0, sampled[(-1 - ids).clamp(min=0)].clamp(min=0))
        if len(ids):
            _write(out, table.rows(0, 0, ids))

    def gather(self, out: Rows, x: Rows, index: Tensor) -> None:
        _write(out, x.data[_live(index, out), : x.width])

    def rms_norm(
        self,
        out: Rows,
        residual: Rows,
        delta: Rows | None,
        weight: Tensor,
        eps: float,
        gain: float = 1.0,
    ) -> None:
        if delta is not None:
            residual.live.add_(delta.live.double() * gain)
        _write(out, _rms_norm(residual.live, weight, eps))

    def scale(self, rows: Rows, factor: float, cap: float = 0.0) -> None:
        _write(rows, _soft_cap(rows.live.double() * factor, cap))

    def add_and_gate(self, out: Rows, x: Rows, delta: Rows, gate: Gate) -> None:
        total = x.live.double() + delta.live
        _write(out, _gated(gate, *total.chunk(2, dim=1)) if gate else total)

    def norm_and_gate(
        self,
        out: Columns,
        x: Columns,
        weight: Tensor | None = None,
        eps: float = 0.0,
        gates: Columns | None = None,
        gate: Gate = Gate.NONE,
    ) -> None:
        y = x.live.double()
        if weight is not None:
            y = _rms_norm(y, weight.view(x.groups, -1), eps)
        out.live.copy_(y if gates is None else _gated(gate, gates.live.double(), y))
        _update_codes(out.rows)

    def linear(self, out: Rows, x: Rows, weight: Weight, routing: Routing | None = None) -> None:
        if not (rows := len(x.live)):
            return None
        if x.codes is not None and x.scales is not None and weight.values.dtype == FP8:
            inputs = dequantize(x.codes[:rows, : x.width], x.scales[:rows])
        else:
            inputs = x.live.double()
        if routing is None:
            return _write(out, self._multiply(inputs, weight, 0))
        y = inputs.new_empty(out.live.shape)
        starts = routing.sorted_pairs[: routing.experts + 1].tolist()
        for expert, (start, end) in enumerate(itertools.pairwise(starts)):
            if start < end:
                pairs = routing.sorted_pairs[len(starts) :][start:end].long()
                y[pairs] = self._multiply(inputs[pairs * x.repeat // out.repeat], weight, expert)
        return _write(out, y)

    def moe_route(self, routing: Routing, logits: Rows, router: RouterParams) -> None:
        ranks = logits.live[:, : routing.experts].double()
        scores = ranks.sigmoid() if router.sigmoid else ranks.softmax(1)
        if router.sigmoid:
            ranks = scores if router.bias is None else scores + router.bias
        if router.top_groups < router.groups:
            grouped = ranks.unflatten(1, (router.groups, -1))
            worst = _best_first(grouped.topk(2).values.sum(2))[:, router.top_groups :, None]
            ranks = grouped.scatter(1, worst.expand(-1, -1, grouped.shape[2]), -math.inf).flatten(1)
        expert_ids = _best_first(ranks)[:, : routing.top_k]
        weights = scores.gather(1, expert_ids)
        if router.normalize:
            weights /= weights.sum(1, keepdim=True) + router.eps
        if router.scales is not None:
            weights *= router.scales[expert_ids]
        expert_ids = expert_ids.flatten()
        ends = expert_ids.bincount(minlength=routing.experts).cumsum(0)
        sorted_pairs = torch.cat([ends.new_zeros(1), ends, expert_ids.argsort(stable=True)])
        routing.expert_ids[: len(expert_ids)] = expert_ids
        routing.weights[: len(expert_ids)] = weights.flatten()
        routing.sorted_pairs[: len(sorted_pairs)] = sorted_pairs

    def moe_sum(
        self, out: Rows, routed: Rows, routing: Routing, shared: Rows | None, logits: Rows
    ) -> None:
        pairs = routed.live.double() * routing.weights[: len(routed.live), None]
        total = pairs.unflatten(0, (len(out.live), routing.top_k)).sum(1)
        if shared is not None:
            gate_logit = logits.live[:, routing.experts :].double()
            total += gate_logit.sigmoid().prod(1, keepdim=True) * shared.live
        _write(out, total)

    def rope_cos_sin(
        self, out: Rows, positions: Tensor, frequencies: Tensor, amplitude: float
    ) -> None:
        # The product is rounded to float32, as in the code that the models were trained with.
        angle = (_live(positions, out)[:, None].float() * frequencies).double()
        _write(out, torch.cat([angle.cos(), angle.sin()], dim=1) * amplitude)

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
        _, block_size, parts, kv_heads, head_dim = cache.data.shape
        heads = qkv.live.unflatten(1, (-1, head_dim))  # [rows, heads, head_dim]
        query_heads = heads.shape[1] - (parts * kv_heads if batch else 0)
        queries, cached = heads[:, :query_heads], heads[:, query_heads:]
        keys = cached[:, :kv_heads]
        for part, weight in zip((queries, keys), head_norms or (None, None), strict=True):
            wide = part.double() if weight is None else _rms_norm(part, weight, eps)
            if cos_sin is not None:
                cos, sin = cos_sin.live[:, None].double().chunk(2, dim=2)
                x, y = wide[..., : cos_sin.width].chunk(2, dim=2)
                rest = wide[..., cos_sin.width :]
                wide = torch.cat([x * cos - y * sin, y * cos + x * sin, rest], dim=2)
            if batch and query_scaling and part is queries:
                periods = _live(batch.positions, qkv) // query_scaling.period
                wide *= 1 + query_scaling.beta * periods.double().log1p()[:, None, None]
            part.copy_(wide)
        if not batch:
            return
        slots, largest = _live(batch.slots, qkv), torch.finfo(cache.data.dtype).max
        scaled = zip(cached.float().split(kv_heads, 1), cache.scales, strict=False)
        entries = torch.stack([part / scale for part, scale in scaled], 1)
        entries = entries.clamp(-largest, largest).to(cache.data.dtype).view(torch.uint8)
        cache.data.view(torch.uint8)[slots // block_size, slots % block_size] = entries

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
        _, block_size, _, kv_heads, head_dim = cache.data.shape
        width = out.width // cache.value_dim * head_dim
        queries = qkv.live[:, :width].unflatten(1, (kv_heads, -1, head_dim))
        positions, attended = _live(batch.positions, out), torch.empty_like(out.live)
        ends = positions + 1 if batch.ends is None else batch.ends
        starts = batch.row_starts[: int(batch.sequences) + 1].tolist()
        score_scale = cache.scales[0] * (scale or head_dim**-0.5)
        for table, start, end in zip(batch.table_starts, starts, starts[1:], strict=False):
            oldest = max(int(positions[start]) + 1 - window, 0) if window else 0
            seen = torch.arange(oldest, int(positions[end - 1]) + 1, device=self.device)
            blocks = batch.tables[table + seen // block_size]
            entries = cache.data.view(torch.uint8)[blocks, seen % block_size]
            entries = entries.view(cache.data.dtype).double()
            keys, values = entries[:, 0], entries[:, -1, :, -cache.value_dim :]
            for first in range(start, end, _QUERY_SLICE):
                rows = slice(first, min(first + _QUERY_SLICE, end))
                scores = torch.einsum("qhgd,khd->hgqk", queries[rows].double(), keys)
                distance = positions[rows, None] - seen
                masked = (seen >= ends[rows, None]) | (distance >= (window or len(seen)))
                scores = _soft_cap(scores * score_scale, cap).masked_fill(masked, -math.inf)
                total = scores.logsumexp(-1, keepdim=True)
                if sinks is not None:
                    total = total.logaddexp(sinks.view(kv_heads, -1, 1, 1))
                weights = (scores - total).exp()
                sums = torch.einsum("hgqk,khd->qhgd", weights, values)
                attended[rows] = sums.flatten(1) * cache.value_scale
        _write(out, attended)

    def causal_conv1d(
        self, out: Rows, x: Rows, layer: ConvParams, states: Tensor, batch: Batch
    ) -> None:
        _write(out, recurrent.causal_conv1d(x.live, layer, states, batch))

    def selective_scan(
        self,
        out: Rows,
        projected: Rows,
        convolved: Rows,
        layer: MambaParams,
        states: Tensor,
        batch: Batch,
    ) -> None:
        _write(out, recurrent.selective_scan(projected.live, convolved.live, layer, states, batch))

    def gated_delta_rule(
        self,
        out: Rows,
        qkv: Rows,
        rates: Rows,
        layer: DeltaRuleParams,
        states: Tensor,
        batch: Batch,
    ) -> None:
        _write(out, recurrent.gated_delta_rule(qkv.live, rates.live, layer, states, batch))

    def sample(self, out: Tensor, logits: Rows, sampling: Sampling) -> None:
        for index, row in enumerate(logits.live):
            out[index] = _sample(row.double(), sampling, index)

    def _multiply(self, x: Tensor, weight: Weight, expert: int) -> Tensor:
        """Multiplies by one expert's matrix, which it dequantises a slice at a time."""
        outputs = torch.arange(weight.outputs, device=x.device).split(self._rows_per_slice(x))
        parts = [
            torch.cat([x @ weight.rows(expert, part, each).T for each in outputs], dim=1)
            + bias[: weight.outputs]
            for part, bias in enumerate(weight.bias[expert])
        ]
        return parts[0] if len(parts) == 1 else _gated(weight.gate, *parts)

    def _pack_low_bit(
        self, matrices: Sequence[Matrix], shape: tuple[int, int, int]
    ) -> tuple[Tensor, list[Tensor], LowBit]:
        """Returns the codes of low-bit matrices, the scales of each one's rows, and the rest."""
        coding, padded = matrices[0].coding, round_up(matrices[0].values.shape[1], GROUP)
        assert coding
        halves = list(map(low_bit.HalfScales.of, matrices))

        def stacked(each: Iterable[Any], dtype: torch.dtype, width: int) -> Tensor:
            stack = self._zeros(dtype, *shape, width)
            for expert, tensor in zip(stack, each, strict=True):
                by_part = tensor.unflatten(0, (shape[1], -1))
                expert[:, : by_part.shape[1], : by_part.shape[2]] = by_part
            return stack

        planes = (low_bit.to_planes(each.values.to(self.device), coding.bits) for each in matrices)
        row_bytes = sum(low_bit.plane_bytes(padded, bits) for bits in (4, coding.bits - 4))
        groups, offsets = padded // coding.group, None
        if matrices[0].offsets is not None:
            offsets = stacked((each.offsets for each in halves), torch.float16, groups)
        order = low_bit.input_orders(matrices, padded)
        form = LowBit(
            coding,
            stacked((each.scales for each in halves), torch.float16, groups),
            offsets,
            torch.tensor(coding.table, device=self.device) if coding.table else None,
            None if order is None else order.to(self.device),
        )
        return stacked(planes, torch.uint8, row_bytes), [each.rows for each in halves], form

    def _cache_dtype(self, shape: CacheShape) -> torch.dtype:
        return self.layout.cache if shape.dtype.itemsize == 2 else shape.dtype

    def _rows_per_slice(self, values: Tensor) -> int:
        size = _HOST_SLICE if self.device.type == "cpu" else _DEVICE_SLICE
        return max(1, size // values.shape[1])


def _live(index: Tensor, rows: Rows) -> Tensor:
    """Returns the entries of `index` that belong to live rows."""
    return index[: int(rows.count)].long()


def _write(out: Rows, values: Tensor) -> None:
    """Stores the live rows, and updates the buffer's FP8 copy if it has one."""
    out.live.copy_(values)
    _update_codes(out)


def _update_codes(out: Rows) -> None:
    if out.codes is not None and out.scales is not None:
        rows, groups = len(out.live), out.scales.shape[1]
        out.codes[:rows], out.scales[:rows] = quantize_activations(out.data[:rows], groups)


def _best_first(scores: Tensor) -> Tensor:
    """Returns each row's indices from its highest score down. Ties go to the lower index."""
    return scores.argsort(dim=1, descending=True, stable=True)


def _gated(gate: Gate, gates: Tensor, values: Tensor) -> Tensor:
    match gate:
        case Gate.SILU:
            gates = torch.nn.functional.silu(gates)
        case Gate.GELU:
            gates = torch.nn.functional.gelu(gates, approximate="tanh")
        case Gate.CLAMPED_SILU:
            gates, values = gates.clamp(max=7), values.clamp(-7, 7) + 1
            gates = gates * (1.702 * gates).sigmoid()
        case Gate.SIGMOID:
            gates = gates.sigmoid()
        case Gate.RELU:
            gates = gates.relu()
    return gates * values


def _soft_cap(x: Tensor, cap: float) -> Tensor:
    return (x / cap).tanh() * cap if cap else x


def _block_shape(shape: CacheShape) -> tuple[int, ...]:
    return shape.block_size, shape.parts, shape.heads, shape.head_dim


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.double()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _hash32(x: Tensor) -> Tensor:
    """MurmurHash3's finalizer, as in the C++ and Triton samplers."""
    x = (x ^ x >> 16) * 0x85EBCA6B & _UINT32_MASK
    x = (x ^ x >> 13) * 0xC2B2AE35 & _UINT32_MASK
    return x ^ x >> 16


def _sample(logits: Tensor, sampling: Sampling, row: int) -> int:
    """Samples one token id, or returns -1 if the largest logit is not finite."""
    temperature, top_p = float(sampling.temperature[row]), float(sampling.top_p[row])
    top_k, key = int(sampling.top_k[row]), int(sampling.keys[row])
    max_logit = logits.max()
    if not max_logit.isfinite():
        return -1
    if temperature == 0:
        return int(logits.argmax())
    weights = ((logits - max_logit) / temperature).exp()
    if 0 < top_k < len(weights):
        weights *= weights >= weights.topk(top_k).values[-1]
    if top_p < 1:
        ranked = weights.sort(descending=True).values
        totals = ranked.cumsum(0)
        weights *= weights >= ranked[(totals < top_p * totals[-1]).sum()]
    # The Gumbel-max trick: divide each weight by exponential noise, and take the largest.
    ids = torch.arange(len(weights), device=weights.device)
    bits = _hash32(_hash32(ids ^ (key & _UINT32_MASK)) + (key >> 32 & _UINT32_MASK) & _UINT32_MASK)
    uniform = ((bits >> 9).double() + 0.5) / 2**23
    return int((weights / -torch.log1p(-uniform)).argmax())
