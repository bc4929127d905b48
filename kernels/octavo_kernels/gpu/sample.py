"""The sampler in Triton: temperature, top-k and top-p, with no sort and no host sync.

As in the reference, a token is sampled by the Gumbel-max trick. top_k's threshold is found by
bisection. top_p uses rejection sampling: a winner outside the nucleus rules out every token that is
no likelier, and the same noise then picks again among the rest.
"""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.gpu.jit import GROUP, LOG2E, Pointer, Value, kernel
from octavo_kernels.gpu.launch import Bucket, Launch, groups_of
from octavo_kernels.ops import Rows, Sampling

_BLOCK = tl.constexpr(4096)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _read(logits: Pointer, first: Value, size: Value) -> Value:
    """Loads one block of ids and logits. The mask follows the padding, so the loads stay wide."""
    ids = first + tl.arange(0, _BLOCK)
    x = tl.load(logits + ids, mask=ids < tl.cdiv(size, GROUP) * GROUP, other=0.0)
    return ids, tl.where(ids < size, x, -_INFINITY)


@triton.jit
def _first_of_best(best: Value, ids: Value) -> Value:
    """Returns the largest value, and the lowest id that has it."""
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, ids, 0x7FFFFFFF))


@triton.jit
def _argmax(logits: Pointer, size: Value) -> Value:
    """Returns the largest logit, which is infinite if any is NaN, and its id."""
    best, winners = tl.full((_BLOCK,), -_INFINITY, tl.float32), tl.zeros((_BLOCK,), tl.int32)
    for first in tl.range(0, size, _BLOCK, num_stages=3):
        ids, x = _read(logits, first, size)
        x = tl.where(x == x, x, _INFINITY)
        best, winners = tl.maximum(best, x), tl.where(x > best, ids, winners)
    return _first_of_best(best, winners)


@triton.jit
def _kth_largest(logits: Pointer, size: Value, k: Value, peak: Value) -> Value:
    """Finds the k-th largest logit by bisection.

    Both bounds snap to logits that exist, which ends the search in few rounds.
    """
    low, high, middle = peak * 0 - 3e38, peak, peak * 0 - 3e38
    while low < high:
        counts = tl.zeros((_BLOCK,), tl.int32)
        above = tl.full((_BLOCK,), _INFINITY, tl.float32)
        below = tl.full((_BLOCK,), -_INFINITY, tl.float32)
        for first in tl.range(0, size, _BLOCK, num_stages=3):
            _, x = _read(logits, first, size)
            counts += (x >= middle).to(tl.int32)
            above = tl.minimum(above, tl.where(x >= middle, x, _INFINITY))
            below = tl.maximum(below, tl.where(x >= middle, -_INFINITY, x))
        count = tl.sum(counts)
        low = tl.where(count >= k, tl.min(above), low)
        high = tl.where(count == k, low, tl.where(count < k, tl.max(below), high))
        middle = 0.5 * low + 0.5 * high
        middle = tl.where(middle > low, middle, high)
    return low


@triton.jit
def _hash32(x: Value) -> Value:
    """MurmurHash3's finalizer, as in the reference."""
    x = (x ^ (x >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _gumbel_max(
    logits: Pointer, size: Value, peak: Value, scale: Value, key: Value, floor: Value, out: Value
) -> Value:
    """Samples among the logits >= `floor` and > `out`. Returns the id and their weight."""
    best, winners = tl.zeros((_BLOCK,), tl.float32), tl.zeros((_BLOCK,), tl.int32)
    totals = tl.zeros((_BLOCK,), tl.float32)
    for first in tl.range(0, size, _BLOCK, num_stages=3):
        ids, x = _read(logits, first, size)
        weights = tl.where((x >= floor) & (x > out), tl.exp2((x - peak) * scale), 0.0)
        bits = _hash32(_hash32(ids.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
        score = weights / -tl.log(1.0 - ((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23)
        best, winners = tl.maximum(best, score), tl.where(score > best, ids, winners)
        totals += weights
    _, winner = _first_of_best(best, winners)
    return winner, tl.sum(totals)


@triton.jit
def _weight_above(
    logits: Pointer, size: Value, peak: Value, scale: Value, threshold: Value
) -> Value:
    """Sums the weights of the logits above `threshold`."""
    totals = tl.zeros((_BLOCK,), tl.float32)
    for first in tl.range(0, size, _BLOCK, num_stages=3):
        _, x = _read(logits, first, size)
        totals += tl.where(x > threshold, tl.exp2((x - peak) * scale), 0.0)
    return tl.sum(totals)


@kernel
def _sample(
    out: Pointer,
    logits: Pointer,
    temperatures: Pointer,
    top_ps: Pointer,
    top_ks: Pointer,
    keys: Pointer,
    count: Pointer,
    groups: int,
    size: int,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    logits += row.to(tl.int64) * groups * GROUP
    temperature, top_p = tl.load(temperatures + row), tl.load(top_ps + row)
    top_k, key = tl.load(top_ks + row), tl.load(keys + row)
    peak, winner = _argmax(logits, size)
    if tl.abs(peak) == _INFINITY:
        winner = winner * 0 - 1
    elif temperature > 0:
        scale, floor, ruled_out = LOG2E / temperature, peak - _INFINITY, peak - _INFINITY
        if top_k > 0 and top_k < size:
            floor = _kth_largest(logits, size, top_k, peak)
        winner, total = _gumbel_max(logits, size, peak, scale, key, floor, ruled_out)
        maybe_outside = top_p < 1
        while maybe_outside:
            ruled_out = tl.load(logits + winner)
            above = _weight_above(logits, size, peak, scale, ruled_out)
            maybe_outside = (above > 0) & (above >= top_p * total)
            if maybe_outside:
                winner, _rest = _gumbel_max(logits, size, peak, scale, key, floor, ruled_out)
    tl.store(out + row, winner)


def sample(bucket: Bucket, out: Tensor, logits: Rows, sampling: Sampling) -> list[Launch]:
    """Launches `Ops.sample`, with one program for each row."""
    settings = sampling.temperature, sampling.top_p, sampling.top_k, sampling.keys
    arguments = out, logits.data, *settings, logits.count, groups_of(logits), logits.width
    return [Launch(_sample, (bucket.rows(logits),), *arguments, num_warps=16)]
