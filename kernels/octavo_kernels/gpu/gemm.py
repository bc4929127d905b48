"""The GEMM in Triton, for few rows, many rows and MoE experts, and the gated activation after it.

Layout: weights are the left operand and tokens the right. Hopper's FP8 instruction needs 64 rows on
the left, so this way round it also serves 16 tokens, and a token goes through the same instruction
in any batch.

Order of summation: a step takes 128 bytes of each weight row. With FP8 activations or block scales,
each step is a fresh dot, which one fma scales and adds in float32, since the FP8 accumulator keeps
only some 13 bits. Otherwise the steps chain in the float32 accumulator. There is no split-K, so the
result is batch invariant.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from octavo_kernels.gpu.jit import GROUP, Pointer, Value, kernel
from octavo_kernels.gpu.launch import ALL_REGISTERS, Bucket, Launch, groups_of, pointers_of
from octavo_kernels.gpu.primitives import activate, find_tile, load_groups, store_groups, to_bf16
from octavo_kernels.ops import FP8, Routing, Rows, ceil_div
from octavo_kernels.reference import Weight

_SWIZZLE_TILES = 16  # token tiles that read one weight tile at about the same time, and so from L2
_GATED_ITEMS = tl.constexpr(8)


@triton.jit
def _store(
    out: Pointer,
    tile: Value,
    pairs: Pointer,
    experts: Value,
    first: Value,
    end: Value,
    groups: Value,
) -> None:
    """Stores a tile of [outputs, tokens]. With experts, rows go back to their unsorted order."""
    rows = first + tl.arange(0, tile.shape[1])
    live = rows < end
    if pairs is not None:
        rows = tl.load(pairs + experts + 1 + rows, mask=live, other=0)
    at = (rows * groups).to(tl.int64)[None, :] * GROUP + tl.arange(0, tile.shape[0])[:, None]
    tl.store(out + at, tile, mask=live[None, :])


@kernel
def _gemm(
    out: Pointer,
    x: Pointer,
    x_scales: Pointer,
    weights: Pointer,
    weight_scales: Pointer,
    bias: Pointer,
    count: Pointer,
    pairs: Pointer,
    experts: int,
    pairs_per_row: int,  # (token, expert) pairs that read one row of x
    groups: int,
    out_groups: int,
    float32_out: int,  # whether `out` is float32, not bfloat16
    SCALE_ROWS: tl.constexpr,  # outputs that share each group's scale; 0 for per-channel scales
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Computes one tile. Given `pairs`, a routing's `sorted_pairs`, it is a grouped GEMM."""
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if pairs is None:
        expert, first, end = tile * 0, tile * TOKENS, tl.load(count)
    else:
        expert, first, end = find_tile(pairs, experts, TOKENS, tile)
    if first >= end:
        return
    sources = tl.minimum(first + tl.arange(0, TOKENS), end - 1)
    if pairs is not None:
        sources = tl.load(pairs + experts + 1 + sources) // pairs_per_row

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
            w = to_bf16(w)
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
    if float32_out:
        out32 = out.to(tl.pointer_type(tl.float32))
        _store(out32 + first_output, total, pairs, experts, first, end, out_groups)
    else:
        _store(out + first_output, total.to(tl.bfloat16), pairs, experts, first, end, out_groups)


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
    """Computes activation(gate) * up, from rows that hold the gate and then the up projection."""
    items = tl.program_id(0) * _GATED_ITEMS + tl.arange(0, _GATED_ITEMS)
    live = items < tl.load(count) * repeat * groups
    gates = items + items // groups * groups
    gate, up = load_groups(x, gates, live), load_groups(x, gates + groups, live)
    inside = (items % groups * GROUP)[:, None] + tl.arange(0, GROUP)[None, :] < width
    store_groups(out, codes, scales, items, live, tl.where(inside, activate(gate, GATE) * up, 0.0))


def linear(
    bucket: Bucket, out: Rows, x: Rows, weight: Weight, routing: Routing | None = None
) -> list[Launch]:
    """Launches `Ops.linear`: the GEMM, and for a gated weight the activation after it."""
    if weight.values.shape[1] == 1:
        return [_gemm_launch(bucket, out, x, weight, routing)]
    gate_up = bucket.scratch(torch.bfloat16, 2 * out.data.numel()).view(len(out.data), -1)
    grid = bucket.grid(out, _GATED_ITEMS)
    sizes = out.repeat, groups_of(out), out.width
    return [
        _gemm_launch(bucket, replace(out, data=gate_up), x, weight, routing),
        Launch(_gate, grid, *pointers_of(out), gate_up, out.count, *sizes, GATE=weight.gate.value),
    ]


def _gemm_launch(
    bucket: Bucket, out: Rows, x: Rows, weight: Weight, routing: Routing | None
) -> Launch:
    """Chooses the GEMM's tile, warps and pipeline stages for a bucket."""
    rows, width = bucket.rows(out), out.data.shape[1]
    active_experts = min(routing.experts, rows) if routing else 1
    quantized = x.codes is not None and weight.values.dtype == FP8
    operand = x.codes if quantized and x.codes is not None else x.data

    def tiles(tokens: int) -> int:
        return active_experts + (rows - active_experts) // tokens

    # An expert's share of a step is rarely above twice the mean.
    expert_rows = min(bucket.tokens, 2 * rows // active_experts) if routing else rows
    before_hopper, step = bucket.gpu.generation < 9, GROUP.value // weight.values.itemsize
    # Two small tiles read the weights twice, from L2. That pays if half the GPU would idle.
    small_rows = 32 if 2 * active_experts * width // 64 <= bucket.gpu.multiprocessors else 16
    outputs, tokens, warps, stages = (64, 16, 4, 8) if expert_rows <= small_rows else (64, 64, 4, 5)
    if expert_rows >= 128 and tiles(128) * width // 128 >= 0.9 * bucket.gpu.multiprocessors:
        outputs, tokens, warps, stages = 128, 128, 8, 4
        # The tile is halved where registers run short: before Hopper for the widened weights, and
        # after Hopper for the scales, since each thread needs every token's.
        if before_hopper and weight.values.itemsize < operand.itemsize:
            outputs = 64
        elif bucket.gpu.generation > 9 and quantized:
            tokens = 64
    stage_bytes = step * (outputs * weight.values.itemsize + tokens * operand.itemsize)
    stages_that_fit = int(0.8 * bucket.gpu.shared_bytes) // stage_bytes
    if before_hopper:  # the step in use is in registers and needs no buffer
        stages_that_fit += 1
    stages = max(2, min(stages, stages_that_fit))
    swizzle = min(tiles(tokens), _SWIZZLE_TILES)
    return Launch(
        _gemm,
        (swizzle, width // outputs, ceil_div(tiles(tokens), swizzle)),
        out.data.view(torch.bfloat16),
        operand,
        x.scales if quantized else None,
        bucket.pointer_to(weight.values),
        weight.scales,
        weight.bias,
        out.count,
        routing and routing.sorted_pairs,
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
