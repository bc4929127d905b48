"""Causal attention over the paged cache, one body for prefill and decode.

A program has 64 query lanes: a few tokens of one sequence, times the heads that share a KV head.
Keys always come from the cache, in tiles at absolute positions.

Order of summation: each span of 256 positions starts a fresh softmax, and spans fold left to right
by `_fold`. A large step folds them in registers. A small one would leave most of the card idle, so
it spreads its spans over programs, and a second kernel folds them with the same function. A
position that a query may not see adds exactly zero.
"""

import torch
import triton
import triton.language as tl

from octavo_kernels.gpu import rowwise
from octavo_kernels.gpu.blocks import GROUP, LOG2E, capped, locate, store_groups, to_bfloat16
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
from octavo_kernels.ops import Batch, Rows, ceil_div
from octavo_kernels.reference import Cache

_LANES = tl.constexpr(64)
_SPAN = tl.constexpr(256)
_FLOOR = tl.constexpr(-1e30)  # a peak of -infinity would make NaN of a tile that nobody sees
_FOLD_ITEMS = tl.constexpr(2)


@triton.jit
def _fold(
    peak: Value, total: Value, sums: Value, new_peak: Value, new_total: Value, new_sums: Value
) -> Value:
    top = tl.maximum(peak, new_peak)
    keep, gain = tl.exp2(peak - top), tl.exp2(new_peak - top)
    return top, total * keep + new_total * gain, sums * keep + new_sums * gain


@triton.jit
def _put(
    parts: Pointer,
    stats: Pointer,
    part: Value,
    live: Value,
    dim: Value,
    peak: Value,
    total: Value,
    sums: Value,
    HEAD_DIM: tl.constexpr,
) -> None:
    tl.store(parts + part * HEAD_DIM + dim, sums, mask=live & (dim < HEAD_DIM))
    tl.store(stats + 2 * part, peak, mask=live)
    tl.store(stats + 2 * part + 1, total, mask=live)


