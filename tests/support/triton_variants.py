"""Compiles, with no GPU, the variants that the launchers choose for one card, and reports each.

python -m tests.support.triton_variants SM [--covering | --shapes]    (without TRITON_INTERPRET)
"""

import argparse
import itertools
import json
import os
from dataclasses import replace

import torch

from octavo_kernels.gpu.attention import planner_of
from octavo_kernels.gpu.gemm.kernel import launch_gemm
from octavo_kernels.gpu.gemm.tiles import GemmShape, unsplit_tiles
from octavo_kernels.gpu.ops import TritonOps
from octavo_kernels.layer_params import RouterParams
from octavo_kernels.ops import (
    FP8,
    MLP_GATES,
    Batch,
    CacheShape,
    Gate,
    Precision,
    QueryScaling,
    Sampling,
)
from tests.kernels.gpu.test_gemm import FORMATS, matrix_of, operand_for
from tests.support import recurrent
from tests.support.launch_recorder import DECODE_STEPS, RecordingOps, bind_model, launches_of
from tests.support.low_bit import KINDS, random_matrix
from tests.support.model_shapes import SHAPES
from tests.support.triton_compiler import GPUS, compile_all, distinct

HEAD_DIMS = 64, 96, 128, 256, 512, 576
LATENTS = {576: 512}  # the head of latent attention, and its values
SINK_HEAD_DIM = 64  # gpt-oss's
CAPPED_HEAD_DIMS = 128, 256  # Gemma 2's
BIDIRECTIONAL_HEAD_DIMS = 128, 256  # Gemma 3's and 4's
RECURRENCES = [(recurrent.conv, 2048, 3, False), (recurrent.conv, 8192, 4)]
RECURRENCES += [(recurrent.scan, 48, 32, 128), (recurrent.scan, 48, 64, 256)]
RECURRENCES += [(recurrent.scan, 128, 80, 128, 8), (recurrent.delta, 16, 32, 128, 128)]
TOKENS, WIDTH = 2048, 1280
WIDEST_ROW = 14336
# By head size, bytes of a cached value, and whether scores are capped.
COVERING_ATTENTION = {(64, 2, False), (96, 1, False), (128, 1, False), (256, 2, True)}
COVERING_ATTENTION |= {(512, 1, False), (576, 2, False)}


