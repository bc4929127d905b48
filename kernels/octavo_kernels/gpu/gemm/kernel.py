"""The GEMM in Triton, for few rows, many rows and MoE experts, with the gated activation fused in.

Layout: weights are the left operand and tokens the right. Hopper's FP8 instruction needs 64 rows on
the left, so this way round it also serves 16 tokens, and a token goes through the same instruction
in any batch. A program multiplies its tokens by one tile of weights, or by a pair: the gate and up
projections of the same outputs, or two neighbouring tiles.

Order of summation: a step takes 128 bytes of each weight row, or 64 low-bit weights, which are
dequantised to bfloat16. Each step is a fresh dot, since the FP8 accumulator keeps only some 13
bits, and the steps are added in float32 from first to last.
Split-K keeps that order: programs store each step's product, and the last to finish adds them all.
So neither the tile nor the number of splits changes a bit.
"""

import torch
import triton
import triton.language as tl

from octavo_kernels.gpu import low_bit, rowwise
from octavo_kernels.gpu.gemm.tiles import GemmShape, Tile
from octavo_kernels.gpu.jit import GROUP, Pointer, Value, kernel
from octavo_kernels.gpu.launch import ALL_REGISTERS, Bucket, Launch, groups_of, scales_of
from octavo_kernels.gpu.primitives import apply_gate, arrives_last, find_tile, to_bf16
from octavo_kernels.ops import Routing, Rows, ceil_div
from octavo_kernels.reference import Weight

_SWIZZLE_TILES = 16  # token tiles that read one weight tile at about the same time, and so from L2
_STEPS_IN_FLIGHT = tl.constexpr(16)  # stored products that split-K's last program loads at once


@triton.jit
def _token_rows(
    pairs: Pointer, experts: Value, first: Value, end: Value, TOKENS: tl.constexpr
) -> Value:
    """Returns the row of `out` for each of a tile's tokens, [1, TOKENS]. Spares repeat the last."""
    rows = tl.minimum(first + tl.arange(0, TOKENS), end - 1)[None, :]
    if pairs is not None:
        rows = tl.load(pairs + experts + 1 + rows)
    return rows


@triton.jit
def _product(
    form: Value,
    weight_row: Value,
    step: Value,
    groups: Value,
    tokens: Value,
    OUTPUTS: tl.constexpr,
    BITS: tl.constexpr,
    SCALED: tl.constexpr,
) -> Value:
    """Multiplies one step of one tile of weights, with an accumulator that starts at zero."""
    lanes, inputs = tl.arange(0, OUTPUTS)[:, None], tl.arange(0, tokens.shape[0])[None, :]
    if BITS:
        values = low_bit.load_run(form, weight_row + lanes, step, groups, BITS, SCALED)
        values = values.to(tl.bfloat16)
    else:
        stride = groups * GROUP
        first = form[0] + weight_row.to(tl.int64) * stride + step * tokens.shape[0]
        values = tl.load(first + (lanes * stride + inputs))
        if tokens.dtype == tl.bfloat16:
            values = to_bf16(values)
    return tl.dot(values, tokens)


@triton.jit
def _load_tokens(
    x: Pointer, order: Pointer, starts: Value, step: Value, STEP: tl.constexpr
) -> Value:
    """Loads one step of the tokens' inputs, [STEP, tokens], in the weight's order."""
    inputs = tl.arange(0, STEP)[:, None]
    if order is None:
        at = x + step * STEP + (starts + inputs)
    else:
        at = x + (starts + tl.load(order + step * STEP + inputs))
    return tl.load(at)


