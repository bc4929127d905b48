"""Attention on a GPU: the host's work list, the kernels that run it, and their launcher."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from octavo_kernels.gpu.attention.kernels import finish_rows, paged_attention
from octavo_kernels.gpu.attention.work_list import HEADER, WorkListPlanner
from octavo_kernels.gpu.jit import LOG2E
from octavo_kernels.gpu.launch import (
    ALL_REGISTERS,
    Bucket,
    GpuSpec,
    Launch,
    groups_of,
    pointers_of,
    row_block,
)
from octavo_kernels.ops import AttentionShape, Batch, Rows, ceil_div, round_up
from octavo_kernels.reference import Cache

# A graph's grid is fixed, and even a program that finds no work takes a turn on a multiprocessor.
# So grids are at most this many programs for each, and a program may take several tasks.
_ATTENDING_PROGRAMS, _FINISHING_PROGRAMS = 6, 16


class HeadSizes(NamedTuple):
    """The sizes of a head, and how much of it a program holds at once."""

    key: int
    key_block: int  # the padded size, or for a head of over 256 dimensions a chunk of it
    value: int
    value_block: int  # several programs share the values of a head that is larger
    parts: int  # vectors in the cache: 2, or 1 if the keys are also the values

    @classmethod
    def of(cls, cache: Cache) -> "HeadSizes":
        *_, parts, _, key = cache.data.shape
        padded, values = (max(16, triton.next_power_of_2(n)) for n in (key, cache.value_dim))
        return cls(key, padded if key <= 256 else 64, cache.value_dim, min(values, 128), parts)

    @property
    def slices(self) -> int:
        return ceil_div(self.value, self.value_block)


def planner_of(gpu: GpuSpec, out: Rows, cache: Cache, batch: Batch, window: int) -> WorkListPlanner:
    """Returns the planner whose work list a call of `attention` reads."""
    *_, kv_heads, head_dim = cache.data.shape
    shape = AttentionShape(out.width // cache.value_dim, kv_heads, head_dim, window)
    sizes = len(batch.positions), len(batch.table_starts), batch.max_model_len
    return WorkListPlanner(shape, gpu, *sizes)


def attention(
    bucket: Bucket,
    out: Rows,
    qkv: Rows,
    cache: Cache,
    batch: Batch,
    window: int,
    scale: float | None = None,
    cap: float = 0.0,
    sinks: Tensor | None = None,
) -> list[Launch]:
    """Launches `Ops.attention`: the work list, and then the merge with the quantisation."""
    gpu, (_, block_size, _, kv_heads, head_dim) = bucket.gpu, cache.data.shape
    planner, head = planner_of(gpu, out, cache, batch, window), HeadSizes.of(cache)
    work, heads = batch.work_lists[planner.shape], planner.shape.heads
    rows = min(bucket.rows(out), planner.max_tokens)
    results = round_up(planner.max_slots(rows) * heads, 4)
    scratch = bucket.workspace.scratch(torch.float32, results * (head.value + 2))
    parts, stats = scratch.split([results * head.value, results * 2])

    dims, lanes = max(16, triton.next_power_of_2(head_dim)), planner.lanes(rows)
    tasks = planner.max_items(rows) * planner.head_groups * head.slices
    attend = Launch(
        paged_attention,
        (min(tasks, _ATTENDING_PROGRAMS * gpu.multiprocessors),),
        out.data,
        parts,
        stats,
        qkv.data,
        bucket.pointer_to(cache.data),
        sinks,
        batch.tables,
        batch.ends,
        work,
        work[planner.items_start :],
        groups_of(qkv),
        groups_of(out),
        planner.head_groups,
        kv_heads,
        planner.gqa_ratio,
        planner.window,
        cache.scales[0] * LOG2E.value * (scale or head_dim**-0.5),
        cache.value_scale,
        CAP=cap * LOG2E.value,
        HEAD=tuple(head),
        BLOCK_SIZE=block_size,
        LANES=lanes,
        KEYS=64 if dims <= 128 and gpu.generation >= 9 else 32,
        STAGES=5,  # loading the block table takes every other stage
        num_warps=lanes // 16 if dims <= _four_warp_dims(gpu, cache) else 8,
        **ALL_REGISTERS,
    )
    block = row_block(out)
    columns = 64 * block["num_warps"]
    shares = ceil_div(_FINISHING_PROGRAMS * gpu.multiprocessors, rows)
    finish = Launch(
        finish_rows,
        (rows, min(shares, ceil_div(out.width, columns))),
        *pointers_of(out),
        parts,
        stats,
        sinks,
        work[HEADER:],
        bucket.workspace.counters(rows),
        out.count,
        groups_of(out),
        heads,
        cache.value_scale,
        HEAD_DIM=head.value,
        COLUMNS=columns,
        **block,
    )
    return [attend, finish]


def _four_warp_dims(gpu: GpuSpec, cache: Cache) -> int:
    """Returns the largest head for which four warps have the registers to take 64 lanes."""
    if gpu.generation == 8:
        return 32 * cache.data.itemsize
    return 128 if gpu.generation == 9 else 32  # Hopper leaves the queries in shared memory
