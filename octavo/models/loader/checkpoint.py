"""Turns a checkpoint's tensors into the ops' own weights, a layer at a time."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo.models.layers.linear import Linear, LowRank
from octavo.models.loader.sharding import Part, Span
from octavo.models.loader.tensors import Tensors
from octavo.models.lora.adapters import Adapters
from octavo.models.quantization.formats import Fp8Format
from octavo_kernels.ops import FP8, GROUP, Gate, Matrix, Ops, ceil_div
from octavo_kernels.rounding import dequantize

Parts = Sequence[Part]  # layers that are fused into one

_FLOATS = torch.bfloat16, torch.float16, torch.float32
_CACHE_SCALES = (
    "{0}_scale",
    "{0}_proj.{0}_scale",
    "attn.{0}_scale",
    "{0}_proj.output_scale",
    "kv_scale",
)
_SPARE = (
    "rotary_emb.inv_freq",
    # Activations get scales of their own for each token, and formats with zero points are refused.
    *(".input_scale", ".input_scale_ub", ".activation_scale", ".output_scale", "_zero_point"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale"),
)
_NOT_FOR_TEXT = "vision_tower.", "multi_modal_projector."


class Checkpoint:
    """`quantize` keeps a stored format as it is, or is the format to make if there is none."""

    def __init__(
        self,
        tensors: Tensors,
        stored: Fp8Format | None,
        ops: Ops[Any, Any],
        dtype: torch.dtype,
        quantize: torch.dtype | None,
        adapters: Adapters,
    ) -> None:
        self._tensors, self._stored, self._ops, self._dtype = tensors, stored, ops, dtype
        self.quantize, self.adapters = quantize, adapters
        self.weight_bytes = 0

    def text_names(self, multimodal: bool) -> tuple[str, str]:
        """Of the decoder and of the output layer. transformers saves a larger model in two ways."""
        if not multimodal:
            return "model", "lm_head"
        if "model.language_model.norm.weight" in self._tensors:
            return "model.language_model", "lm_head"
        return "language_model.model", "language_model.lm_head"

    def floats(self, name: str, *shape: int) -> Tensor:
        return self._tensors.read(name, shape).float()

    def vector(self, values: Tensor) -> Tensor:
        self.weight_bytes += 4 * len(values)
        return self._ops.vector(values)

    def norm(self, name: str, size: int, stored_less_one: bool = False) -> Tensor:
        return self.vector(self.floats(f"{name}.weight", size) + stored_less_one)

    def linear(
        self, parts: Parts, inputs: Span, bias: bool = False, gate: Gate = Gate.NONE
    ) -> Linear:
        """Of the ranks whose partial sums are added up, only the first adds the bias."""
        biases = [
            self._tensors.read(f"{name}.bias", (total,))[start:stop] * (inputs.start == 0)
            for name, (start, stop, total) in parts
            if bias
        ]
        self.weight_bytes += 4 * sum(map(len, biases))
        matrices = self._fuse([parts], inputs, self.quantize)
        joined = torch.cat(biases) if biases else None
        if not (factors := self.adapters.factors(parts, inputs)):
            return Linear(self._ops.weight(matrices, joined, gate))
        down, up = (
            self._ops.weight(self._join([[Matrix(each)] for each in factor.to(self._dtype)]))
            for factor in factors
        )
        low_rank = LowRank(down, up, factors[0].shape[1], gate)
        return Linear(self._ops.weight(matrices, joined), low_rank)

    def experts(self, each: Sequence[Parts], inputs: Span, gate: Gate = Gate.NONE) -> Any:
        return self._ops.weight(self._fuse(each, inputs, self.quantize), None, gate)

    def router(self, parts: Parts, inputs: Span) -> Any:
        """Never quantised here: it is small, and a near tie decides which experts run."""
        return self._ops.weight(self._fuse([parts], inputs, None))

    def table(self, name: str, tokens: Span, width: int) -> Any:
        """An embedding or an output layer. FP8's three mantissa bits are too few for logits."""
        parts = [self._matrix(name, tokens, Span.whole(width), torch.int8)]
        if tokens.partial:
            values, scales = parts[0].values[:1], parts[0].scales
            parts.append(Matrix(torch.zeros_like(values), None if scales is None else scales[:1]))
        return self._ops.weight(self._join([parts]))

    def cache_scales(self, attention: str) -> tuple[float, float]:
        """Of an FP8 cache's keys and values. Of scales for each head, the largest serves all."""

        def scale(kind: str) -> float:
            names = (f"{attention}.{pattern.format(kind)}" for pattern in _CACHE_SCALES)
            name = next((name for name in names if name in self._tensors), None)
            found = 1.0 if name is None else float(self._tensors.read(name).float().max())
            return found if 0 < found < math.inf else 1.0  # a failed calibration leaves 0 or NaN

        return scale("k"), scale("v")

    def tie(self, first: str, second: str, *shape: int) -> tuple[str, str]:
        """The tables to read for two tied ones. As in transformers, two that differ stay apart."""
        stored = [name for name in (first, second) if f"{name}.weight" in self._tensors] or [first]
        if len(stored) == 2:
            one, other = (self._tensors.read(f"{name}.weight", shape) for name in stored)
            if one.itemsize == 1 or other.itemsize == 1 or not torch.equal(one, other):
                return first, second
        return stored[0], stored[0]

    def finish(self) -> None:
        """A tensor that nothing read means a model other than the one that we built."""
        self.adapters.finish()
        unread = [name for name in self._tensors.close() if not name.endswith(_SPARE)]
        if unread := [n for n in unread if not n.removeprefix("model.").startswith(_NOT_FOR_TEXT)]:
            raise StartupError(f"the checkpoint has {unread[0]}, which config.json has no use for")

    def _fuse(
        self, each: Sequence[Parts], inputs: Span, narrow: torch.dtype | None
    ) -> list[Matrix]:
        read = [[self._matrix(name, n, inputs, narrow) for name, n in p] for p in each]
        return self._join(read)

    def _join(self, read: list[list[Matrix]]) -> list[Matrix]:
        """One matrix for each set of parts, all in one format. Every part keeps its own scales."""
        scales = [matrix.scales for parts in read for matrix in parts]
        mixed = any(scale is None for scale in scales)
        groups = max((scale[0].numel() for scale in scales if scale is not None), default=1)
        fused = []
        while read:
            parts = read.pop(0)
            if mixed:
                fused.append(Matrix(torch.cat([self._widened(part) for part in parts])))
                continue
            codes = torch.cat([part.values.view(torch.uint8) for part in parts])
            columns = [p.scales.view(len(p.values), -1) for p in parts if p.scales is not None]
            joined = torch.cat([column.expand(-1, groups) for column in columns]).squeeze(1)
            fused.append(Matrix(codes.view(parts[0].values.dtype), joined))
            self.weight_bytes += joined.nbytes
        self.weight_bytes += sum(matrix.values.nbytes for matrix in fused)
        return fused

    def _matrix(self, name: str, outputs: Span, inputs: Span, narrow: torch.dtype | None) -> Matrix:
        """A row is rounded before it is cut, so the weights are the same at any number of ranks."""
        matrix = self._rows(name, outputs, inputs.total, narrow)
        if not inputs.partial:
            return matrix
        scales, (start, stop, _) = matrix.scales, inputs
        if scales is not None and scales.ndim == 2:
            if start % GROUP or (stop % GROUP and stop < inputs.total):
                raise StartupError(
                    f"the checkpoint's {name} has a scale for each {GROUP} inputs, and this "
                    "tensor_parallel_size would cut between two of them: take a smaller one"
                )
            scales = scales[:, start // GROUP : ceil_div(stop, GROUP)].contiguous()
        return Matrix(matrix.values[:, start:stop].contiguous(), scales)

    def _rows(self, name: str, outputs: Span, inputs: int, narrow: torch.dtype | None) -> Matrix:
        shape, rows = (outputs.total, inputs), slice(outputs.start, outputs.stop)
        values = self._tensors.read(f"{name}.weight", shape)[rows]
        if values.dtype == FP8:
            if values.view(torch.int8).max() == 0x7F or values.view(torch.uint8).max() == 0xFF:
                raise StartupError(f"the checkpoint's {name}.weight holds NaN")
            matrix = Matrix(values, self._weight_scales(name, *shape)[rows])
            return matrix if self.quantize else Matrix(self._widened(matrix))
        if values.dtype not in _FLOATS:
            kind = str(values.dtype).removeprefix("torch.")
            raise StartupError(f"the checkpoint's {name}.weight is {kind}, which is not supported")
        if not self.quantize or self._stored or narrow is None:
            return Matrix(values.to(self._dtype))
        matrix = self._ops.quantize(values, narrow)
        if matrix.scales is not None and matrix.scales.isnan().any():
            raise StartupError(f"the checkpoint's {name}.weight holds NaN or infinity")
        return matrix

    def _weight_scales(self, layer: str, outputs: int, inputs: int) -> Tensor:
        """For each output, or each output and group. Despite one name, both kinds multiply."""
        name = f"{layer}.weight_scale_inv"
        name = name if name in self._tensors else f"{layer}.weight_scale"
        scales = self._scales(name)
        scales = scales.flatten(0, 1) if scales.ndim == 3 else scales  # of stacked experts
        found = [size for size in scales.shape if size > 1]
        for rows, columns in [
            *(self._stored.blocks if self._stored else ()),
            (outputs, inputs),
            (1, inputs),
        ]:
            grid = ceil_div(outputs, rows), ceil_div(inputs, columns)
            if found == [size for size in grid if size > 1]:
                by_row = scales.view(grid).repeat_interleave(rows, 0)[:outputs]
                if grid[1] == 1:
                    return by_row[:, 0]
                return by_row.repeat_interleave(columns // GROUP, 1)[:, : ceil_div(inputs, GROUP)]
        raise StartupError(
            f"the checkpoint's {name} is {list(scales.shape)}, which fits neither the weight's "
            f"{[outputs, inputs]} nor the blocks in its quantization_config"
        )

    def _scales(self, name: str) -> Tensor:
        stored = self._tensors.read(name)
        scales = stored.float()
        if not (stored.is_floating_point() and (scales.isfinite() & (scales >= 0)).all()):
            raise StartupError(f"the checkpoint's {name} is not a finite, positive float")
        return scales

    def _widened(self, matrix: Matrix) -> Tensor:
        if matrix.scales is None:
            return matrix.values
        return dequantize(matrix.values, matrix.scales).to(self._dtype)
