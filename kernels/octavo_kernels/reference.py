"""The definition of each op, in torch, for any device.

Sums are taken in float64 and rounded back, which hides the order that torch adds in.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo_kernels.memory import untouched
from octavo_kernels.ops import FP8, Batch, CacheShape, Matrix, Rows, Sampling

_HOST_SLICE = 1 << 18  # weights widened at once; on a CPU they should stay in its cache
_DEVICE_SLICE = 1 << 26
_QUERY_SLICE = 128
_WORD = 0xFFFFFFFF


@dataclass(frozen=True)
class Weight:
    matrix: Matrix
    bias: Tensor | None
    gated: bool


@dataclass(frozen=True)
class Cache:
    data: Tensor  # [blocks, block_size, 2, heads, head_dim]


class ReferenceOps:
    name = "reference"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._slice = _HOST_SLICE if device.type == "cpu" else _DEVICE_SLICE

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        return calls

    def rows(self, capacity: int, width: int, count: Tensor) -> Rows:
        return Rows(torch.empty(capacity, width, device=self.device), width, count)

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self.device, torch.float32, copy=True)

    def quantize(self, values: Tensor, dtype: torch.dtype) -> Matrix:
        parts = [
            _quantize(part.to(self.device, torch.float32), dtype)
            for part in values.split(self._rows_per_slice(values))
        ]
        return Matrix(torch.cat([codes for codes, _ in parts]), torch.cat([s for _, s in parts]))

    def weight(self, matrix: Matrix, bias: Tensor | None = None, gated: bool = False) -> Weight:
        scales = None if matrix.scales is None else self.vector(matrix.scales)
        return Weight(
            Matrix(matrix.values.to(self.device, copy=True), scales),
            None if bias is None else self.vector(bias),
            gated,
        )

    def cache_dtype(self, shape: CacheShape) -> str:
        return str(_cache_dtype(shape)).removeprefix("torch.")

    def block_bytes(self, shape: CacheShape) -> int:
        return math.prod(_block_shape(shape)) * shape.dtype.itemsize

    def cache(self, shape: CacheShape, blocks: int) -> list[Cache]:
        size = blocks * self.block_bytes(shape)
        if self.device.type == "cpu":
            memory = untouched(size)
        else:
            memory = torch.empty(size, dtype=torch.uint8, device=self.device)
        data = memory.view(_cache_dtype(shape)).view(blocks, *_block_shape(shape))
        return [Cache(layer) for layer in data.unbind(1)]

    def embed(self, out: Rows, table: Weight, ids: Tensor) -> None:
        values, scales = table.matrix.values, table.matrix.scales
        ids = self._live(ids, out)
        rows = values.view(torch.uint8)[ids].view(values.dtype).float()
        out.live.copy_(rows if scales is None else rows * scales[ids, None])

    def gather(self, out: Rows, x: Rows, index: Tensor) -> None:
        out.live.copy_(x.live[self._live(index, out)])

    def norm(
        self, out: Rows, residual: Rows, delta: Rows | None, weight: Tensor, eps: float
    ) -> None:
        if delta is not None:
            residual.live.add_(delta.live)
        out.live.copy_(_rms_norm(residual.live, weight, eps))

    def linear(self, out: Rows, x: Rows, weight: Weight) -> None:
        if not int(x.count):
            return
        values, inputs = weight.matrix.values, x.live.double()
        parts = values.split(self._rows_per_slice(values))
        y = torch.cat([inputs @ _widen(part).T for part in parts], dim=1)
        if weight.matrix.scales is not None:
            y *= weight.matrix.scales
        if weight.bias is not None:
            y += weight.bias
        if weight.gated:
            gate, up = y.chunk(2, dim=1)
            y = torch.nn.functional.silu(gate) * up
        out.live.copy_(y)

    def angles(self, out: Rows, positions: Tensor, frequencies: Tensor, amplitude: float) -> None:
        # The product is rounded to float32, as in the code that the models were trained with.
        angle = (self._live(positions, out)[:, None].float() * frequencies).double()
        out.live.copy_(torch.cat([angle.cos(), angle.sin()], dim=1) * amplitude)

    def rotary(
        self,
        qkv: Rows,
        angles: Rows | None,
        head_norms: tuple[Tensor, Tensor] | None,
        eps: float,
        cache: Cache,
        batch: Batch,
    ) -> None:
        _, block_size, _, kv_heads, head_dim = cache.data.shape
        heads = qkv.live.unflatten(1, (-1, head_dim))  # [rows, heads, head_dim]
        queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        for part, weight in zip((queries, keys), head_norms or (None, None), strict=True):
            if weight is not None:
                part.copy_(_rms_norm(part, weight, eps))
            if angles is not None:
                cos, sin = angles.live[:, None].double().chunk(2, dim=2)
                x, y = part.double().chunk(2, dim=2)
                part.copy_(torch.cat([x * cos - y * sin, y * cos + x * sin], dim=2))
        slots, largest = self._live(batch.slots, qkv), torch.finfo(cache.data.dtype).max
        entries = torch.stack([keys, values], dim=1).clamp(-largest, largest)
        cache.data[slots // block_size, slots % block_size] = entries.to(cache.data.dtype)

    def attention(self, out: Rows, qkv: Rows, cache: Cache, batch: Batch, window: int) -> None:
        _, block_size, _, kv_heads, head_dim = cache.data.shape
        queries = qkv.live[:, : out.width].unflatten(1, (kv_heads, -1, head_dim))
        positions = self._live(batch.positions, out)
        starts = batch.row_starts[: int(batch.sequences) + 1].tolist()
        for table, start, end in zip(batch.block_tables, starts, starts[1:], strict=False):
            seen = torch.arange(int(batch.positions[end - 1]) + 1, device=self.device)
            blocks = table.to(self.device)[seen // block_size]
            keys, values = cache.data[blocks, seen % block_size].double().unbind(1)
            for first in range(start, end, _QUERY_SLICE):
                rows = slice(first, min(first + _QUERY_SLICE, end))
                scores = torch.einsum("qhgd,khd->hgqk", queries[rows].double(), keys)
                age = positions[rows, None] - seen
                hidden = (age < 0) | (age >= (window or len(seen)))
                weights = (scores / math.sqrt(head_dim)).masked_fill(hidden, -math.inf).softmax(-1)
                out.live[rows] = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)

    def sample(self, out: Tensor, logits: Rows, sampling: Sampling) -> None:
        for index, row in enumerate(logits.live):
            out[index] = _sample(
                row.double(),
                float(sampling.temperature[index]),
                int(sampling.top_k[index]),
                float(sampling.top_p[index]),
                int(sampling.keys[index]),
            )

    def _live(self, index: Tensor, rows: Rows) -> Tensor:
        return index[: int(rows.count)].to(self.device, torch.int64)

    def _rows_per_slice(self, values: Tensor) -> int:
        return max(1, self._slice // values.shape[1])


def _cache_dtype(shape: CacheShape) -> torch.dtype:
    return torch.float32 if shape.dtype == torch.float32 else torch.float16


def _block_shape(shape: CacheShape) -> tuple[int, ...]:
    return shape.layers, shape.block_size, 2, shape.heads, shape.head_dim


def _widen(values: Tensor) -> Tensor:
    if values.dtype != FP8:
        return values.double()
    # torch casts FP8 element by element on CPUs. Its bits, moved into a float16, are value / 256.
    bits = values.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(256).double()


def _quantize(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    largest = values.abs().amax(1, keepdim=True).clamp(min=1e-20)
    largest += largest * 0  # infinity becomes NaN
    if dtype == torch.int8:
        return (values / (largest / 127)).round().to(dtype), largest[:, 0] / 127
    # Each scale within an octave lays FP8's uneven grid over a row differently.
    best, least_error = largest / 448, torch.full_like(largest, math.inf)
    for step in range(16):
        scale = largest / 448 * 2 ** (step / 16)
        error = (_widen((values / scale).to(FP8)).float() * scale - values).norm(
            dim=1, keepdim=True
        )
        best, least_error = scale.where(error < least_error, best), error.minimum(least_error)
    return (values / best).to(FP8), best[:, 0]


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.double()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _scramble(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16


def _sample(logits: Tensor, temperature: float, top_k: int, top_p: float, key: int) -> int:
    peak = logits.max()
    if not peak.isfinite():
        return -1
    if temperature == 0:
        return int(logits.argmax())
    weights = ((logits - peak) / temperature).exp()
    if 0 < top_k < len(weights):
        weights *= weights >= weights.topk(top_k).values[-1]
    if top_p < 1:
        ranked = weights.sort(descending=True).values
        totals = ranked.cumsum(0)
        weights *= weights >= ranked[(totals < top_p * totals[-1]).sum()]
    # Each token waits an exponential time at its own rate, and the first to arrive wins.
    ids = torch.arange(len(weights), device=weights.device)
    bits = _scramble(_scramble(ids ^ (key & _WORD)) + (key >> 32 & _WORD) & _WORD)
    draws = ((bits >> 9).double() + 0.5) / 2**23
    return int((weights / -torch.log1p(-draws)).argmax())
