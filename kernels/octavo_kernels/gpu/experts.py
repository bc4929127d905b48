"""Routing on the device, and the sum of each token's experts in order of choice.

No token is dropped, and each (token, choice) pair has a row of its own, so nothing is atomic.
"""

import triton
import triton.language as tl

from octavo_kernels.gpu.blocks import GROUP, LOG2E, load_groups, sigmoid, store_groups
from octavo_kernels.gpu.launch import Bucket, Launch, Pointer, groups_of, kernel
from octavo_kernels.ops import Routing, Rows, ceil_div

_TOKENS = tl.constexpr(4)
_PAIRS = tl.constexpr(1024)
_ITEMS = tl.constexpr(8)


@kernel
def _choose(
    chosen: Pointer,
    weights: Pointer,
    logits: Pointer,
    count: Pointer,
    groups: int,
    experts: int,
    choices: int,
    normalize: int,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)[:, None]
    expert = tl.arange(0, LANES)[None, :]
    live = (row < tl.load(count)) & (expert < experts)
    scores = tl.load(logits + row * groups * GROUP + expert, mask=live, other=0.0)
    scores = tl.where(expert < experts, scores, float("-inf"))
    # Even a row of NaN must name real experts. Its weights carry the NaN on.
    left = tl.where(expert < experts, tl.where(scores > -3e38, scores, -3e38), float("-inf"))
    shares = tl.exp2((scores - tl.max(left, axis=1)[:, None]) * LOG2E)
    rank = tl.full((_TOKENS, LANES), -1, tl.int32)
    for choice in range(choices):
        best = left == tl.max(left, axis=1)[:, None]
        taken = expert == tl.min(tl.where(best, expert, LANES), axis=1)[:, None]
        rank, left = tl.where(taken, choice, rank), tl.where(taken, float("-inf"), left)
    total = tl.sum(tl.where((rank >= 0) | (normalize == 0), shares, 0.0), axis=1)[:, None]
    tl.store(chosen + row * choices + rank, expert + 0 * row, mask=live & (rank >= 0))
    tl.store(weights + row * choices + rank, shares / total, mask=live & (rank >= 0))


@kernel
def _sort(plan: Pointer, chosen: Pointer, count: Pointer, experts: int, choices: int) -> None:
    """Each program lists one expert's pairs."""
    expert, pairs = tl.program_id(0), tl.load(count) * choices
    place = expert * 0
    for first in range(0, pairs, _PAIRS):
        pair = first + tl.arange(0, _PAIRS)
        earlier = tl.load(chosen + pair, mask=pair < pairs, other=experts) < expert
        place += tl.sum(earlier.to(tl.int32))
    for first in range(0, pairs, _PAIRS):
        pair = first + tl.arange(0, _PAIRS)
        mine = tl.load(chosen + pair, mask=pair < pairs, other=experts) == expert
        tl.store(plan + experts + place + tl.cumsum(mine.to(tl.int32), axis=0), pair, mask=mine)
        place += tl.sum(mine.to(tl.int32))
    tl.store(plan + expert + 1, place)


@kernel
def _mix(
    out: Pointer,
    routed: Pointer,
    weights: Pointer,
    shared: Pointer,
    logits: Pointer,
    count: Pointer,
    groups: int,
    width: int,
    choices: int,
    logit_groups: int,
    gate: int,
) -> None:
    items = tl.program_id(0) * _ITEMS + tl.arange(0, _ITEMS)
    live, row, group = items < tl.load(count) * groups, items // groups, items % groups
    total = tl.zeros((_ITEMS, GROUP), tl.float32)
    for choice in tl.range(0, choices, num_stages=4):
        pair = row * choices + choice
        weight = tl.load(weights + pair, mask=live, other=0.0)
        total += weight[:, None] * load_groups(routed, pair * groups + group, live)
    if shared is not None:
        extra = load_groups(shared, items, live)
        if logits is not None:
            logit = tl.load(logits + row * logit_groups * GROUP + gate, mask=live, other=0.0)
            extra *= sigmoid(logit)[:, None]
        total += extra
    inside = (group * GROUP)[:, None] + tl.arange(0, GROUP)[None, :] < width
    store_groups(out, None, None, items, live, tl.where(inside, total, 0.0))


def route(bucket: Bucket, routing: Routing, logits: Rows, normalize: bool) -> list[Launch]:
    grid, sizes = (
        (ceil_div(bucket.rows(logits), _TOKENS.value),),
        (routing.experts, routing.choices),
    )
    tensors = routing.chosen, routing.weights, logits.data, logits.count
    lanes = max(128, triton.next_power_of_2(routing.experts))
    return [
        Launch(_choose, grid, *tensors, groups_of(logits), *sizes, int(normalize), LANES=lanes),
        Launch(_sort, (routing.experts,), routing.plan, routing.chosen, logits.count, *sizes),
    ]


def mix(
    bucket: Bucket, out: Rows, routed: Rows, routing: Routing, shared: Rows | None, logits: Rows
) -> list[Launch]:
    grid = (ceil_div(bucket.rows(out) * groups_of(out), _ITEMS.value),)
    gates = logits.data if shared and logits.width > routing.experts else None
    tensors = out.data, routed.data, routing.weights, shared and shared.data, gates, out.count
    sizes = groups_of(out), out.width, routing.choices, groups_of(logits), logits.width - 1
    return [Launch(_mix, grid, *tensors, *sizes)]