def every_call(ops):
    """Yields an op and its arguments for each way that models call the ops.

    Integer arguments are never specialised, so sizes matter only where they pick a tile.
    """
    count, index = torch.zeros(1, dtype=torch.int32), torch.zeros(TOKENS, dtype=torch.int32)
    floats, routing = torch.zeros(TOKENS), ops.routing(TOKENS, 2, 2)
    rows = {kind: ops.rows(TOKENS, WIDTH, count, kind) for kind in Precision}
    pairs = ops.rows(TOKENS, WIDTH, count, Precision.HALF, 2)
    exact, narrow = rows[Precision.FULL], rows[Precision.HALF]
    for kind in FORMATS:
        yield "embed", exact, ops.weight([matrix_of(kind, WIDTH, WIDTH)]), index, index
    for coding, has_offsets, _ in KINDS.values():
        yield (
            "embed",
            exact,
            ops.weight([random_matrix(WIDTH, WIDTH, coding, has_offsets)]),
            index,
            index,
        )
    doubled = ops.rows(TOKENS, 2 * WIDEST_ROW, count, Precision.HALF)
    yield "add_and_gate", narrow, narrow, narrow, Gate.NONE
    yield "rms_norm", narrow, narrow, None, floats, 1e-6
    for kind, out in list(rows.items())[1:]:
        wide = ops.rows(TOKENS, WIDEST_ROW, count, kind)
        for gate in MLP_GATES:
            yield "add_and_gate", wide, doubled, doubled, gate
        yield "scale", wide, 2  # and its quantisation
        yield "rms_norm", out, exact, None, floats, 1e-6
        yield "rms_norm", out, exact, narrow, floats, 1e-6
    for each in rows.values():
        yield "gather", each, each, index
    for experts in 128, 256, 512:
        for router in RouterParams(), RouterParams(True, True, floats, floats):
            yield "moe_route", ops.routing(TOKENS, experts, 2), exact, router
    for size, groups, start in (128, 32, 0), (960, 8, 0), (511, 1, 3), (WIDEST_ROW, 1, 0):
        view = doubled.columns(start, size, groups)
        yield "copy", view, view
        yield "norm_and_gate", view, view, floats, 1e-6, view, Gate.SILU
    for shared, logits in (None, 2), (narrow, 2), (narrow, 3):
        yield (
            "moe_sum",
            narrow,
            pairs,
            routing,
            shared,
            ops.rows(TOKENS, logits, count),
        )
    for cap in 0, 30:
        yield "scale", exact, 2, cap
    yield "rope_cos_sin", exact, index, floats, 1.0
    yield "sample", index, exact, Sampling(floats, floats, index, index.long())
    batch = Batch(count, index, index, index, index[:256], index, 4096, index, index)
    for make, *sizes in RECURRENCES:
        each = make(ops, *sizes)
        states = torch.empty(1, each.layer.state_floats)
        yield each.op, narrow, *[narrow] * len(each.inputs), each.layer, states, batch
    for head_dim, dtype in itertools.product(HEAD_DIMS, [torch.bfloat16, FP8]):
        shape = CacheShape(1, 2, head_dim, 16, dtype, latent=LATENTS.get(head_dim, 0))
        (cache,) = ops.cache(shape, 1)
        qkv = ops.rows(TOKENS, 12 * head_dim, count, Precision.HALF)
        whole, partial = (ops.rows(TOKENS, n, count) for n in (head_dim, head_dim * 3 // 4))
        for angles, norms in itertools.product([None, whole], [None, (floats, floats)]):
            yield "rotary", qkv, angles, norms, 1e-6, cache, batch
        yield "rotary", qkv, partial, None, 1e-6, cache, batch
        yield "rotary", qkv, whole, (floats, floats), 1e-6, cache, None
        yield "rotary", qkv, whole, None, 1e-6, cache, batch, QueryScaling(0.1, 16384)
        caps = [0, 50] if head_dim in CAPPED_HEAD_DIMS else [0]
        for kind, cap in itertools.product(list(Precision)[1:], caps):
            out = ops.rows(TOKENS, 8 * cache.value_dim, count, kind)
            planner = planner_of(ops.gpu, out, cache, batch, 0)
            lists = {planner.shape: torch.zeros(planner.size, dtype=torch.int32)}
            arguments = out, qkv, cache, replace(batch, work_lists=lists), 0, None, cap
            for sinks in [None, floats] if head_dim == SINK_HEAD_DIM else [None]:
                yield "attention", *arguments, sinks
            if head_dim in BIDIRECTIONAL_HEAD_DIMS and not cap:
                yield "attention", out, qkv, cache, replace(batch, work_lists=lists, ends=index), 0


def every_gemm(ops):
    """Yields the GEMM's launch at each tile, for each weight format, gate and routing."""
    count = torch.zeros(1, dtype=torch.int32)
    for kind, gate, top_k in itertools.product([*FORMATS, *KINDS], [Gate.NONE, *MLP_GATES], [1, 2]):
        if kind in KINDS:
            matrix = random_matrix(WIDTH * (2 if gate else 1), WIDTH, *KINDS[kind])
        else:
            matrix = matrix_of(kind, WIDTH, WIDTH, 2 if gate else 1)
        weight = ops.weight([matrix], None, gate)
        x = ops.rows(TOKENS, WIDTH, count, operand_for(kind), 1 if gate else top_k)
        out = ops.rows(TOKENS, WIDTH, count, Precision.HALF, top_k)
        problem = out, x, weight, ops.routing(TOKENS, 2, 2) if top_k > 1 else None
        tiles = unsplit_tiles(GemmShape.of(ops.bucket(TOKENS), *problem), ops.gpu)
        for tile in tiles:
            yield from launch_gemm(ops.bucket(TOKENS), tile, *problem)
        for tokens in 4, 16:
            yield from launch_gemm(ops.bucket(tokens), replace(tiles[0], splits=2), *problem)


def every_launch(sm):
    name = RecordingOps(GPUS[sm], divmod(sm, 10)).name
    ops = TritonOps(name, torch.device("cpu"), gpu=GPUS[sm])
    calls, launches = list(every_call(ops)), list(every_gemm(ops))
    for tokens in 1, TOKENS:
        launches += ops.calls_of(lambda: [getattr(ops, op)(*rest) for op, *rest in calls], tokens)
    return distinct(launches)


def published_shapes(sm):
    """Returns the launches of the published shapes' decode steps, and of a step of prefill."""
    launches = []
    for raw in SHAPES.values():
        runner = bind_model(RecordingOps(GPUS[sm], divmod(sm, 10)), raw)
        for contexts in DECODE_STEPS.values():
            launches += launches_of(runner, contexts)
        launches += launches_of(runner, [TOKENS], TOKENS)
    return distinct(launches)


def cases_of(launch):
    """Lists the cases that a launch covers among its kernel's variants."""
    name, given = launch.name, launch.named_arguments
    if given.get("BITS"):
        return [(name, "low-bit", given["BITS"] > 4 and name == "_gemm")]
    if name == "_gemm":
        split, operand = given["products"] is not None, given["x"].dtype
        tile = given["OUTPUTS"], given["TOKENS"], split, operand
        return [
            (name, tile),
            (name, given["weights"].dtype, given["SCALE_ROWS"], given["block_scales"] is None),
        ]
    if name == "paged_attention" and given["ends"] is not None:
        return [(name, "bidirectional")]
    if name == "paged_attention":
        case = given["HEAD"][0], given["cache"].itemsize, bool(given["CAP"])
        return [(name, case)] if case in COVERING_ATTENTION else []
    return [name]


def weight_of(launch):
    """Ranks a launch by its tile, its operands, and its one-byte operands, which take most code."""
    sizes = [each.itemsize for each in launch.arguments if isinstance(each, torch.Tensor)]
    given = launch.constants
    tile = given.get("OUTPUTS", 0) * given.get("TOKENS", 0) * (2 if given.get("PAIRED") else 1)
    return tile, len(sizes), sizes.count(1)


def covering(launches):
    """The heaviest launch of each case. Among equals the last wins, whose sizes are largest."""
    heaviest = {case: each for each in sorted(launches, key=weight_of) for case in cases_of(each)}
    return list(dict.fromkeys(heaviest.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("sm", type=int, choices=GPUS)
    parser.add_argument("--covering", action="store_true", help="only the heaviest of each case")
    parser.add_argument("--shapes", action="store_true", help="those of the published shapes")
    arguments = parser.parse_args()
    launches = (published_shapes if arguments.shapes else every_launch)(arguments.sm)
    if arguments.covering:
        launches = covering(launches)
    for report in compile_all(launches, arguments.sm, os.cpu_count()):
        print(json.dumps(report), flush=True)
