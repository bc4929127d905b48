"""Quantises a checkpoint's float weights as they load."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo.models.loader.matrices import from_low_bit_rows
from octavo.models.quantization import bitsandbytes, int4
from octavo_kernels.ops import CODE_GROUPS, FP8, Coding, Matrix, Ops

if TYPE_CHECKING:
    from octavo.models.loader.weight_cache import WeightCache


@dataclass(frozen=True)
class Quantizer:
    """Quantises one model's matrices as the setting `quantization` says."""

    ops: Ops[Any, Any]
    quantization: str
    layers: int  # of the decoder
    cache: "WeightCache | None" = None  # of what earlier starts have quantised

    def __call__(self, name: str, rows: object, values: Tensor, is_table: bool) -> Matrix:
        """Quantises some `rows` of a layer. If they are cached, their mapped file is never read."""
        if not self.cache:
            return self._quantize(name, values, is_table)
        key = name, rows, list(values.shape), is_table
        return self.cache.matrix(
            key, self.ops.device, lambda: self._quantize(name, values, is_table)
        )

    def _quantize(self, name: str, values: Tensor, is_table: bool) -> Matrix:
        """Where the kernels' groups do not fit a layer's inputs, it gets int8.

        So does a table under FP8 or bitsandbytes, whose few levels are too coarse for logits.
        """
        target: torch.dtype | Coding = torch.int8
        has_groups = not values.shape[1] % CODE_GROUPS[0]
        if self.quantization == "int4" and has_groups:
            bits = int4.TABLE_BITS if is_table else int4.bits_of_layer(name, self.layers)
            target = Coding(bits, int4.GROUP)
        elif self.quantization == "fp8" and not is_table:
            target = FP8
        elif self.quantization in ("nf4", "fp4") and has_groups and not is_table:
            rows = bitsandbytes.quantize(values.to(self.ops.device).contiguous(), self.quantization)
            return from_low_bit_rows(f"{name}.weight", rows, values.dtype)
        return quantize_weight(self.ops, f"{name}.weight", values, target)


def quantize_weight(
    ops: Ops[Any, Any], name: str, values: Tensor, target: torch.dtype | Coding
) -> Matrix:
    """Rounds a weight to FP8, int8 or low-bit integers. Refuses NaN and infinity."""
    matrix = ops.quantize(values, target)
    if matrix.scales is not None and not matrix.scales.isfinite().all():
        raise StartupError(f"the checkpoint's {name} holds NaN or infinity")
    return matrix
