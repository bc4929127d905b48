"""Paged attention in Triton, with an online softmax. One kernel serves prefill and decode.

Layout: a program has 64 query lanes, which are a few tokens of one sequence times the query heads
that share a KV head. Keys always come from the cache, in tiles aligned to position 0.

Order of summation: each span of 256 positions starts a fresh softmax, and `_merge` merges the spans
left to right. A large step merges them in registers. A small one would leave most of the GPU idle,
so it splits its spans over programs (split-KV, as in Flash-Decoding), and a second kernel merges
them with the same function. A masked position adds exactly zero. So the result is batch invariant.
"""

import torch
import triton
import triton.language as tl

from octavo_kernels.gpu import rowwise
from octavo_kernels.gpu.jit import GROUP, LOG2E, Pointer, Value, kernel
from octavo_kernels.gpu.launch import ALL_REGISTERS, Bucket, Launch, groups_of, pointers_of
from octavo_kernels.gpu.primitives import find_tile, soft_cap, store_groups, to_bf16
from octavo_kernels.ops import Batch, Rows, ceil_div
from octavo_kernels.reference import Cache

_LANES = tl.constexpr(64)
_SPAN = tl.constexpr(256)
_INITIAL_MAX = tl.constexpr(-1e30)  # -infinity would give NaN in a fully masked tile
_MERGE_ITEMS = tl.constexpr(2)


@triton.jit
def _merge(
    row_max: Value, total: Value, sums: Value, new_max: Value, new_total: Value, new_sums: Value
) -> Value:
    """Merges two partial softmaxes, each a maximum, a denominator and unnormalised outputs."""
    top = tl.maximum(row_max, new_max)
    rescale, gain = tl.exp2(row_max - top), tl.exp2(new_max - top)
    return top, total * rescale + new_total * gain, sums * rescale + new_sums * gain


