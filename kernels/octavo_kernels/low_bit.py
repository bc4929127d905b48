"""Low-bit weights in torch: quantising to them, packing them, and reading them back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo_kernels.ops import GROUP, Coding, Matrix, ceil_div

PLANE_RUN = 64  # consecutive inputs whose bits lie in consecutive bytes of a plane
# `quantize` tries a group's largest weight at each of these multiples of the lowest code.
STRETCHES = tuple(1 + step / 40 for step in range(-5, 7))
_HALF_EXPONENT = 15  # float16 holds numbers below 2^16


class HalfScales(NamedTuple):
    """A matrix's scales and offsets as the kernels keep them: float16, times a factor for each row.

    The factor is a power of two, so scales that were float16, bfloat16 or FP8 lose nothing. Others
    keep 11 significant bits.
    """

    rows: Tensor
    scales: Tensor
    offsets: Tensor | None

    @classmethod
    def of(cls, matrix: Matrix) -> "HalfScales":
        assert matrix.scales is not None
        scales, offsets = matrix.scales, matrix.offsets
        largest = (scales if offsets is None else scales.abs().maximum(offsets.abs())).abs().amax(1)
        rows = torch.exp2(torch.frexp(largest.clamp(min=1e-25)).exponent.float() - _HALF_EXPONENT)
        half_offsets = None if offsets is None else (offsets / rows[:, None]).half().contiguous()
        return cls(rows, (scales / rows[:, None]).half().contiguous(), half_offsets)


def scale_multipliers(matrix: Matrix) -> Tensor:
    """Returns what a K-quant's `super_scales` are multiplied by, as int8 [outputs, groups, 2]."""
    assert matrix.coding and matrix.scales is not None and matrix.super_scales is not None
    scales, middle = matrix.scales, 2 ** (matrix.coding.bits - 1)
    minimums = scales * 0 if matrix.offsets is None else matrix.offsets - middle * scales
    super_blocks = matrix.super_scales.shape[1]
    both: Tensor = torch.stack([scales, minimums], 2).unflatten(1, (super_blocks, -1))
    both /= matrix.super_scales[:, :, None]
    return both.nan_to_num_(0, 0, 0).round_().clamp_(-128, 127).to(torch.int8).flatten(1, 2)


def dequantize(matrix: Matrix, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns a low-bit matrix's weights, with its inputs in their own order."""
    coding, inputs = matrix.coding, matrix.values.shape[1]
    assert coding and matrix.scales is not None
    if coding.table:
        table = torch.tensor(coding.table, dtype=dtype, device=matrix.values.device)
        weights = table[matrix.values.int() + 8]
    else:
        weights = matrix.values.to(dtype)
    weights *= matrix.scales.repeat_interleave(coding.group, 1)[:, :inputs]
    if matrix.offsets is not None:
        weights += matrix.offsets.repeat_interleave(coding.group, 1)[:, :inputs]
    return weights if matrix.order is None else weights[:, matrix.order.argsort()]


def quantize(values: Tensor, coding: Coding) -> tuple[Tensor, Tensor]:
    """Rounds rows to integer codes. Returns those, and the best of several scales for each group.

    The weight of the largest magnitude goes near the lowest code, which has no positive twin, so a
    scale may be negative. Each candidate's codes get their own least-squares scale.
    """
    inputs, lowest = values.shape[1], -(2 ** (coding.bits - 1))
    groups = pad(values, (0, -inputs % coding.group)).unflatten(1, (-1, coding.group))
    peak = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    factor = torch.where(peak.abs() > 1e-30, lowest / peak, 0)
    best, best_gain = factor, torch.full_like(factor, -1)

    def codes_and_scale(factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        codes = (groups * factor).round_().clamp_(lowest, -lowest - 1)
        product = (codes * groups).sum(2, keepdim=True)
        return codes, product / codes.square().sum(2, keepdim=True).clamp(min=1), product

    for stretch in STRETCHES:
        _, scale, product = codes_and_scale(factor * stretch)
        gain = scale * product  # by how much the squared error is below the sum of squares
        best, best_gain = (factor * stretch).where(gain > best_gain, best), gain.maximum(best_gain)
    codes, scale, _ = codes_and_scale(best)
    return codes.flatten(1)[:, :inputs].to(torch.int8), scale[..., 0]


def input_orders(matrices: Sequence[Matrix], padded: int) -> Tensor | None:
    """Returns each matrix's `order` as int32 [matrices, padded], or None if none has one."""
    if all(matrix.order is None for matrix in matrices):
        return None
    orders = torch.arange(padded, dtype=torch.int32).repeat(len(matrices), 1)
    for row, matrix in zip(orders, matrices, strict=True):
        if matrix.order is not None:
            row[: len(matrix.order)] = matrix.order
    return orders


def plane_bytes(inputs: int, bits: int) -> int:
    """Returns the size of a row in a plane that holds so many bits of each code."""
    return ceil_div(inputs * bits, 8 * PLANE_RUN) * PLANE_RUN


def to_planes(values: Tensor, bits: int) -> Tensor:
    """Packs signed codes into rows of bytes: a plane of their low four bits, then one of the rest.

    A row is padded to a multiple of `GROUP` inputs. Within a plane, a run of `PLANE_RUN` bytes
    holds that many inputs in its lowest bits, the next so many in its next bits, and so on.
    """
    codes = pad(values, (0, -values.shape[-1] % GROUP)).view(torch.uint8) + 2 ** (bits - 1)
    planes = []
    for part, width in (codes & 15, 4), (codes >> 4, bits - 4):
        if width:
            shape = -1, 8 // width, PLANE_RUN
            runs = pad(part, (0, -part.shape[-1] % (shape[1] * PLANE_RUN))).unflatten(-1, shape)
            planes.append((runs << _shifts(width, values)).sum(-2, dtype=torch.uint8).flatten(-2))
    return torch.cat(planes, -1)


def from_planes(planes: Tensor, bits: int, inputs: int) -> Tensor:
    """Returns the first `inputs` signed codes of rows that `to_planes` has packed."""

    def read(plane: Tensor, width: int) -> Tensor:
        runs: Tensor = plane.unflatten(-1, (-1, 1, PLANE_RUN)) >> _shifts(width, plane)
        return runs.bitwise_and(2**width - 1).flatten(-3)[..., :inputs]

    low_bytes = plane_bytes(inputs, 4)
    codes = read(planes[..., :low_bytes], 4)
    if bits > 4:
        codes = codes | read(planes[..., low_bytes:], bits - 4) << 4
    return codes.sub(2 ** (bits - 1)).view(torch.int8)


def _shifts(width: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8, device=like.device)[:, None]
