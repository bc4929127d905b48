"""Offers octavo's matmul and embedding kernels as plain functions of torch tensors.

The kernels work on buffers of a fixed size, while a transformers model passes tensors around.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo.models.loader.quantizer import quantize_weight
from octavo_kernels.layer_params import RouterParams
from octavo_kernels.ops import Matrix, Ops, Precision, Replay, Rows

# An MoE matmul's buffers have this many rows for each token of a step. More take several calls.
_EXPERTS_PER_TOKEN = 8

_Recording = tuple[Replay, Tensor, Tensor]  # recorded ops, with their input and output buffers


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A weight in the kernels' own layout, with its sizes."""

    weight: Any
    outputs: int
    inputs: int
    experts: int  # 0 for a plain linear layer
    table: bool  # whether it is an embedding table or an output layer


class LinearOps:
    """Packs weights for the kernels, and runs linear layers and embeddings on them.

    All weights of one width share a buffer, so inputs are copied in and results are copied out.
    `tokens` and `sequences` are the most that a step has. `weight_bytes` counts what was packed.
    """

    def __init__(self, ops: Ops[Any, Any], tokens: int, sequences: int) -> None:
        self.ops, self._tokens, self._sequences = ops, tokens, sequences
        self._count = torch.zeros(1, dtype=torch.int32, device=ops.device)
        self._ids = torch.zeros(tokens, dtype=torch.int32, device=ops.device)
        self._rows = functools.cache(self._new_rows)  # all weights share these buffers
        self._routing = functools.cache(ops.routing)
        # Each weight's ops are recorded at its first use.
        self._linear_recording = functools.cache(self._record_linear)
        self._embed_recording = functools.cache(self._record_embed)
        self.device, self.weight_bytes = ops.device, 0

    def pack(
        self, name: str, values: Tensor, bias: Tensor | None, dtype: torch.dtype, table: bool
    ) -> PackedWeight:
        """Converts a weight to `dtype` and the kernels' layout. A one-byte `dtype` quantises it.

        `values` is [outputs, inputs], or [experts, outputs, inputs].
        """
        stack = values if values.ndim == 3 else [values]
        if dtype.itemsize == 1:
            matrices = [quantize_weight(self.ops, name, each, dtype) for each in stack]
        else:
            matrices = [Matrix(each.to(dtype)) for each in stack]
        scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
        self.weight_bytes += values.numel() * dtype.itemsize + sum(each.nbytes for each in scales)
        self.weight_bytes += 0 if bias is None else 4 * len(bias)
        experts = len(values) if values.ndim == 3 else 0
        outputs, inputs = values.shape[-2:]
        return PackedWeight(self.ops.weight(matrices, bias), outputs, inputs, experts, table)

    def linear(self, packed: PackedWeight, x: Tensor, experts: Tensor | None = None) -> Tensor:
        """Returns x @ weight.T + bias, over the last dimension. `experts` has each row's expert."""
        replay, source, result = self._linear_recording(packed)
        # Logits keep the kernel's type: in bfloat16, GPT-2's would be half a unit apart.
        dtype = result.dtype if packed.table else x.dtype
        rows, parts = x.reshape(-1, packed.inputs), []
        for start in range(0, max(len(rows), 1), len(source)):
            count = min(len(source), len(rows) - start)
            source[:count] = rows[start : start + count]
            if experts is not None:
                choice = self._rows("choice", len(source), packed.experts).data[:count]
                choice.zero_().scatter_(1, experts[start : start + count, None], 1)
            parts.append(self._run(replay, count, result, dtype))
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        return joined.view(*x.shape[:-1], packed.outputs)

    def embed(self, packed: PackedWeight, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the rows `ids` of an embedding table."""
        if ids.min() < 0 or ids.max() >= packed.outputs:  # the kernel would read past the table
            raise IndexError(f"a token id is outside 0 to {packed.outputs - 1}")
        replay, source, result = self._embed_recording(packed)
        parts = []
        for part in ids.flatten().split(len(source)):
            source[: len(part)] = part
            parts.append(self._run(replay, len(part), result, dtype))
        return torch.cat(parts).view(*ids.shape, packed.inputs)

    def clear_recordings(self) -> None:
        """Drops the recorded ops, since those recorded while kernels are checked go on checking."""
        self._linear_recording.cache_clear()
        self._embed_recording.cache_clear()

    def _run(self, replay: Replay, count: int, result: Tensor, dtype: torch.dtype) -> Tensor:
        """Replays recorded ops on `count` rows, and returns a copy of the result."""
        if count:
            self._count.fill_(count)
            replay(count)
        return result[:count].to(dtype, copy=True, memory_format=torch.contiguous_format)

    def _record_linear(self, packed: PackedWeight) -> _Recording:
        self._count.zero_()
        ops, experts = self.ops, packed.experts
        rows = self._tokens * _EXPERTS_PER_TOKEN if experts else self._tokens
        capacity = self._sequences if packed.table else rows
        x = self._rows("in", capacity, packed.inputs, Precision.HALF)
        out = self._rows("out", capacity, packed.outputs)
        routing = self._routing(capacity, experts, 1) if experts else None

        def calls() -> None:
            if routing:
                ops.moe_route(routing, self._rows("choice", capacity, experts), RouterParams())
            ops.linear(out, x, packed.weight, routing)

        return ops.record(calls, capacity), x.data[:, : x.width], out.data[:, : out.width]

    def _record_embed(self, packed: PackedWeight) -> _Recording:
        self._count.zero_()
        out = self._rows("out", self._tokens, packed.inputs)
        calls = functools.partial(self.ops.embed, out, packed.weight, self._ids, self._ids)
        return self.ops.record(calls, self._tokens), self._ids, out.data[:, : out.width]

    def _new_rows(
        self, role: str, capacity: int, width: int, kind: Precision = Precision.FULL
    ) -> Rows:
        """Allocates a buffer. `role` only keeps those of one size apart in `_rows`."""
        return self.ops.rows(capacity, width, self._count, kind)