@triton.jit
def _store_span(
    parts: Pointer,
    stats: Pointer,
    part: Value,
    live: Value,
    dim: Value,
    row_max: Value,
    total: Value,
    sums: Value,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Stores one span's partial softmax for `_merge_spans`."""
    tl.store(parts + part * HEAD_DIM + dim, sums, mask=live & (dim < HEAD_DIM))
    tl.store(stats + 2 * part, row_max, mask=live)
    tl.store(stats + 2 * part + 1, total, mask=live)


@kernel
def _paged_attention(
    out: Pointer,
    parts: Pointer,  # [row, span, head, dimension]
    stats: Pointer,  # [row, span, head, (row_max, total)]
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
    gqa_ratio: int,  # query heads for each KV head
    window: int,
    spans: int,
    score_scale: float,
    value_scale: float,
    CAP: tl.constexpr,  # the soft cap, in log2 units like the scores
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    SLICES: tl.constexpr,  # programs that share a head's values, if it is too large for one
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Attends one tile of queries. Writes `out`, or each span's partial result if given `parts`."""
    # A prompt's last tiles take longest, so they start first.
    tile, kv_head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1) // SLICES
    sequence, first, end = find_tile(row_starts, tl.load(sequences), _LANES // gqa_ratio, tile)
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
    row, head = first + lane // gqa_ratio, kv_head * gqa_ratio + lane % gqa_ratio
    position = first_position + lane // gqa_ratio
    slice_start = tl.program_id(1) % SLICES * (DIMS // SLICES)
    value_dim = (slice_start + tl.arange(0, DIMS // SLICES))[None, :]
    place = row.to(tl.int64) * qkv_groups * GROUP + head * HEAD_DIM + dim
    queries = tl.load(qkv + place, mask=(row < end) & (dim < HEAD_DIM), other=0.0)
    table = tables + tl.load(table_starts + sequence)

    row_max = tl.full((_LANES, 1), _INITIAL_MAX, tl.float32)
    total, sums = tl.zeros((_LANES, 1), tl.float32), tl.zeros((_LANES, DIMS // SLICES), tl.float32)
    merged_max, merged_total, merged_sums = row_max, total, sums
    for at in tl.range(start // KEYS * KEYS, stop, KEYS, num_stages=STAGES):
        # Past the end, read the last key again: an unwritten slot may hold NaN, and 0 * NaN is NaN.
        read = tl.minimum(at + tl.arange(0, KEYS), stop - 1)
        slot = tl.load(table + read // BLOCK_SIZE).to(tl.int64) * BLOCK_SIZE + read % BLOCK_SIZE
        key = cache + ((slot * 2 * kv_heads + kv_head) * HEAD_DIM)[:, None]
        value = key + kv_heads * HEAD_DIM
        if DIMS == HEAD_DIM:
            keys, values = tl.load(key + dim), tl.load(value + value_dim)
        else:
            keys = tl.load(key + dim, mask=dim < HEAD_DIM, other=0.0)
            values = tl.load(value + value_dim, mask=value_dim < HEAD_DIM, other=0.0)

        scores = tl.dot(queries, tl.trans(to_bf16(keys))) * score_scale
        # A span is closed here, where the dot above has waited for its last one. At the loop's
        # end, Triton 3.6 to 3.9 let a branch read that dot's result with no wait.
        if at > start and at // _SPAN * _SPAN == at:
            if parts is None:
                merged_max, merged_total, merged_sums = _merge(
                    merged_max, merged_total, merged_sums, row_max, total, sums
                )
            else:
                part = (row * spans + at // _SPAN - 1) * kv_heads * gqa_ratio + head
                _store_span(
                    parts, stats, part, row < end, value_dim, row_max, total, sums, HEAD_DIM
                )
            # Resetting the maximum gives the old sums no weight.
            row_max = tl.full((_LANES, 1), _INITIAL_MAX, tl.float32)

        age = position - (at + tl.arange(0, KEYS))[None, :]
        scores = tl.where((age >= 0) & (age < window), soft_cap(scores, CAP), float("-inf"))
        top = tl.maximum(row_max, tl.max(scores, axis=1)[:, None])
        rescale, weights = tl.exp2(row_max - top), tl.exp2(scores - top)
        row_max, total = top, total * rescale + tl.sum(weights, axis=1)[:, None]
        sums = tl.dot(weights.to(tl.bfloat16), to_bf16(values), sums * rescale)

    if parts is not None:
        part = (row * spans + (stop - 1) // _SPAN) * kv_heads * gqa_ratio + head
        _store_span(parts, stats, part, row < end, value_dim, row_max, total, sums, HEAD_DIM)
    else:
        _, total, sums = _merge(merged_max, merged_total, merged_sums, row_max, total, sums)
        # The first row start is 0. The compiler cannot know, and so works these out anew instead
        # of holding them in registers through the loop, which would spill.
        lane += tl.load(row_starts)
        row, head = first + lane // gqa_ratio, kv_head * gqa_ratio + lane % gqa_ratio
        mask = (row < end) & (value_dim < HEAD_DIM)
        place = row.to(tl.int64) * out_groups * GROUP + head * HEAD_DIM + value_dim
        attended = sums * (value_scale / total)
        tl.store(out + place, attended.to(tl.bfloat16), mask=mask)


@kernel
def _merge_spans(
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
    """The second kernel of split-KV: merges each row's spans, in order, into `out`."""
    row = tl.program_id(1)
    if row >= tl.load(count):
        return
    position = tl.load(positions + row)
    group = tl.program_id(0) * _MERGE_ITEMS + tl.arange(0, _MERGE_ITEMS)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside = column < heads * HEAD_DIM
    column = tl.minimum(column, heads * HEAD_DIM - 1)
    row_max = tl.full(column.shape, _INITIAL_MAX, tl.float32)
    total, sums = tl.zeros(column.shape, tl.float32), tl.zeros(column.shape, tl.float32)
    first_span = tl.maximum(position + 1 - window, 0) // _SPAN
    for span in tl.range(first_span, position // _SPAN + 1, num_stages=8):
        part = (row * spans + span) * heads
        stat = stats + 2 * (part + column // HEAD_DIM)
        new_sums = tl.load(parts + part * HEAD_DIM + column)
        new_max, new_total = tl.load(stat), tl.load(stat + 1)
        row_max, total, sums = _merge(row_max, total, sums, new_max, new_total, new_sums)
    attended = tl.where(inside, sums * (value_scale / total), 0.0)
    store_groups(out, codes, scales, row * groups + group, group < groups, attended)


def attention(
    bucket: Bucket,
    out: Rows,
    qkv: Rows,
    cache: Cache,
    batch: Batch,
    window: int,
    scale: float | None = None,
    cap: float = 0.0,
) -> list[Launch]:
    """Launches `Ops.attention`, split over spans if the step is too small to fill the GPU."""
    _, block_size, _, kv_heads, head_dim = cache.data.shape
    rows, heads, window = bucket.rows(out), out.width // head_dim, window or batch.max_model_len
    if (gqa_ratio := heads // kv_heads) > _LANES.value:
        raise ValueError(f"{gqa_ratio} query heads share a KV head, and {_LANES.value} is the most")
    sequences = bucket.sequences(batch)
    tiles = sequences + (rows - sequences) // (_LANES.value // gqa_ratio)

    spans = ceil_div(batch.max_model_len, _SPAN.value)
    splits = min(spans, 4 * bucket.gpu.multiprocessors // (tiles * kv_heads))
    count = rows * spans * heads
    parts = stats = None
    if splits > 1 and 4 * count * head_dim <= min(1 << 30, bucket.gpu.memory_bytes // 64):
        scratch = bucket.scratch(torch.float32, count * (head_dim + 2) + 4)
        parts, stats = scratch, scratch[ceil_div(count * head_dim, 4) * 4 :]

    dims = max(16, triton.next_power_of_2(head_dim))
    keys = 64 if dims <= 128 and bucket.gpu.generation >= 9 else 32
    slices = max(1, dims // 128)
    # The largest head that four warps have the registers for. Hopper allows more, since it leaves
    # the queries in shared memory.
    four_warp_dims = 32
    if bucket.gpu.generation == 8:
        four_warp_dims = 32 * cache.data.itemsize
    elif bucket.gpu.generation == 9:  # soft-capping and widening FP8 both take registers
        four_warp_dims = 64 if cap and cache.data.itemsize == 1 else 128
    attend = Launch(
        _paged_attention,
        (tiles, kv_heads * slices, 1 if parts is None else splits),
        out.data,
        parts,
        stats,
        qkv.data,
        bucket.pointer_to(cache.data),
        batch.sequences,
        batch.row_starts,
        batch.positions,
        batch.table_starts,
        batch.tables,
        groups_of(qkv),
        groups_of(out),
        kv_heads,
        gqa_ratio,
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
        STAGES=5,  # loading the block table takes every other stage
        num_warps=4 if dims <= four_warp_dims else 8,
        **ALL_REGISTERS,
    )
    if parts is None:
        return [attend] if out.codes is None else [attend, *rowwise.gather(bucket, out, out, None)]
    grid = ceil_div(groups_of(out), _MERGE_ITEMS.value), rows
    tensors = *pointers_of(out), parts, stats, batch.positions, out.count
    sizes = groups_of(out), heads, window, spans
    merge = Launch(_merge_spans, grid, *tensors, *sizes, cache.scales[1], HEAD_DIM=head_dim)
    return [attend, merge]