@triton.jit
def _add_step(
    total: Value,
    product: Value,
    scales: Value,
    sources: Value,
    weight_row: Value,
    group: Value,
    SCALE_ROWS: tl.constexpr,
) -> Value:
    """Adds a step's product to the total, times the scales that change from step to step.

    It is an fma even with no scales. Triton may fold a plain addition into the dot's accumulator.
    """
    group_scales, block_scales, groups = scales
    scale = tl.full((1, 1), 1.0, tl.float32)
    if group_scales is not None:
        scale = tl.load(group_scales + sources * groups + group)
    if block_scales is not None:
        if SCALE_ROWS == 1:
            weight_row += tl.arange(0, total.shape[0])[:, None]
        scale *= tl.load(block_scales + weight_row // SCALE_ROWS * groups + group)
    return tl.fma(product, tl.broadcast_to(scale, total.shape), total)


@triton.jit
def _tile_offsets(OUTPUTS: tl.constexpr, TOKENS: tl.constexpr) -> Value:
    """Returns the offsets of one stored product of split-K, whose layout is [token, output]."""
    return tl.arange(0, OUTPUTS)[:, None] + tl.arange(0, TOKENS)[None, :] * OUTPUTS


@triton.jit
def _add_stored_steps(
    products: Pointer,
    tokens: Value,
    scales: Value,
    sources: Value,
    weight_row: Value,
    groups: Value,
    SCALE_ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> Value:
    """Adds up the products that split-K stored for one tile of weights, from first to last."""
    total = tl.zeros((OUTPUTS, sources.shape[1]), tl.float32)
    products += _tile_offsets(OUTPUTS, sources.shape[1])
    token, steps = tl.arange(0, sources.shape[1])[None, :], groups * (GROUP // STEP)
    # Scales for each output and step take as many registers as the products do.
    in_flight: tl.constexpr = _STEPS_IN_FLIGHT // (
        2 if scales[1] is not None and SCALE_ROWS == 1 else 1
    )
    for first in range(0, steps, in_flight):
        for index in tl.static_range(in_flight):
            step = first + index
            live = token < tl.where(step < steps, tokens, 0)
            product = tl.load(products + step * total.numel, live, 0.0, cache_modifier=".cg")
            group = tl.minimum(step // (GROUP // STEP), groups - 1)
            total = _add_step(total, product, scales, sources, weight_row, group, SCALE_ROWS)
    return total


@triton.jit
def _scale_and_bias(
    total: Value,
    token_scales: Pointer,
    channel_scales: Pointer,
    bias: Pointer,
    sources: Value,
    weight_row: Value,
) -> Value:
    """Applies the scales that hold for all steps, and adds the bias."""
    lanes = tl.arange(0, total.shape[0])[:, None]
    if channel_scales is not None:
        total *= tl.load(channel_scales + weight_row + lanes)
    if token_scales is not None:
        total *= tl.load(token_scales + sources)
    return total + tl.load(bias + weight_row + lanes)


@triton.jit
def _store(
    out: Pointer, column: Value, starts: Value, live: Value, total: Value, as_float32: Value
) -> None:
    """Stores a tile of [outputs, tokens]. `starts` is the offset of each token's row."""
    at = starts + column + tl.arange(0, total.shape[0])[:, None]
    if as_float32:
        tl.store(out.to(tl.pointer_type(tl.float32)) + at, total, mask=live)
    else:
        tl.store(out + at, total.to(tl.bfloat16), mask=live)


@kernel
def _gemm(
    out: Pointer,
    x: Pointer,
    token_scales: Pointer,  # of x, if it is FP8 with a scale for each token
    group_scales: Pointer,  # of x, if it is FP8 with a scale for each token and group
    weights: Pointer,
    channel_scales: Pointer,  # of the weights, if they have a scale for each output
    block_scales: Pointer,  # of the weights, if they have scales for each group
    code_scales: Pointer,  # this and the next three are of low-bit weights
    code_offsets: Pointer,
    code_table: Pointer,
    order: Pointer,
    bias: Pointer,
    count: Pointer,
    pairs: Pointer,  # for a grouped GEMM, the routing's `sorted_pairs`
    products: Pointer,  # for split-K: [tile of out, tile of weights, step, token, output]
    counters: Pointer,  # for split-K: one for each tile of out
    splits: int,
    experts: int,
    groups: int,
    out_groups: int,
    float32_out: int,  # whether `out` is float32, not bfloat16
    PAIRS_PER_ROW: tl.constexpr,  # (token, expert) pairs that read one row of x
    SCALE_ROWS: tl.constexpr,  # outputs that share each of `block_scales`
    BITS: tl.constexpr,  # of low-bit weights, else 0
    SCALED: tl.constexpr,  # inputs that share each of `code_scales`
    GATE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    PAIRED: tl.constexpr,
    SPLIT_TOKENS: tl.constexpr,  # for split-K: the most tokens that a tile has in this bucket
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Computes one tile of `out`, or with split-K some of its steps."""
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if products is not None:
        tile //= splits
    if pairs is None:
        expert, first, end = tile * 0, tile * TOKENS, tl.load(count)
    else:
        expert, first, end = find_tile(pairs, experts, TOKENS, tile)
    if first >= end:
        return
    sources = _token_rows(pairs, experts, first, end, TOKENS) // PAIRS_PER_ROW

    # The second tile of a pair is `apart` rows of the weight after the first.
    width, column = out_groups * GROUP, tl.program_id(1) * OUTPUTS
    if GATE:
        weight_row, apart = expert * 2 * width + column, width
    else:
        column *= 2 if PAIRED else 1
        weight_row, apart = expert * width + column, OUTPUTS
    second_row, x_starts = weight_row + apart, sources * (groups * GROUP)
    form = weights, code_scales, code_offsets, code_table
    if order is not None:
        order += expert * groups * GROUP
    steps, scales = groups * (GROUP // STEP), (group_scales, block_scales, groups)

    if products is None:
        total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
        second = total
        for step in tl.range(0, steps, num_stages=STAGES):
            tokens, group = _load_tokens(x, order, x_starts, step, STEP), step // (GROUP // STEP)
            product = _product(form, weight_row, step, groups, tokens, OUTPUTS, BITS, SCALED)
            total = _add_step(total, product, scales, sources, weight_row, group, SCALE_ROWS)
            if PAIRED:
                product = _product(form, second_row, step, groups, tokens, OUTPUTS, BITS, SCALED)
                second = _add_step(second, product, scales, sources, second_row, group, SCALE_ROWS)
    else:
        index, split = tile * tl.num_programs(1) + tl.program_id(1), tl.program_id(0) % splits
        size: tl.constexpr = OUTPUTS * SPLIT_TOKENS
        products += index * (2 if PAIRED else 1) * steps * size
        places = products + _tile_offsets(OUTPUTS, TOKENS)
        live = first + tl.arange(0, TOKENS)[None, :] < end
        start, stop = split * steps // splits, (split + 1) * steps // splits
        for step in tl.range(start, stop, num_stages=STAGES):
            tokens = _load_tokens(x, order, x_starts, step, STEP)
            product = _product(form, weight_row, step, groups, tokens, OUTPUTS, BITS, SCALED)
            tl.store(places + step * size, product, live)
            if PAIRED:
                product = _product(form, second_row, step, groups, tokens, OUTPUTS, BITS, SCALED)
                tl.store(places + (steps + step) * size, product, live)
        if not arrives_last(counters + index, splits):
            return
        sources = _token_rows(pairs, experts, first, end, SPLIT_TOKENS) // PAIRS_PER_ROW
        total = _add_stored_steps(
            products, end - first, scales, sources, weight_row, groups, SCALE_ROWS, OUTPUTS, STEP
        )
        if PAIRED:
            products += steps * size
            second = _add_stored_steps(
                products,
                end - first,
                scales,
                sources,
                second_row,
                groups,
                SCALE_ROWS,
                OUTPUTS,
                STEP,
            )

    # `end >> 31` is 0. The compiler cannot know, and so works the rows out anew instead of holding
    # them in registers through the loop, which would spill.
    rows = _token_rows(pairs, experts, first + (end >> 31), end, total.shape[1])
    sources, starts = rows // PAIRS_PER_ROW, rows.to(tl.int64) * width
    stored = first + tl.arange(0, total.shape[1])[None, :] < end
    total = _scale_and_bias(total, token_scales, channel_scales, bias, sources, weight_row)
    if PAIRED:
        second = _scale_and_bias(second, token_scales, channel_scales, bias, sources, second_row)
        if GATE:  # rounded first, as when torch's GEMM writes them and another kernel gates them
            gate, up = total.to(tl.bfloat16).to(tl.float32), second.to(tl.bfloat16).to(tl.float32)
            total = apply_gate(gate, up, GATE)
        else:
            _store(out, column + apart, starts, stored, second, float32_out)
    _store(out, column, starts, stored, total, float32_out)


def launch_gemm(
    bucket: Bucket, tile: Tile, out: Rows, x: Rows, weight: Weight, routing: Routing | None = None
) -> list[Launch]:
    """Launches the GEMM with this tile, and then the quantisation of its output if that has any."""
    shape = GemmShape.of(bucket, out, x, weight, routing)
    if x.data.numel() >= 2**31:  # 64-bit offsets would not fit the largest tile's registers
        raise ValueError("a layer's input has over 2^31 values: lower max_num_batched_tokens")
    quantized, step = shape.operand_bytes == 1, GROUP.value // shape.weight_bytes
    token_tiles, output_tiles = shape.token_tiles(tile), shape.output_tiles(tile)
    swizzle = min(token_tiles, _SWIZZLE_TILES)
    products = counters = split_tokens = None
    if tile.splits > 1:
        split_tokens = min(tile.tokens, max(4, triton.next_power_of_2(shape.tokens)))
        floats = shape.steps * split_tokens * shape.outputs * (2 if shape.gated else 1)
        products = bucket.workspace.scratch(torch.float32, token_tiles * floats)
        counters = bucket.workspace.counters(token_tiles * output_tiles)
    code_pointers, code_constants = low_bit.pointers_and_constants(weight)
    gemm = Launch(
        _gemm,
        (swizzle * tile.splits, output_tiles, ceil_div(token_tiles, swizzle)),
        out.data.view(torch.bfloat16),
        x.codes if quantized else x.data,
        *(scales_of(x) if quantized else (None, None)),
        bucket.pointer_to(weight.values),
        *((None, weight.scales) if weight.scales.shape[3] > 1 else (weight.scales, None)),
        *code_pointers,
        weight.low_bit and weight.low_bit.order,
        weight.bias,
        out.count,
        routing and routing.sorted_pairs,
        products,
        counters,
        tile.splits,
        len(weight.values),
        groups_of(x),
        groups_of(out),
        int(out.data.dtype == torch.float32),
        PAIRS_PER_ROW=out.repeat // x.repeat,
        SCALE_ROWS=weight.scale_rows,
        **code_constants,
        GATE=weight.gate.value,
        OUTPUTS=tile.outputs,
        TOKENS=tile.tokens,
        PAIRED=tile.paired,
        SPLIT_TOKENS=split_tokens,
        STEP=step,
        STAGES=tile.stages,
        num_warps=tile.warps,
        **ALL_REGISTERS,
    )
    return [gemm, *rowwise.quantize(bucket, out)]
