"""The one matmul, for few rows, many rows and experts, and the gated activation after it.

Weights are the left operand and tokens the right. Hopper's FP8 instruction needs 64 rows on the
left, so this way round it also serves 16 tokens, and a token meets the same instruction in any
batch.

Order of summation: a step takes 128 bytes of each weight row. With FP8 activations or block scales
each step is a fresh dot, which one fma scales and adds in float32, since the FP8 accumulator keeps
only some 13 bits. Otherwise the steps chain in the float32 accumulator. K is never split.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from octavo_kernels import ops
from octavo_kernels.gpu.blocks import (
    GROUP,
    activate,
    load_groups,
    locate,
    store_groups,
    to_bfloat16,
)
from octavo_kernels.gpu.launch import (
    ALL_REGISTERS,
    Bucket,
    Launch,
    Pointer,
    Value,
    groups_of,
    kernel,
    written,
)
from octavo_kernels.ops import FP8, Routing, Rows, ceil_div
from octavo_kernels.reference import Weight

_NEIGHBOURS = 16  # token tiles that take a weight tile at about the same time, and so from L2
_GATED_ITEMS = tl.constexpr(8)


@triton.jit
def _store(
    out: Pointer,
    tile: Value,
    plan: Pointer,
    experts: Value,
    first: Value,
    end: Value,
    groups: Value,
) -> None:
    rows = first + tl.arange(0, tile.shape[1])
    live = rows < end
    if plan is not None:
        rows = tl.load(plan + experts + 1 + rows, mask=live, other=0)
    at = (rows * groups).to(tl.int64)[None, :] * GROUP + tl.arange(0, tile.shape[0])[:, None]
    tl.store(out + at, tile, mask=live[None, :])


@kernel
def _matmul(
    out: Pointer,
    x: Pointer,
    x_scales: Pointer,
    weights: Pointer,
    weight_scales: Pointer,
    bias: Pointer,
    count: Pointer,
    plan: Pointer,
    experts: int,
    sharing: int,  # pairs that read one row of x
    groups: int,
    out_groups: int,
    exact: int,  # whether `out` is float32
    SCALE_ROWS: tl.constexpr,  # outputs that share each group's scale; 0 for one scale an output
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if plan is None:
        expert, first, end = tile * 0, tile * TOKENS, tl.load(count)
    else:
        expert, first, end = locate(plan, experts, TOKENS, tile)
    if first >= end:
        return
    sources = tl.minimum(first + tl.arange(0, TOKENS), end - 1)
    if plan is not None:
        sources = tl.load(plan + experts + 1 + sources) // sharing

    first_output = tl.program_id(1) * OUTPUTS
    base = expert.to(tl.int64) * out_groups * GROUP + first_output
    lanes, inputs = tl.arange(0, OUTPUTS), tl.arange(0, STEP)
    weights += base * groups * GROUP
    left = lanes[:, None] * groups * GROUP + inputs[None, :]
    right = sources.to(tl.int64)[None, :] * groups * GROUP + inputs[:, None]
    total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for step in tl.range(0, groups * (GROUP // STEP), num_stages=STAGES):
        w, tokens = tl.load(weights + step * STEP + left), tl.load(x + step * STEP + right)
        if x_scales is None:
            w = to_bfloat16(w)
        if x_scales is None and SCALE_ROWS == 0:
            total = tl.dot(w, tokens, total)
        else:
            group = step // (GROUP // STEP)
            scale = tl.full((1, 1), 1.0, tl.float32)
            if x_scales is not None:
                scale = tl.load(x_scales + sources * groups + group)[None, :]
            if SCALE_ROWS == GROUP:
                scale *= tl.load(weight_scales + base // GROUP * groups + group)
            elif SCALE_ROWS == 1:
                scale *= tl.load(weight_scales + (base + lanes) * groups + group)[:, None]
            total = tl.fma(tl.dot(w, tokens), tl.broadcast_to(scale, total.shape), total)

    if SCALE_ROWS == 0:
        total *= tl.load(weight_scales + base + lanes)[:, None]
    total += tl.load(bias + first_output + lanes)[:, None]
    if exact:
        exact_out = out.to(tl.pointer_type(tl.float32))
        _store(exact_out + first_output, total, plan, experts, first, end, out_groups)
    else:
        _store(out + first_output, total.to(tl.bfloat16), plan, experts, first, end, out_groups)


@kernel
def _gate(
    out: Pointer,
    codes: Pointer,
    scales: Pointer,
    x: Pointer,
    count: Pointer,
    repeat: int,
    groups: int,
    width: int,
    GATE: tl.constexpr,
) -> None:
    items = tl.program_id(0) * _GATED_ITEMS + tl.arange(0, _GATED_ITEMS)
    live = items < tl.load(count) * repeat * groups
    gates = items + items // groups * groups
    gate, up = load_groups(x, gates, live), load_groups(x, gates + groups, live)
    inside = (items % groups * GROUP)[:, None] + tl.arange(0, GROUP)[None, :] < width
    store_groups(out, codes, scales, items, live, tl.where(inside, activate(gate, GATE) * up, 0.0))


def linear(
    bucket: Bucket, out: Rows, x: Rows, weight: Weight, routing: Routing | None
) -> list[Launch]:
    if weight.values.shape[1] == 1:
        return [_multiply(bucket, out, x, weight, routing)]
    rows, groups = bucket.rows(out), groups_of(out)
    both = bucket.scratch(torch.bfloat16, 2 * out.data.numel()).view(len(out.data), -1)
    grid = (ceil_div(rows * groups, _GATED_ITEMS.value),)
    sizes = out.repeat, groups, out.width
    return [
        _multiply(bucket, replace(out, data=both), x, weight, routing),
        Launch(_gate, grid, *written(out), both, out.count, *sizes, GATE=weight.gate.value),
    ]


def _multiply(
    bucket: Bucket, out: Rows, x: Rows, weight: Weight, routing: Routing | None
) -> Launch:
    rows, width = bucket.rows(out), out.data.shape[1]
    owners = min(routing.experts, rows) if routing else 1
    quantized = x.codes is not None and weight.values.dtype == FP8
    operand = x.codes if quantized and x.codes is not None else x.data

    def tiles(tokens: int) -> int:
        return owners + (rows - owners) // tokens

    # An expert's share of a step is rarely above twice the mean.
    each = min(bucket.tokens, 2 * rows // owners) if routing else rows
    early, step = bucket.card.generation < 9, ops.GROUP // weight.values.itemsize
    # Two small tiles read the weights twice, from L2, which pays while half the card would idle.
    few = 32 if 2 * owners * width // 64 <= bucket.card.multiprocessors else 16
    outputs, tokens, warps, stages = (64, 16, 4, 8) if each <= few else (64, 64, 4, 5)
    if each >= 128 and tiles(128) * width // 128 >= 0.9 * bucket.card.multiprocessors:
        outputs, tokens, warps, stages = 128, 128, 8, 4
        # Half of that where the registers lack room: for widened weights before Hopper, and after
        # it for the scales, of which each thread needs every token's.
        if early and weight.values.itemsize < operand.itemsize:
            outputs = 64
        elif bucket.card.generation > 9 and quantized:
            tokens = 64
    stage_bytes = step * (outputs * weight.values.itemsize + tokens * operand.itemsize)
    # Before Hopper, the step in use is in registers and needs no buffer.
    stages = max(2, min(stages, int(0.8 * bucket.card.shared_bytes) // stage_bytes + early))
    neighbours = min(tiles(tokens), _NEIGHBOURS)
    return Launch(
        _matmul,
        (neighbours, width // outputs, ceil_div(tiles(tokens), neighbours)),
        out.data.view(torch.bfloat16),
        operand,
        x.scales if quantized else None,
        bucket.passed(weight.values),
        weight.scales,
        weight.bias,
        out.count,
        routing and routing.plan,
        len(weight.values),
        out.repeat // x.repeat,
        groups_of(x),
        groups_of(out),
        int(out.data.dtype == torch.float32),
        SCALE_ROWS=weight.scale_rows if weight.scales.shape[3] > 1 else 0,
        OUTPUTS=outputs,
        TOKENS=tokens,
        STEP=step,
        STAGES=stages,
        num_warps=warps,
        **ALL_REGISTERS,
    )
