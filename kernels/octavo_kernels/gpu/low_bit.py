"""Dequantises low-bit weights within a Triton kernel. `low_bit.to_planes` gives their layout."""

from typing import Any

import triton
import triton.language as tl

from octavo_kernels import low_bit
from octavo_kernels.gpu.jit import GROUP, Pointer, Value
from octavo_kernels.reference import Weight

RUN = tl.constexpr(low_bit.PLANE_RUN)


@triton.jit
def load_run(
    form: Value, rows: Value, run: Value, groups: Value, BITS: tl.constexpr, SCALED: tl.constexpr
) -> Value:
    """Returns `RUN` consecutive inputs of some rows, in float32 and without the rows' own scales.

    `form` is the pointers to the codes, scales, offsets and table. `rows` is [rows, 1], and `run`
    is a scalar or has that shape. A row has `groups` * GROUP inputs, and `SCALED` share a scale.
    """
    codes, scales, offsets, table = form
    rows, lanes = rows.to(tl.int64), tl.arange(0, RUN)[None, :]
    runs_in_a_byte: tl.constexpr = 8 // (BITS - 4) if BITS > 4 else 1
    high_runs = tl.cdiv(2 * groups, runs_in_a_byte) if BITS > 4 else 0
    codes += rows * ((groups + high_runs) * RUN) + lanes
    code = tl.load(codes + run // 2 * RUN).to(tl.int32) >> run % 2 * 4 & 15
    if BITS > 4:
        high = tl.load(codes + (groups + run // runs_in_a_byte) * RUN).to(tl.int32)
        code |= (high >> run % runs_in_a_byte * (BITS - 4) & ((1 << BITS - 4) - 1)) << 4
    if table is None:  # noqa: SIM108
        values = (code - (1 << BITS - 1)).to(tl.float32)
    else:
        values = tl.load(table + code)
    at = rows * (groups * (GROUP // SCALED)) + run * RUN // SCALED
    values *= _spread(scales + at, lanes, SCALED)
    if offsets is not None:
        values += _spread(offsets + at, lanes, SCALED)
    return values


@triton.jit
def _spread(first: Pointer, lanes: Value, SCALED: tl.constexpr) -> Value:
    """Loads the scales of a run, and gives each of its inputs its own."""
    spread = tl.load(first).to(tl.float32)
    for index in tl.static_range(1, RUN // SCALED):
        spread = tl.where(lanes < index * SCALED, spread, tl.load(first + index).to(tl.float32))
    return spread


def pointers_and_constants(weight: Weight) -> tuple[tuple[Any, ...], dict[str, int]]:
    """Returns what a kernel needs for `load_run`, besides the codes. Other weights have 0 bits."""
    if not (form := weight.low_bit):
        return (None, None, None), {"BITS": 0, "SCALED": 0}
    constants = {"BITS": form.coding.bits, "SCALED": form.coding.group}
    return (form.scales, form.offsets, form.table), constants
