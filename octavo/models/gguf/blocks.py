"""Turns the blocks of GGUF's quantised types into low-bit rows, with their own codes and scales.

Each decoder takes bytes as [rows, blocks, bytes of a block]. It returns unsigned codes, and a scale
and perhaps a minimum for each group, such that a weight is code * scale + minimum. With no minimum,
the middle code stands for 0.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.models.quantization.weight_format import LowBitRows

_Decoded = tuple[Tensor, Tensor, Tensor | None]
_IQ4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_SLICE_BYTES = 1 << 20  # decoded at once, so that the steps' results stay in the CPU's cache


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[..., at : at + 2].contiguous().view(torch.float16).float()


def _fields(data: Tensor, run: int, bits: int) -> Tensor:
    """Unpacks runs of bytes. A run gives its lowest `bits` of each byte first, then the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    fields: Tensor = data.unflatten(-1, (-1, 1, run)) >> shifts & (2**bits - 1)
    return fields.flatten(-3)


def _q4_0(b: Tensor) -> _Decoded:
    return _fields(b[..., 2:], 16, 4), _half(b, 0), None


def _q4_1(b: Tensor) -> _Decoded:
    return _fields(b[..., 4:], 16, 4), _half(b, 0), _half(b, 2)


def _q5_0(b: Tensor) -> _Decoded:
    return _fields(b[..., 6:], 16, 4) | _fields(b[..., 2:6], 1, 1) << 4, _half(b, 0), None


def _q5_1(b: Tensor) -> _Decoded:
    return _fields(b[..., 8:], 16, 4) | _fields(b[..., 4:8], 1, 1) << 4, _half(b, 0), _half(b, 2)


def _q8_0(b: Tensor) -> _Decoded:
    return b[..., 2:] + 128, _half(b, 0), None


def _k_scales(b: Tensor) -> tuple[Tensor, Tensor]:
    """The eight scales and minimums of a Q4_K or Q5_K block, which are stored in six bits each."""
    first, second, low = b[..., 4:8], b[..., 8:12], b[..., 12:16]
    scales = torch.cat([first & 63, low & 15 | first >> 6 << 4], -1)
    minimums = torch.cat([second & 63, low >> 4 | second >> 6 << 4], -1)
    return _half(b, 0) * scales, -_half(b, 2) * minimums


def _q4_k(b: Tensor) -> _Decoded:
    return _fields(b[..., 16:], 32, 4), *_k_scales(b)


def _q5_k(b: Tensor) -> _Decoded:
    return _fields(b[..., 48:], 32, 4) | _fields(b[..., 16:48], 32, 1) << 4, *_k_scales(b)


def _q6_k(b: Tensor) -> _Decoded:
    codes = _fields(b[..., :128], 64, 4) | _fields(b[..., 128:192], 32, 2) << 4
    return codes, _half(b, 208) * b[..., 192:208].view(torch.int8), None


def _iq4_xs(b: Tensor) -> _Decoded:
    scales = _fields(b[..., 4:8], 1, 4) | _fields(b[..., 2:4], 1, 2) << 4
    return _fields(b[..., 8:], 16, 4), _half(b, 0) * (scales.float() - 32), None


class _Type(NamedTuple):
    decode: Callable[[Tensor], _Decoded]
    bits: int
    group: int = 32
    table: tuple[float, ...] | None = None
    super_scale_at: int | None = None  # the byte of a K-quant's block where its float16 scale is


_TYPES = {
    "Q4_0": _Type(_q4_0, 4),
    "Q4_1": _Type(_q4_1, 4),
    "Q5_0": _Type(_q5_0, 5),
    "Q5_1": _Type(_q5_1, 5),
    "Q8_0": _Type(_q8_0, 8),
    "Q4_K": _Type(_q4_k, 4, super_scale_at=0),
    "Q5_K": _Type(_q5_k, 5, super_scale_at=0),
    "Q6_K": _Type(_q6_k, 6, 16, super_scale_at=208),
    "IQ4_NL": _Type(_q4_0, 4, 32, _IQ4_LEVELS),
    "IQ4_XS": _Type(_iq4_xs, 4, 32, _IQ4_LEVELS, super_scale_at=0),
}


def decode(type_name: str, blocks: Tensor, inputs: int) -> LowBitRows:
    """Decodes rows of blocks, [rows, blocks, bytes of a block]."""
    kind, rows = _TYPES[type_name], len(blocks)
    codes, middle = torch.empty(rows, inputs, dtype=torch.uint8), 2 ** (kind.bits - 1)
    scales, offsets = torch.empty(rows, inputs // kind.group), None
    step = max(1, _SLICE_BYTES // inputs)
    for part in (slice(start, start + step) for start in range(0, rows, step)):
        unsigned, own_scales, minimums = kind.decode(blocks[part])
        torch.sub(unsigned.flatten(1), middle, out=codes[part])
        scales[part] = own_scales.flatten(1)
        if minimums is not None:
            offsets = torch.empty_like(scales) if offsets is None else offsets
            offsets[part] = (minimums + middle * own_scales).flatten(1)
    decoded = LowBitRows(codes.view(torch.int8), scales, kind.bits, kind.group, offsets, kind.table)
    if (at := kind.super_scale_at) is None:
        return decoded
    scale = _half(blocks, at)
    # Q4_K and Q5_K have a minimum next, which they subtract.
    minimum = scale * 0 if offsets is None else -_half(blocks, at + 2)
    return decoded._replace(super_scales=torch.cat([scale, minimum], 2).half())
