"""The row-by-row ops in Triton: embedding lookup, gather, RMSNorm, scale and add-and-gate.

The public functions launch the `Ops` methods of the same names.

Order of summation: only RMSNorm sums. One program takes one row, in blocks of a fixed size.
"""

import triton.language as tl
from torch import Tensor

from octavo_kernels.gpu.jit import GROUP, Pointer, kernel
from octavo_kernels.gpu.launch import Bucket, Launch, groups_of, pointers_of
from octavo_kernels.gpu.primitives import activate, load_groups, offsets_of, soft_cap, store_groups
from octavo_kernels.ops import Gate, Rows
from octavo_kernels.reference import Weight

_ITEMS = tl.constexpr(16)
_NORM_GROUPS = tl.constexpr(32)


@kernel
def _embed(
    out: Pointer,
    table: Pointer,
    scales: Pointer,
    ids: Pointer,
    sampled: Pointer,
    count: Pointer,
    groups: int,
    scale_rows: int,
    scale_groups: int,
) -> None:
    items = tl.program_id(0) * _ITEMS + tl.arange(0, _ITEMS)
    live, group = items < tl.load(count) * groups, items % groups
    token = tl.load(ids + items // groups, mask=live, other=0)
    sampled_id = tl.load(sampled + (-1 - token), mask=token < 0, other=0)
    token = tl.where(token < 0, tl.maximum(sampled_id, 0), token)
    scale = tl.load(scales + token // scale_rows * scale_groups + group % scale_groups)
    values = load_groups(table, token * groups + group, live) * scale[:, None]
    store_groups(out, None, None, items, live, values)


@kernel
def _gather(
    out: Pointer,
    codes: Pointer,
    scales: Pointer,
    x: Pointer,
    index: Pointer,
    count: Pointer,
    groups: int,
) -> None:
    items = tl.program_id(0) * _ITEMS + tl.arange(0, _ITEMS)
    live, sources = items < tl.load(count) * groups, items
    if index is not None:
        sources = tl.load(index + items // groups, mask=live, other=0) * groups + items % groups
    store_groups(out, codes, scales, items, live, load_groups(x, sources, live))


@kernel
def _rms_norm(
    out: Pointer,
    codes: Pointer,
    scales: Pointer,
    residual: Pointer,
    delta: Pointer,
    weight: Pointer,
    count: Pointer,
    groups: int,
    width: int,
    gain: float,
    eps: float,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    squares = tl.zeros((_NORM_GROUPS, GROUP), tl.float32)
    for first in range(0, groups, _NORM_GROUPS):
        group = first + tl.arange(0, _NORM_GROUPS)
        x = load_groups(residual, row * groups + group, group < groups)
        if delta is not None:
            x += load_groups(delta, row * groups + group, group < groups) * gain
            store_groups(residual, None, None, row * groups + group, group < groups, x)
        squares = tl.fma(x, x, squares)
    factor = tl.rsqrt(tl.sum(tl.sum(squares, axis=1), axis=0) / width + eps)
    tl.debug_barrier()  # another thread may read back what this one stored
    for first in range(0, groups, _NORM_GROUPS):
        group = first + tl.arange(0, _NORM_GROUPS)
        inside = offsets_of(group) < width
        x = load_groups(residual, row * groups + group, group < groups)
        x = tl.where(inside, x * factor * tl.load(weight + offsets_of(group), mask=inside), 0.0)
        store_groups(out, codes, scales, row * groups + group, group < groups, x)


@kernel
def _scale(
    data: Pointer,
    codes: Pointer,
    scales: Pointer,
    count: Pointer,
    groups: int,
    factor: float,
    CAP: tl.constexpr,
) -> None:
    items = tl.program_id(0) * _ITEMS + tl.arange(0, _ITEMS)
    live = items < tl.load(count) * groups
    values = soft_cap(load_groups(data, items, live) * factor, CAP)
    store_groups(data, codes, scales, items, live, values)


@kernel
def _add_and_gate(
    out: Pointer,
    codes: Pointer,
    scales: Pointer,
    x: Pointer,
    delta: Pointer,
    count: Pointer,
    groups: int,
    x_groups: int,
    width: int,
    GATE: tl.constexpr,
) -> None:
    items = tl.program_id(0) * _ITEMS + tl.arange(0, _ITEMS)
    live, sources = items < tl.load(count) * groups, items // groups * x_groups + items % groups
    total = load_groups(x, sources, live) + load_groups(delta, sources, live)
    if GATE:
        inside = live[:, None] & (offsets_of(items % groups) < width)
        second = offsets_of(sources) + width
        up = tl.load(x + second, mask=inside, other=0.0).to(tl.float32)
        up += tl.load(delta + second, mask=inside, other=0.0).to(tl.float32)
        total = tl.where(inside, activate(total, GATE) * up, 0.0)
    store_groups(out, codes, scales, items, live, total)


def embed(bucket: Bucket, out: Rows, table: Weight, ids: Tensor, sampled: Tensor) -> list[Launch]:
    tensors = out.data, bucket.pointer_to(table.values), table.scales, ids, sampled, out.count
    sizes = groups_of(out), table.scale_rows, table.scales.shape[3]
    return [Launch(_embed, bucket.grid(out, _ITEMS), *tensors, *sizes)]


def gather(bucket: Bucket, out: Rows, x: Rows, index: Tensor | None) -> list[Launch]:
    """Launches `Ops.gather`. With no index it copies each row, which refreshes the FP8 codes."""
    arguments = *pointers_of(out), x.data, index, out.count, groups_of(out)
    return [Launch(_gather, bucket.grid(out, _ITEMS), *arguments)]


def rms_norm(
    bucket: Bucket,
    out: Rows,
    residual: Rows,
    delta: Rows | None,
    weight: Tensor,
    eps: float,
    gain: float = 1.0,
) -> list[Launch]:
    tensors = *pointers_of(out), residual.data, delta and delta.data, weight, out.count
    sizes = groups_of(out), out.width
    return [Launch(_rms_norm, (bucket.rows(out),), *tensors, *sizes, gain, eps, num_warps=8)]


def scale(bucket: Bucket, rows: Rows, factor: float, cap: float = 0.0) -> list[Launch]:
    arguments = *pointers_of(rows), rows.count, groups_of(rows), float(factor)
    return [Launch(_scale, bucket.grid(rows, _ITEMS), *arguments, CAP=float(cap))]


def add_and_gate(bucket: Bucket, out: Rows, x: Rows, delta: Rows, gate: Gate) -> list[Launch]:
    tensors = *pointers_of(out), x.data, delta.data, out.count
    sizes = groups_of(out), groups_of(x), out.width
    return [Launch(_add_and_gate, bucket.grid(out, _ITEMS), *tensors, *sizes, GATE=gate.value)]
