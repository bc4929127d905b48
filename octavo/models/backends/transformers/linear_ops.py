"""Our matmul and embedding as plain functions of torch tensors, for code that is not over ops."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo_kernels.ops import Kind, Matrix, Ops, Replay, Routing, Rows

_PAIRS = 8  # of tokens and experts in one call, for each token of a step


@dataclass(frozen=True, eq=False)
class Packed:
    """A weight in the ops' own layout."""

    weight: Any
    outputs: int
    inputs: int
    experts: int  # or 0
    table: bool


class Products:
    """All weights of one width share a buffer, so inputs are copied in and results out."""

    def __init__(self, ops: Ops[Any, Any], tokens: int, sequences: int) -> None:
        self._ops, self._tokens, self._sequences = ops, tokens, sequences
        self._count = torch.zeros(1, dtype=torch.int32, device=ops.device)
        self._ids = torch.zeros(tokens, dtype=torch.int32, device=ops.device)
        self._buffers: dict[tuple[str, int, int], Rows] = {}
        self._routings: dict[int, Routing] = {}
        self._programs: dict[tuple[Packed, str], tuple[Replay, Tensor, Tensor]] = {}
        self.device, self.weight_bytes = ops.device, 0

    def pack(
        self, name: str, values: Tensor, bias: Tensor | None, dtype: torch.dtype, table: bool
    ) -> Packed:
        """`values` is [outputs, inputs], or a stack of experts. A one-byte `dtype` quantises."""
        matrices = [
            self._ops.quantize(each, dtype) if dtype.itemsize == 1 else Matrix(each.to(dtype))
            for each in (values if values.ndim == 3 else [values])
        ]
        scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
        if any(each.isnan().any() for each in scales):
            raise StartupError(f"the checkpoint's {name} holds NaN or infinity")
        self.weight_bytes += values.numel() * dtype.itemsize + sum(each.nbytes for each in scales)
        self.weight_bytes += 0 if bias is None else 4 * len(bias)
        experts, (outputs, inputs) = len(values) * (values.ndim == 3), values.shape[-2:]
        return Packed(self._ops.weight(matrices, bias), outputs, inputs, experts, table)

    def linear(self, packed: Packed, x: Tensor, experts: Tensor | None = None) -> Tensor:
        """x @ weight.T + bias, over the last dimension. `experts` has an index for each row."""
        replay, source, result = self._program(packed, "linear", self._record_linear)
        rows, parts = x.reshape(-1, packed.inputs), []
        for start in range(0, max(len(rows), 1), len(source)):
            count = min(len(source), len(rows) - start)
            source[:count] = rows[start : start + count]
            if experts is not None:
                choice = self._rows("choice", len(source), packed.experts).data[:count]
                choice.zero_().scatter_(1, experts[start : start + count, None], 1)
            # In bfloat16, GPT-2's logits would be half a unit apart.
            parts.append(
                self._run(replay, count, result, result.dtype if packed.table else x.dtype)
            )
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(
            *x.shape[:-1], packed.outputs
        )

    def embed(self, packed: Packed, ids: Tensor, dtype: torch.dtype) -> Tensor:
        if ids.min() < 0 or ids.max() >= packed.outputs:  # the kernel would read past the table
            raise IndexError(f"a token id is outside 0 to {packed.outputs - 1}")
        replay, source, result = self._program(packed, "embed", self._record_embed)
        parts = []
        for part in ids.flatten().split(len(source)):
            source[: len(part)] = part
            parts.append(self._run(replay, len(part), result, dtype))
        return torch.cat(parts).view(*ids.shape, packed.inputs)

    def forget(self) -> None:
        """Drops the recordings, since those made while kernels are checked go on checking."""
        self._programs.clear()

    def _run(self, replay: Replay, count: int, result: Tensor, dtype: torch.dtype) -> Tensor:
        if count:
            self._count.fill_(count)
            replay(count)
        return result[:count].to(dtype, copy=True, memory_format=torch.contiguous_format)

    def _program(
        self, packed: Packed, op: str, record: Callable[[Packed], tuple[Replay, Tensor, Tensor]]
    ) -> tuple[Replay, Tensor, Tensor]:
        if (program := self._programs.get((packed, op))) is None:
            self._count.zero_()
            program = self._programs[packed, op] = record(packed)
        return program

    def _record_linear(self, packed: Packed) -> tuple[Replay, Tensor, Tensor]:
        ops, experts = self._ops, packed.experts
        capacity = self._sequences if packed.table else self._tokens * (_PAIRS if experts else 1)
        x = self._rows("in", capacity, packed.inputs, Kind.NARROW)
        out = self._rows("out", capacity, packed.outputs)

        def calls() -> None:
            if experts:
                ops.route(self._routings[experts], self._rows("choice", capacity, experts), False)
            ops.linear(out, x, packed.weight, self._routings.get(experts))

        if experts and experts not in self._routings:
            self._routings[experts] = ops.routing(capacity, experts, 1)
        return ops.record(calls, capacity), x.data[:, : x.width], out.data[:, : out.width]

    def _record_embed(self, packed: Packed) -> tuple[Replay, Tensor, Tensor]:
        out = self._rows("out", self._tokens, packed.inputs)
        calls = functools.partial(self._ops.embed, out, packed.weight, self._ids, self._ids)
        return self._ops.record(calls, self._tokens), self._ids, out.data[:, : out.width]

    def _rows(self, role: str, capacity: int, width: int, kind: Kind = Kind.EXACT) -> Rows:
        if (key := (role, capacity, width)) not in self._buffers:
            self._buffers[key] = self._ops.rows(capacity, width, self._count, kind)
        return self._buffers[key]
