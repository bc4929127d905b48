"""Paged attention in Triton, with an online softmax. One kernel serves prefill and decode.

Layout: a program takes items of the host's work list. An item's query lanes are a few tokens of one
sequence, times the query heads that share a KV head. Keys always come from the cache, in tiles
aligned to position 0. A head of over 256 dimensions does not fit a program's memory, so its scores
are summed over chunks of its dimensions.

Order of summation: each span of 256 positions starts a fresh softmax, and `_merge` merges the spans
left to right. An item that has all of its tile's keys merges them in registers. The items of a
split tile store each span, and `finish_rows` merges them with the same function. A masked position
adds exactly zero. So the result is batch invariant, however the work is divided.
"""

import triton
import triton.language as tl

from octavo_kernels.gpu.attention import work_list
from octavo_kernels.gpu.jit import GROUP, LOG2E, Pointer, Value, kernel
from octavo_kernels.gpu.primitives import arrives_last, offsets_of, soft_cap, store_codes, to_bf16

_SPAN = tl.constexpr(work_list.SPAN)
_FIELDS = tl.constexpr(len(work_list.Field))
_FIRST_ROW, _ROWS, _POSITION, _TABLE, _START, _STOP, _SLOT, _SLOTS_PER_ROW = (
    tl.constexpr(field.value) for field in work_list.Field
)
_INITIAL_MAX = tl.constexpr(-1e30)  # -infinity would give NaN in a fully masked tile


@triton.jit
def _merge(
    row_max: Value, total: Value, sums: Value, new_max: Value, new_total: Value, new_sums: Value
) -> Value:
    """Merges two partial softmaxes, each a maximum, a denominator and unnormalised outputs."""
    top = tl.maximum(row_max, new_max)
    rescale, gain = tl.exp2(row_max - top), tl.exp2(new_max - top)
    return top, total * rescale + new_total * gain, sums * rescale + new_sums * gain


