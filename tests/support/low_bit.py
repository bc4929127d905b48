"""Random low-bit matrices of every coding, and their weights by the definition."""

import torch

from octavo.models.quantization.fp4 import E2M1
from octavo_kernels.ops import Coding, Matrix, ceil_div

# For each: the coding, whether it has offsets, and whether its inputs are in another order.
KINDS = {
    "4 bits": (Coding(4, 32), False, False),
    "4 bits, offsets, reordered": (Coding(4, 128), True, True),
    "5 bits, offsets": (Coding(5, 32), True, False),
    "6 bits": (Coding(6, 16), False, False),
    "8 bits": (Coding(8, 64), False, False),
    "FP4": (Coding(4, 16, E2M1), False, False),
}
CPU_KINDS = KINDS | {"W8A8": (None, False, False)}


def random_matrix(outputs, inputs, coding, has_offsets=False, is_reordered=False):
    """Its scales are exact in float16, and its weights are about 1 / sqrt(inputs).

    With no coding, it is a W8A8 matrix.
    """
    if coding is None:
        grouped = random_matrix(outputs, inputs, Coding(8, inputs))
        return Matrix(grouped.values, grouped.scales[:, 0].contiguous(), int8_inputs=True)
    half = 2 ** (coding.bits - 1)
    codes = torch.randint(-half, half, (outputs, inputs), dtype=torch.int8)
    size = 2.0 ** -int(half * inputs**0.5).bit_length()
    scales, offsets = (
        (torch.randint(-128, 128, (outputs, ceil_div(inputs, coding.group))) / 64 * size * factor)
        for factor in (1, half)
    )
    order = torch.randperm(inputs) if is_reordered else None
    return Matrix(codes, scales, coding, offsets if has_offsets else None, order)


def random_k_quant(outputs, inputs, coding, has_offsets):
    """Like `random_matrix`, with scales that are multiples of those of their super-blocks."""
    codes, half = random_matrix(outputs, inputs, coding).values, 2 ** (coding.bits - 1)
    supers = torch.randn(outputs, inputs // 256, 1, 2) * torch.tensor([1 / half, 1]) / 2000
    supers = supers.half() * (torch.rand(supers.shape) > 0.1)
    multipliers = torch.randint(-128, 128, (outputs, inputs // 256, 256 // coding.group, 2))
    scales, minimums = (supers.float() * multipliers).flatten(1, 2).unbind(2)
    offsets = minimums + half * scales if has_offsets else None
    return Matrix(codes, scales, coding, offsets, None, supers[:, :, 0])


def weights_of(matrix):
    codes, coding = matrix.values.long(), matrix.coding
    if coding is None:
        return codes.double() * matrix.scales[:, None]
    levels = torch.tensor(coding.table)[codes + 8] if coding.table else codes
    group = torch.arange(codes.shape[1]) // coding.group
    stored = levels.double() * matrix.scales[:, group]
    if matrix.offsets is not None:
        stored += matrix.offsets[:, group]
    if matrix.order is None:
        return stored
    weights = torch.empty_like(stored)
    weights[:, matrix.order] = stored
    return weights