@kernel
def _attend(
    out: Pointer,
    parts: Pointer,  # [row, span, head, dimension]
    stats: Pointer,  # [row, span, head, (peak, total)]
    qkv: Pointer,
    cache: Pointer,
    sequences: Pointer,
    row_starts: Pointer,
    positions: Pointer,
    table_starts: Pointer,
    tables: Pointer,
    qkv_groups: int,
    out_groups: int,
    kv_heads: int,
    sharing: int,  # query heads for each KV head
    window: int,
    spans: int,
    sharpness: float,
    value_scale: float,
    CAP: tl.constexpr,  # like the scores, in powers of two
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    SLICES: tl.constexpr,  # of the values, each with a program, where a head outgrows registers
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    # A prompt's last tiles take longest, so they start first.
    tile, kv_head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1) // SLICES
    sequence, first, end = locate(row_starts, tl.load(sequences), _LANES // sharing, tile)
    if first >= end:
        return
    first_position = tl.load(positions + first)
    start, stop = tl.maximum(first_position + 1 - window, 0), first_position + end - first
    if parts is not None:
        first_span = start // _SPAN
        share = tl.cdiv(tl.cdiv(stop, _SPAN) - first_span, tl.num_programs(2))
        start = tl.maximum(start, (first_span + tl.program_id(2) * share) * _SPAN)
        stop = tl.minimum(stop, (first_span + (tl.program_id(2) + 1) * share) * _SPAN)
        if start >= stop:
            return

    lane, dim = tl.arange(0, _LANES)[:, None], tl.arange(0, DIMS)[None, :]
    row, head = first + lane // sharing, kv_head * sharing + lane % sharing
    position = first_position + lane // sharing
    value_dim = (tl.program_id(1) % SLICES * (DIMS // SLICES) + tl.arange(0, DIMS // SLICES))[
        None, :
    ]
    place = row.to(tl.int64) * qkv_groups * GROUP + head * HEAD_DIM + dim
    queries = tl.load(qkv + place, mask=(row < end) & (dim < HEAD_DIM), other=0.0)
    table = tables + tl.load(table_starts + sequence)

    peak = tl.full((_LANES, 1), _FLOOR, tl.float32)
    total, sums = tl.zeros((_LANES, 1), tl.float32), tl.zeros((_LANES, DIMS // SLICES), tl.float32)
    folded_peak, folded_total, folded_sums = peak, total, sums
    for at in tl.range(start // KEYS * KEYS, stop, KEYS, num_stages=STAGES):
        # Past the end the last key stands in: an unwritten slot may hold NaN, and 0 * NaN is NaN.
        read = tl.minimum(at + tl.arange(0, KEYS), stop - 1)
        slot = tl.load(table + read // BLOCK_SIZE).to(tl.int64) * BLOCK_SIZE + read % BLOCK_SIZE
        key = cache + ((slot * 2 * kv_heads + kv_head) * HEAD_DIM)[:, None]
        value = key + kv_heads * HEAD_DIM
        if DIMS == HEAD_DIM:
            keys, values = tl.load(key + dim), tl.load(value + value_dim)
        else:
            keys = tl.load(key + dim, mask=dim < HEAD_DIM, other=0.0)
            values = tl.load(value + value_dim, mask=value_dim < HEAD_DIM, other=0.0)

        scores = tl.dot(queries, tl.trans(to_bfloat16(keys))) * sharpness
        # A span is closed here, where the dot above has waited for its last one. At the loop's
        # end, Triton 3.6 to 3.9 let a branch read that dot's result with no wait.
        if at > start and at // _SPAN * _SPAN == at:
            if parts is None:
                folded_peak, folded_total, folded_sums = _fold(
                    folded_peak, folded_total, folded_sums, peak, total, sums
                )
            else:
                part = (row * spans + at // _SPAN - 1) * kv_heads * sharing + head
                _put(parts, stats, part, row < end, value_dim, peak, total, sums, HEAD_DIM)
            peak = tl.full((_LANES, 1), _FLOOR, tl.float32)  # which gives the old sums no weight

        age = position - (at + tl.arange(0, KEYS))[None, :]
        scores = tl.where((age >= 0) & (age < window), capped(scores, CAP), float("-inf"))
        top = tl.maximum(peak, tl.max(scores, axis=1)[:, None])
        keep, weights = tl.exp2(peak - top), tl.exp2(scores - top)
        peak, total = top, total * keep + tl.sum(weights, axis=1)[:, None]
        sums = tl.dot(weights.to(tl.bfloat16), to_bfloat16(values), sums * keep)

    if parts is not None:
        part = (row * spans + (stop - 1) // _SPAN) * kv_heads * sharing + head
        _put(parts, stats, part, row < end, value_dim, peak, total, sums, HEAD_DIM)
    else:
        _, total, sums = _fold(folded_peak, folded_total, folded_sums, peak, total, sums)
        # The first row start is 0. The compiler cannot know, and so works these out anew instead
        # of holding them in registers through the loop, which would spill.
        lane += tl.load(row_starts)
        row, head = first + lane // sharing, kv_head * sharing + lane % sharing
        mask = (row < end) & (value_dim < HEAD_DIM)
        place = row.to(tl.int64) * out_groups * GROUP + head * HEAD_DIM + value_dim
        mixed = sums * (value_scale / total)
        tl.store(out + place, mixed.to(tl.bfloat16), mask=mask)


@kernel
def _fold_spans(
    out: Pointer,
    codes: Pointer,
    scales: Pointer,
    parts: Pointer,
    stats: Pointer,
    positions: Pointer,
    count: Pointer,
    groups: int,
    heads: int,
    window: int,
    spans: int,
    value_scale: float,
    HEAD_DIM: tl.constexpr,
) -> None:
    row = tl.program_id(1)
    if row >= tl.load(count):
        return
    position = tl.load(positions + row)
    group = tl.program_id(0) * _FOLD_ITEMS + tl.arange(0, _FOLD_ITEMS)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside = column < heads * HEAD_DIM
    column = tl.minimum(column, heads * HEAD_DIM - 1)
    peak = tl.full(column.shape, _FLOOR, tl.float32)
    total, sums = tl.zeros(column.shape, tl.float32), tl.zeros(column.shape, tl.float32)
    first_span = tl.maximum(position + 1 - window, 0) // _SPAN
    for span in tl.range(first_span, position // _SPAN + 1, num_stages=8):
        part = (row * spans + span) * heads
        stat = stats + 2 * (part + column // HEAD_DIM)
        new_sums = tl.load(parts + part * HEAD_DIM + column)
        peak, total, sums = _fold(peak, total, sums, tl.load(stat), tl.load(stat + 1), new_sums)
    mixed = tl.where(inside, sums * (value_scale / total), 0.0)
    store_groups(out, codes, scales, row * groups + group, group < groups, mixed)


def attention(
    bucket: Bucket,
    out: Rows,
    qkv: Rows,
    cache: Cache,
    batch: Batch,
    window: int,
    scale: float | None,
    cap: float,
) -> list[Launch]:
    _, block_size, _, kv_heads, head_dim = cache.data.shape
    rows, heads, window = bucket.rows(out), out.width // head_dim, window or batch.longest
    if (sharing := heads // kv_heads) > _LANES.value:
        raise ValueError(f"{sharing} query heads share a KV head, and {_LANES.value} is the most")
    sequences = bucket.sequences(batch)
    tiles = sequences + (rows - sequences) // (_LANES.value // sharing)

    spans = ceil_div(batch.longest, _SPAN.value)
    ways = min(spans, 4 * bucket.card.multiprocessors // (tiles * kv_heads))
    count = rows * spans * heads
    parts = stats = None
    if ways > 1 and 4 * count * head_dim <= min(1 << 30, bucket.card.memory_bytes // 64):
        scratch = bucket.scratch(torch.float32, count * (head_dim + 2) + 4)
        parts, stats = scratch, scratch[ceil_div(count * head_dim, 4) * 4 :]

    dims = max(16, triton.next_power_of_2(head_dim))
    keys, slices = 64 if dims <= 128 and bucket.card.generation >= 9 else 32, max(1, dims // 128)
    # Hopper leaves the queries in shared memory. Elsewhere four warps mostly lack the registers.
    hopper = 64 if cap and cache.data.itemsize == 1 else 128  # a cap and widening both take some
    roomy = dims <= {8: 32 * cache.data.itemsize, 9: hopper}.get(bucket.card.generation, 32)
    attend = Launch(
        _attend,
        (tiles, kv_heads * slices, 1 if parts is None else ways),
        out.data,
        parts,
        stats,
        qkv.data,
        bucket.passed(cache.data),
        batch.sequences,
        batch.row_starts,
        batch.positions,
        batch.table_starts,
        batch.tables,
        groups_of(qkv),
        groups_of(out),
        kv_heads,
        sharing,
        window,
        spans,
        cache.scales[0] * LOG2E.value * (scale or head_dim**-0.5),
        cache.scales[1],
        CAP=cap * LOG2E.value,
        HEAD_DIM=head_dim,
        DIMS=dims,
        SLICES=slices,
        BLOCK_SIZE=block_size,
        KEYS=keys,
        STAGES=5,  # the block table takes every other one
        num_warps=4 if roomy else 8,
        **ALL_REGISTERS,
    )
    if parts is None:
        return [attend] if out.codes is None else [attend, *rowwise.gather(bucket, out, out, None)]
    grid = ceil_div(groups_of(out), _FOLD_ITEMS.value), rows
    tensors = *written(out), parts, stats, batch.positions, out.count
    sizes = groups_of(out), heads, window, spans
    fold = Launch(_fold_spans, grid, *tensors, *sizes, cache.scales[1], HEAD_DIM=head_dim)
    return [attend, fold]