@triton.jit
def _attend(
    qkv: Pointer,
    cache: Pointer,
    tables: Pointer,
    ends: Pointer,
    item: Pointer,
    head_slice: Value,
    start: Value,
    stop: Value,
    sizes: Value,
    score_scale: Value,
    CAP: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    ONE_SPAN: tl.constexpr,
) -> Value:
    """Returns the partial softmax of an item's queries over the keys from `start` to `stop`."""
    qkv_groups, head_groups, kv_heads, gqa_ratio, window = sizes
    HEAD_DIM: tl.constexpr = HEAD[0]
    DIMS: tl.constexpr = HEAD[1]
    VALUE_DIM: tl.constexpr = HEAD[2]
    VALUES: tl.constexpr = HEAD[3]
    PARTS: tl.constexpr = HEAD[4]
    table, head_group = tables + tl.load(item + _TABLE), head_slice // _slices(HEAD)
    kv_head = head_group // (head_groups // kv_heads)
    lane, dim = tl.arange(0, LANES)[:, None], tl.arange(0, DIMS)[None, :]
    token, head = lane // gqa_ratio, head_group * gqa_ratio + lane % gqa_ratio
    row, position = tl.load(item + _FIRST_ROW) + token, tl.load(item + _POSITION) + token
    value_dim, in_use = _value_dims(head_slice, HEAD), token < tl.load(item + _ROWS)
    query = qkv + (row.to(tl.int64) * qkv_groups * GROUP + head * HEAD_DIM)
    if DIMS >= HEAD_DIM:
        queries = tl.load(query + dim, in_use & (dim < HEAD_DIM), 0.0)

    min_age = 0 if ends is None else position + 1 - tl.load(ends + row, in_use, position + 1)

    row_max = tl.full((LANES, 1), _INITIAL_MAX, tl.float32)
    total, sums = tl.zeros((LANES, 1), tl.float32), tl.zeros((LANES, VALUES), tl.float32)
    merged_max, merged_total, merged_sums = row_max, total, sums
    for at in tl.range(start // KEYS * KEYS, stop, KEYS, num_stages=STAGES):
        # Outside the range, read its nearest key again: a slot that is unwritten or has been freed
        # may hold NaN, and 0 * NaN is NaN.
        read = tl.maximum(tl.minimum(at + tl.arange(0, KEYS), stop - 1), start)
        slot = tl.load(table + read // BLOCK_SIZE).to(tl.int64) * BLOCK_SIZE + read % BLOCK_SIZE
        key = cache + ((slot * PARTS * kv_heads + kv_head) * HEAD_DIM)[:, None]
        value = key + (kv_heads * HEAD_DIM if PARTS == 2 else HEAD_DIM - VALUE_DIM)
        if DIMS >= HEAD_DIM:
            keys = _load_dims(key, dim, HEAD_DIM, DIMS == HEAD_DIM)
            values = _load_dims(value, value_dim, VALUE_DIM, VALUE_DIM % VALUES == 0)
            scores = tl.dot(queries, tl.trans(to_bf16(keys)))
        else:
            scores = tl.zeros((LANES, KEYS), tl.float32)
            for first in tl.range(0, HEAD_DIM, DIMS, num_stages=3):
                chunk = tl.load(query + first + dim, in_use & (first + dim < HEAD_DIM), 0.0)
                keys = _load_dims(key, first + dim, HEAD_DIM, HEAD_DIM % DIMS == 0)
                scores = tl.dot(chunk, tl.trans(to_bf16(keys)), scores)
            values = _load_dims(value, value_dim, VALUE_DIM, VALUE_DIM % VALUES == 0)
        scores *= score_scale
        # A span is closed here, where the dot above has waited for its last one. At the loop's
        # end, Triton 3.6 to 3.9 let a branch read that dot's result with no wait.
        if not ONE_SPAN and at > start and at // _SPAN * _SPAN == at:
            merged_max, merged_total, merged_sums = _merge(
                merged_max, merged_total, merged_sums, row_max, total, sums
            )
            # Resetting the maximum gives the old sums no weight.
            row_max = tl.full((LANES, 1), _INITIAL_MAX, tl.float32)

        age = position - (at + tl.arange(0, KEYS))[None, :]
        scores = tl.where((age >= min_age) & (age < window), soft_cap(scores, CAP), float("-inf"))
        top = tl.maximum(row_max, tl.max(scores, axis=1)[:, None])
        rescale, weights = tl.exp2(row_max - top), tl.exp2(scores - top)
        row_max, total = top, total * rescale + tl.sum(weights, axis=1)[:, None]
        sums = tl.dot(weights.to(tl.bfloat16), to_bf16(values), sums * rescale)
    if not ONE_SPAN:
        row_max, total, sums = _merge(merged_max, merged_total, merged_sums, row_max, total, sums)
    return row_max, total, sums


@triton.jit
def _load_dims(vectors: Pointer, dim: Value, SIZE: tl.constexpr, INSIDE: tl.constexpr) -> Value:
    """Loads dimensions of keys or values, with zeros past their size unless all are `INSIDE`."""
    return tl.load(vectors + dim) if INSIDE else tl.load(vectors + dim, dim < SIZE, 0.0)


@triton.jit
def _slices(HEAD: tl.constexpr) -> Value:
    """Returns how many programs share a head's values."""
    return (HEAD[2] + HEAD[3] - 1) // HEAD[3]


@triton.jit
def _value_dims(head_slice: Value, HEAD: tl.constexpr) -> Value:
    """Returns the dimensions of the values that a program takes, as one row."""
    return (head_slice % _slices(HEAD) * HEAD[3] + tl.arange(0, HEAD[3]))[None, :]


@triton.jit
def _with_sink(total: Value, row_max: Value, sinks: Pointer, head: Value) -> Value:
    """Adds each head's sink to the softmax's denominator, if the layer has sinks."""
    if sinks is not None:
        total += tl.exp2(tl.minimum(tl.load(sinks + head) * LOG2E - row_max, 126.0))
    return total


@triton.jit
def _result_lanes(item: Pointer, group: Value, gqa_ratio: Value, LANES: tl.constexpr) -> Value:
    """Returns each lane's token within its item, its query head, and whether it is in use."""
    # `rows >> 31` is 0. The compiler cannot know, and so works these out anew instead of holding
    # `_attend`'s in registers through its loop, which would spill.
    rows = tl.load(item + _ROWS)
    lane = tl.arange(0, LANES)[:, None] + (rows >> 31)
    return lane // gqa_ratio, group * gqa_ratio + lane % gqa_ratio, lane // gqa_ratio < rows


@kernel
def paged_attention(
    out: Pointer,
    parts: Pointer,  # [slot, head, dimension]
    stats: Pointer,  # [slot, head, (row_max, total)]
    qkv: Pointer,
    cache: Pointer,
    sinks: Pointer,
    tables: Pointer,
    ends: Pointer,
    item_count: Pointer,
    items: Pointer,
    qkv_groups: int,
    out_groups: int,
    head_groups: int,  # sets of `gqa_ratio` query heads, each within one KV head's
    kv_heads: int,
    gqa_ratio: int,
    window: int,
    score_scale: float,
    value_scale: float,
    CAP: tl.constexpr,  # the soft cap, in log2 units like the scores
    HEAD: tl.constexpr,  # a `HeadSizes`
    BLOCK_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Runs the work list. The programs take its (item, heads, values) triples in turn."""
    VALUE_DIM: tl.constexpr = HEAD[2]
    sizes = qkv_groups, head_groups, kv_heads, gqa_ratio, window
    slices = head_groups * _slices(HEAD)
    tasks = tl.load(item_count) * slices
    for task in tl.range(tl.program_id(0), tasks, tl.num_programs(0), disable_licm=True):
        item, head_slice = items + task // slices * _FIELDS, task % slices
        start, stop = tl.load(item + _START), tl.load(item + _STOP)
        if tl.load(item + _SLOT) < 0:
            row_max, total, sums = _attend(
                qkv, cache, tables, ends, item, head_slice, start, stop, sizes, score_scale,
                CAP, HEAD, BLOCK_SIZE, LANES, KEYS, STAGES, ONE_SPAN=False,
            )  # fmt: skip
            token, head, live = _result_lanes(item, head_slice // _slices(HEAD), gqa_ratio, LANES)
            row, dim = tl.load(item + _FIRST_ROW) + token, _value_dims(head_slice, HEAD)
            place = row.to(tl.int64) * out_groups * GROUP + head * VALUE_DIM + dim
            total = _with_sink(total, row_max, sinks, head)
            attended = (sums * (value_scale / total)).to(tl.bfloat16)
            tl.store(out + place, attended, live & (dim < VALUE_DIM))
        else:
            for span in tl.range(start // _SPAN, tl.cdiv(stop, _SPAN), disable_licm=True):
                first, end = tl.maximum(start, span * _SPAN), tl.minimum(stop, (span + 1) * _SPAN)
                row_max, total, sums = _attend(
                    qkv, cache, tables, ends, item, head_slice, first, end, sizes, score_scale,
                    CAP, HEAD, BLOCK_SIZE, LANES, KEYS, STAGES, ONE_SPAN=True,
                )  # fmt: skip
                token, head, live = _result_lanes(
                    item, head_slice // _slices(HEAD), gqa_ratio, LANES
                )
                slot = tl.load(item + _SLOT) + token * tl.load(item + _SLOTS_PER_ROW)
                part = (slot + span - start // _SPAN) * head_groups * gqa_ratio + head
                dim = _value_dims(head_slice, HEAD)
                tl.store(parts + part * VALUE_DIM + dim, sums, live & (dim < VALUE_DIM))
                tl.store(stats + 2 * part, row_max, live)
                tl.store(stats + 2 * part + 1, total, live)


@kernel
def finish_rows(
    out: Pointer,
    codes: Pointer,
    token_scales: Pointer,
    group_scales: Pointer,
    parts: Pointer,
    stats: Pointer,
    sinks: Pointer,
    row_slots: Pointer,
    counters: Pointer,
    count: Pointer,
    groups: int,
    heads: int,
    value_scale: float,
    HEAD_DIM: tl.constexpr,  # of the values
    COLUMNS: tl.constexpr,  # that a program merges at a time
    GROUPS: tl.constexpr,
) -> None:
    """Merges the spans of each split row into `out`, and quantises every row.

    Several programs share a split row's columns, and the last of them to finish quantises it.
    """
    row, share, shares = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if row >= tl.load(count):
        return
    first_slot, end_slot = tl.load(row_slots + row), tl.load(row_slots + row + 1)
    out += row.to(tl.int64) * groups * GROUP
    quantizes = share == 0
    if first_slot < end_slot:
        for first in range(share * COLUMNS, heads * HEAD_DIM, shares * COLUMNS):
            column = first + tl.arange(0, COLUMNS)
            inside, head = column < heads * HEAD_DIM, tl.minimum(column // HEAD_DIM, heads - 1)
            row_max = tl.full((COLUMNS,), _INITIAL_MAX, tl.float32)
            total, sums = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
            for slot in tl.range(first_slot, end_slot, num_stages=8):
                stat = stats + 2 * (slot * heads + head)
                new_sums = tl.load(parts + slot * heads * HEAD_DIM + column, inside, 0.0)
                new_max, new_total = tl.load(stat), tl.load(stat + 1)
                row_max, total, sums = _merge(row_max, total, sums, new_max, new_total, new_sums)
            total = _with_sink(total, row_max, sinks, head)
            tl.store(out + column, (sums * (value_scale / total)).to(tl.bfloat16), inside)
        if codes is not None:
            quantizes = arrives_last(counters + row, shares)
    if codes is not None and quantizes:
        group = tl.arange(0, GROUPS)
        values = tl.load(
            out + offsets_of(group), group[:, None] < groups, 0.0, cache_modifier=".cg"
        )
        store_codes(codes, token_scales, group_scales, row, groups, values)
