"""The ops on native CPU kernels. The headers in kernels/csrc give each layout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo_kernels import _native
from octavo_kernels.memory import Arena, untouched
from octavo_kernels.ops import FP8, Batch, CacheShape, Matrix, Rows, Sampling

_FORMATS = {
    FP8: _native.Format.fp8,
    torch.int8: _native.Format.int8,
    torch.bfloat16: _native.Format.bfloat16,
    torch.float16: _native.Format.float16,
    torch.float32: _native.Format.float32,
}


@dataclass(frozen=True)
class Weight:
    data: Tensor
    scales: Tensor | None
    bias: Tensor | None
    dtype: torch.dtype
    outputs: int
    inputs: int
    gated: bool


@dataclass(frozen=True)
class Cache:
    data: Tensor  # [blocks, bytes]
    shape: CacheShape


class _Program:
    """Recorded kernel calls, with the tensors whose addresses they hold."""

    def __init__(self, machine: _native.Machine) -> None:
        self._native = _native.Program(machine)
        self._arguments: list[object] = []

    def add(self, kernel: str, *arguments: object) -> None:
        self._arguments += arguments
        getattr(self._native, kernel)(*map(_lower, arguments))

    def run(self) -> None:
        self._native.run()


class CpuOps:
    device = torch.device("cpu")

    def __init__(self, name: str, threads: int) -> None:
        self.name = name
        self._machine = _native.Machine(name, threads)
        self._recording: _Program | None = None
        self._arena = Arena()
        self._staged = torch.empty(0, dtype=torch.uint8)

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        self._recording = program = _Program(self._machine)
        try:
            calls()
        finally:
            self._recording = None
        return program.run

    def rows(self, capacity: int, width: int, count: Tensor) -> Rows:
        stride = _round_up(width, _native.PADDING)
        # Most steps use a few rows of each buffer, and a huge page would bring in the rest.
        data = untouched(4 * capacity * stride, huge=False).view(torch.float32)
        return Rows(data.view(capacity, stride), width, count)

    def vector(self, values: Tensor) -> Tensor:
        padded = self._floats(_round_up(len(values), _native.PADDING))
        padded[: len(values)] = values
        return padded

    def quantize(self, values: Tensor, dtype: torch.dtype) -> Matrix:
        codes, scales = torch.empty(values.shape, dtype=dtype), torch.empty(len(values))
        formats = _FORMATS[values.dtype], _FORMATS[dtype]
        self._call("quantize", *formats, values.contiguous(), codes, scales, *values.shape)
        return Matrix(codes, scales)

    def weight(self, matrix: Matrix, bias: Tensor | None = None, gated: bool = False) -> Weight:
        values = matrix.values.contiguous()
        outputs, inputs = values.shape
        places = _round_up(outputs, 2 * self._machine.lanes)
        _require((matrix.scales is not None) == (values.itemsize == 1), "scales go with bytes")
        weight = Weight(
            self._arena.take(places * _round_up(inputs, _native.PADDING) * values.itemsize),
            None if matrix.scales is None else self._floats(places),
            None if bias is None else self._floats(places),
            values.dtype,
            outputs,
            inputs,
            gated,
        )
        self._call("pack", weight, values, matrix.scales, None if bias is None else bias.float())
        return weight

    def cache_dtype(self, shape: CacheShape) -> str:
        return "int16" if _is_int16(shape) else "float32"

    def block_bytes(self, shape: CacheShape) -> int:
        dims = _round_up(shape.head_dim, _native.PADDING)
        token = 2 * (2 * dims + 4 if _is_int16(shape) else 4 * dims)
        return shape.layers * shape.heads * shape.block_size * token

    def cache(self, shape: CacheShape, blocks: int) -> list[Cache]:
        _require(shape.block_size % _native.PAGE_SLOTS == 0, "a block is whole pages")
        data = untouched(blocks * self.block_bytes(shape)).view(blocks, shape.layers, -1)
        return [Cache(layer, shape) for layer in data.unbind(1)]

    def embed(self, out: Rows, table: Weight, ids: Tensor) -> None:
        _require(out.width == table.inputs, "an embedding is as wide as its table")
        self._call("embed", out, table, ids)

    def gather(self, out: Rows, x: Rows, index: Tensor) -> None:
        _require(out.width == x.width, "gathered rows keep their width")
        self._call("gather", out, x, index)

    def norm(
        self, out: Rows, residual: Rows, delta: Rows | None, weight: Tensor, eps: float
    ) -> None:
        _require(out.width == residual.width == (delta or out).width, "a norm keeps its width")
        self._call("norm", out, residual, delta and delta.data, weight, eps)

    def linear(self, out: Rows, x: Rows, weight: Weight) -> None:
        outputs = out.width * (2 if weight.gated else 1)
        _require((outputs, x.width) == (weight.outputs, weight.inputs), "the weight fits its rows")
        size = 4 * len(x.data) * _round_up(x.width, _native.GROUP)
        if size > len(self._staged):
            self._staged = untouched(size)
        self._call("stage_input", out, x, weight, self._staged)
        self._call("matmul", out, x, weight, self._staged)

    def angles(self, out: Rows, positions: Tensor, frequencies: Tensor, amplitude: float) -> None:
        self._call("angles", out, positions, frequencies, amplitude)

    def rotary(
        self,
        qkv: Rows,
        angles: Rows | None,
        head_norms: tuple[Tensor, Tensor] | None,
        eps: float,
        cache: Cache,
        batch: Batch,
    ) -> None:
        table = (None, 0) if angles is None else (angles.data, angles.data.stride(0))
        self._call("rotary", qkv, *table, *(head_norms or (None, None)), eps, cache, batch)

    def attention(self, out: Rows, qkv: Rows, cache: Cache, batch: Batch, window: int) -> None:
        self._call("attention", out, qkv, cache, batch, window)

    def sample(self, out: Tensor, logits: Rows, sampling: Sampling) -> None:
        settings = sampling.temperature, sampling.top_p, sampling.top_k, sampling.keys
        self._call("sample", out, logits, *settings)

    def _floats(self, count: int) -> Tensor:
        return self._arena.take(4 * count).view(torch.float32)

    def _call(self, kernel: str, *arguments: object) -> None:
        program = self._recording or _Program(self._machine)
        program.add(kernel, *arguments)
        if program is not self._recording:
            program.run()


def _lower(value: object) -> Any:
    """An argument as the extension takes it: tensors become addresses."""
    match value:
        case None:
            return 0
        case Tensor():
            return value.data_ptr()
        case Rows(data, width, count):
            return _native.Rows(data.data_ptr(), width, data.stride(0), count.data_ptr())
        case Weight(data, scales, bias, dtype, outputs, inputs, gated):
            memory = data.data_ptr(), len(data), _lower(scales), _lower(bias)
            return _native.Weight(_FORMATS[dtype], *memory, outputs, inputs, gated)
        case Cache(data, shape):
            sizes = data.stride(0), shape.block_size, shape.heads, shape.head_dim
            return _native.Cache(_is_int16(shape), data.data_ptr(), *sizes)
        case Batch(sequences, row_starts, positions, slots, tables):
            lists = map(_lower, (sequences, row_starts, positions, slots, tables))
            return _native.Batch(*lists, tables.stride(0))
    return value


def _is_int16(shape: CacheShape) -> bool:
    return shape.dtype != torch.float32


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(f"mismatched arguments to a kernel: {rule}")
