"""To one byte and back, in torch."""

import math

import torch
from torch import Tensor

from octavo_kernels.ops import FP8, GROUP

LARGEST_FP8 = 448


def widen(values: Tensor) -> Tensor:
    """As float32."""
    if values.dtype != FP8 or values.device.type != "cpu":
        return values.float()
    # torch casts FP8 element by element on CPUs. Its bits, moved into a float16, are value / 256.
    bits = values.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(256)


def dequantize(values: Tensor, scales: Tensor) -> Tensor:
    """Exactly, in float64. There is a scale for each row, or for each row and group."""
    scales = scales.view(len(values), -1)
    if scales.shape[1] > 1:
        scales = scales.repeat_interleave(GROUP, 1)[:, : values.shape[1]]
    return widen(values).double().mul_(scales)


def quantize_rows(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Weights: FP8 or int8 codes, and a scale for each row."""
    largest = values.abs().amax(1, keepdim=True).clamp(min=1e-20)
    largest += largest * 0  # infinity becomes NaN
    if dtype == torch.int8:
        return (values / (largest / 127)).round().to(dtype), largest[:, 0] / 127
    # Each scale within an octave lays FP8's uneven grid over a row differently.
    best, least_error = largest / LARGEST_FP8, torch.full_like(largest, math.inf)
    for step in range(16):
        scale = largest / LARGEST_FP8 * 2 ** (step / 16)
        error = (widen((values / scale).to(FP8)) * scale - values).norm(dim=1, keepdim=True)
        best, least_error = scale.where(error < least_error, best), error.minimum(least_error)
    return (values / best).to(FP8), best[:, 0]


def quantize_groups(values: Tensor) -> tuple[Tensor, Tensor]:
    """Activations in whole groups: FP8 codes, and a scale for each row and group."""
    groups = values.float().unflatten(1, (-1, GROUP))
    scales = groups.abs().amax(2).clamp(min=1e-20) / LARGEST_FP8
    return (groups / scales[..., None]).to(FP8).flatten(1), scales
