"""The row-by-row ops in Triton: embedding lookup, gather, norms, scale and gates.

The public functions launch the `Ops` methods of the same names.

Layout: a kernel that can write a buffer's FP8 copy takes one row in each program, since a token's
scale depends on the whole row.

Order of summation: only the norms sum, in an order that their width alone fixes.
"""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.gpu import low_bit
from octavo_kernels.gpu.jit import GROUP, Pointer, Value, kernel
from octavo_kernels.gpu.launch import Bucket, Launch, groups_of, pointers_of, row_block, scales_of
from octavo_kernels.gpu.primitives import (
    apply_gate,
    load_groups,
    offsets_of,
    soft_cap,
    store_codes,
    store_groups,
)
from octavo_kernels.ops import Columns, Gate, Rows
from octavo_kernels.reference import Weight

_ITEMS = tl.constexpr(16)
_MAX_BLOCK = 2048  # columns that norm-and-gate holds at once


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
    width: int,
    code_scales: Pointer,  # this and the next two are of a low-bit table
    code_offsets: Pointer,
    code_table: Pointer,
    BITS: tl.constexpr,
    SCALED: tl.constexpr,
) -> None:
    items = tl.program_id(0) * _ITEMS + tl.arange(0, _ITEMS)
    live, group = items < tl.load(count) * groups, items % groups
    token = tl.load(ids + items // groups, mask=live, other=0)
    sampled_id = tl.load(sampled + (-1 - token), mask=token < 0, other=0)
    token = tl.where(token < 0, tl.maximum(sampled_id, 0), token)
    scale = tl.load(scales + token // scale_rows * scale_groups + group % scale_groups)
    if BITS:
        form, row, run = (
            (table, code_scales, code_offsets, code_table),
            token[:, None],
            2 * group[:, None],
        )
        first = low_bit.load_run(form, row, run, groups, BITS, SCALED)
        second = low_bit.load_run(form, row, run + 1, groups, BITS, SCALED)
        values = tl.reshape(tl.permute(tl.join(first, second), 0, 2, 1), _ITEMS, GROUP)
        # A last group's offset must not reach the padding.
        values = tl.where(
            group[:, None] * GROUP + tl.arange(0, GROUP)[None, :] < width, values, 0.0
        )
    else:
        values = load_groups(table, token * groups + group, live)
    store_groups(out, items, live, values * scale[:, None])


@kernel
def _gather(
    out: Pointer,
    codes: Pointer,
    token_scales: Pointer,
    group_scales: Pointer,
    x: Pointer,
    index: Pointer,
    count: Pointer,
    groups: int,
    GROUPS: tl.constexpr,
) -> None:
    row, group = tl.program_id(0), tl.arange(0, GROUPS)
    if row >= tl.load(count):
        return
    values = load_groups(x, tl.load(index + row) * groups + group, group < groups)
    store_groups(out, row * groups + group, group < groups, values)
    store_codes(codes, token_scales, group_scales, row, groups, values)


@kernel
def _quantize(
    codes: Pointer,
    token_scales: Pointer,
    group_scales: Pointer,
    x: Pointer,
    count: Pointer,
    repeat: int,
    groups: int,
    GROUPS: tl.constexpr,
) -> None:
    row, group = tl.program_id(0), tl.arange(0, GROUPS)
    if row >= tl.load(count) * repeat:
        return
    values = load_groups(x, row * groups + group, group < groups)
    store_codes(codes, token_scales, group_scales, row, groups, values)


@kernel
def _rms_norm(
    out: Pointer,
    codes: Pointer,
    token_scales: Pointer,
    group_scales: Pointer,
    residual: Pointer,
    delta: Pointer,
    weight: Pointer,
    count: Pointer,
    groups: int,
    width: int,
    gain: float,
    eps: float,
    GROUPS: tl.constexpr,
) -> None:
    row, group = tl.program_id(0), tl.arange(0, GROUPS)
    if row >= tl.load(count):
        return
    items, live, inside = row * groups + group, group < groups, offsets_of(group) < width
    x = load_groups(residual, items, live)
    if delta is not None:
        x += load_groups(delta, items, live) * gain
        store_groups(residual, items, live, x)
    factor = tl.rsqrt(tl.sum(tl.sum(x * x, axis=1), axis=0) / width + eps)
    x = tl.where(inside, x * factor * tl.load(weight + offsets_of(group), mask=inside), 0.0)
    store_groups(out, items, live, x)
    store_codes(codes, token_scales, group_scales, row, groups, x)


@kernel
def _scale(data: Pointer, count: Pointer, groups: int, factor: float, CAP: tl.constexpr) -> None:
    items = tl.program_id(0) * _ITEMS + tl.arange(0, _ITEMS)
    live = items < tl.load(count) * groups
    store_groups(data, items, live, soft_cap(load_groups(data, items, live) * factor, CAP))


@kernel
def _add_and_gate(
    out: Pointer,
    codes: Pointer,
    token_scales: Pointer,
    group_scales: Pointer,
    x: Pointer,
    delta: Pointer,
    count: Pointer,
    groups: int,
    x_groups: int,
    GATE: tl.constexpr,
    UP: tl.constexpr,  # the column of `x` at which the up projection starts
    GROUPS: tl.constexpr,
) -> None:
    row, group = tl.program_id(0), tl.arange(0, GROUPS)
    if row >= tl.load(count):
        return
    sources, live = row * x_groups + group, group < groups
    total = load_groups(x, sources, live)
    if delta is not None:
        total += load_groups(delta, sources, live)
    if GATE:
        inside, second = offsets_of(group) < UP, offsets_of(sources) + UP
        up = tl.load(x + second, mask=inside, other=0.0).to(tl.float32)
        if delta is not None:
            up += tl.load(delta + second, mask=inside, other=0.0).to(tl.float32)
        total = tl.where(inside, apply_gate(total, up, GATE), 0.0)
    store_groups(out, row * groups + group, live, total)
    store_codes(codes, token_scales, group_scales, row, groups, total)


@triton.jit
def _group_of(data: Pointer, LAYOUT: tl.constexpr) -> Value:
    """Returns where this program's token and group begin in a view. See `_layout_of`."""
    token = tl.program_id(0).to(tl.int64)
    return data + token * LAYOUT[0] + LAYOUT[1] + tl.program_id(1) * LAYOUT[2]


@kernel
def _norm_and_gate(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    gates: Pointer,
    count: Pointer,
    eps: float,
    OUT: tl.constexpr,
    X: tl.constexpr,
    GATES: tl.constexpr,
    GATE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if tl.program_id(0) >= tl.load(count):
        return
    out, x, lanes = _group_of(out, OUT), _group_of(x, X), tl.arange(0, BLOCK)
    if weight is not None:
        squares = tl.zeros((BLOCK,), tl.float32)
        for first in range(0, SIZE, BLOCK):
            part = tl.load(x + first + lanes, first + lanes < SIZE, 0.0).to(tl.float32)
            squares = tl.fma(part, part, squares)
        factor = tl.rsqrt(tl.sum(squares) / SIZE + eps)
    for first in range(0, SIZE, BLOCK):
        at = first + lanes
        y = tl.load(x + at, at < SIZE, 0.0).to(tl.float32)
        if weight is not None:
            y = y * factor * tl.load(weight + tl.program_id(1) * SIZE + at, at < SIZE, 0.0)
        if gates is not None:
            gate = tl.load(_group_of(gates, GATES) + at, at < SIZE, 0.0).to(tl.float32)
            y = apply_gate(gate, y, GATE)
        tl.debug_barrier()  # where a block is small, several warps read each element
        tl.store(out + at, y.to(out.dtype.element_ty), at < SIZE)


def embed(bucket: Bucket, out: Rows, table: Weight, ids: Tensor, sampled: Tensor) -> list[Launch]:
    tensors = out.data, bucket.pointer_to(table.values), table.scales, ids, sampled, out.count
    sizes = groups_of(out), table.scale_rows, table.scales.shape[3], out.width
    pointers, constants = low_bit.pointers_and_constants(table)
    return [Launch(_embed, bucket.grid(out, _ITEMS), *tensors, *sizes, *pointers, **constants)]


def gather(bucket: Bucket, out: Rows, x: Rows, index: Tensor) -> list[Launch]:
    arguments = *pointers_of(out), x.data, index, out.count, groups_of(out)
    return [Launch(_gather, (bucket.rows(out),), *arguments, **row_block(out))]


def quantize(bucket: Bucket, rows: Rows) -> list[Launch]:
    """Brings a buffer's FP8 copy up to date, if it has one. This is a part of other ops."""
    if rows.codes is None:
        return []
    arguments = rows.codes, *scales_of(rows), rows.data, rows.count, rows.repeat, groups_of(rows)
    return [Launch(_quantize, (bucket.rows(rows),), *arguments, **row_block(rows))]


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
    return [Launch(_rms_norm, (bucket.rows(out),), *tensors, *sizes, gain, eps, **row_block(out))]


def scale(bucket: Bucket, rows: Rows, factor: float, cap: float = 0.0) -> list[Launch]:
    arguments = rows.data, rows.count, groups_of(rows), float(factor)
    launch = Launch(_scale, bucket.grid(rows, _ITEMS), *arguments, CAP=float(cap))
    return [launch, *quantize(bucket, rows)]


def add_and_gate(
    bucket: Bucket, out: Rows, x: Rows, delta: Rows | None, gate: Gate
) -> list[Launch]:
    """Launches `Ops.add_and_gate`, or with no `delta` only the gate."""
    arguments = *pointers_of(out), x.data, delta and delta.data, out.count
    sizes = groups_of(out), groups_of(x)
    constants = {"GATE": gate.value, "UP": x.width // 2 if gate else 0} | row_block(out)
    return [Launch(_add_and_gate, (bucket.rows(out),), *arguments, *sizes, **constants)]


def norm_and_gate(
    bucket: Bucket,
    out: Columns,
    x: Columns,
    weight: Tensor | None = None,
    eps: float = 0.0,
    gates: Columns | None = None,
    gate: Gate = Gate.NONE,
) -> list[Launch]:
    """Launches `Ops.norm_and_gate`, with a program for each token and group."""
    block = min(triton.next_power_of_2(x.size), _MAX_BLOCK)
    launch = Launch(
        _norm_and_gate,
        (bucket.rows(out.rows) // out.rows.repeat, x.groups),
        out.rows.data,
        x.rows.data,
        weight,
        gates and gates.rows.data,
        out.rows.count,
        float(eps),
        OUT=_layout_of(out),
        X=_layout_of(x),
        GATES=gates and _layout_of(gates),
        GATE=gate.value,
        SIZE=x.size,
        BLOCK=block,
        num_warps=max(1, block // 256),
    )
    return [launch, *quantize(bucket, out.rows)]


def _layout_of(columns: Columns) -> tuple[int, int, int]:
    """A view's offsets. As constants, they let the compiler see how its loads are aligned."""
    return columns.token_stride, columns.start, columns.stride
