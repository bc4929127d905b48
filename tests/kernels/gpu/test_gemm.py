"""The GEMM and MoE routing in Triton: accuracy and batch invariance."""

import pytest
import torch

from octavo_kernels.ops import FP8, Gate, Matrix, Precision, ceil_div
from tests.support.gpu import ON_GPU, assert_same_rows, blank, filled, launch, without_fp8

pytestmark = pytest.mark.gpu
FORMATS = ["channel", "block", "ragged block", "int8", "bfloat16"]
SIZES = [(1, 1, 1, Gate.SILU), (17, 300, 130, Gate.GELU)]
SIZES += [(37, 130, 9, Gate.NONE), (131, 200, 270, Gate.NONE)]
SIZES += [(777, 4100, 6150, Gate.NONE), (777, 4100, 3100, Gate.SILU)] * ON_GPU
SHARED = None, "gated", "ungated"


def matrix_of(kind, outputs, inputs, parts=1):
    values = torch.randn(parts * outputs, inputs)
    if kind == "bfloat16":
        return Matrix((values / inputs**0.5).bfloat16())
    scales = (0.5 + torch.rand(parts, outputs, ceil_div(inputs, 128))) / 30 / inputs**0.5
    if kind == "block":
        scales = scales[:, ::128].repeat_interleave(128, 1)[:, :outputs]
    scales = scales.flatten(0, 1) if "block" in kind else scales[..., 0].flatten()
    return Matrix((30 * values).clamp(-127, 127).to(torch.int8 if kind == "int8" else FP8), scales)


def uneven(rows, inputs):
    """Each row and group has a size of its own."""
    sizes = (4 * torch.rand(rows, ceil_div(inputs, 128))).repeat_interleave(128, 1)
    return torch.randn(rows, inputs) * sizes[:, :inputs]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(("rows", "inputs", "outputs", "gated"), SIZES)
def test_linear_matches_the_reference(ops, kind, rows, inputs, outputs, gated):
    matrix = matrix_of(kind, outputs, inputs, 2 if gated else 1)
    weight = ops.weight([matrix], torch.randn(len(matrix.values)), gated)
    x = filled(ops, uneven(rows, inputs), Precision.GEMM_INPUT)
    found, expected = (
        blank(ops, x, outputs, Precision.GEMM_INPUT if gated else Precision.FULL) for _ in "12"
    )
    launch(ops, rows, "linear", found, x, weight)
    ops.reference.linear(expected, x, weight)
    if gated:
        assert_same_rows(found, expected, 0.03)
    else:  # the FP8 tensor cores keep some 13 bits within a step
        assert_same_rows(found, expected, 2e-3 if ON_GPU else 1e-5)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_row_has_the_same_bits_in_every_tile(ops, kind):
    inputs, outputs = (4096, 8192) if ON_GPU else (300, 256)
    weight, values = ops.weight([matrix_of(kind, outputs, inputs)]), uneven(512, inputs)
    results, tiles = [], set()
    for rows in (512 if ON_GPU else 200, 40, 3):
        x = filled(ops, values[-rows:], Precision.GEMM_INPUT)
        out = blank(ops, x, outputs)
        (each,) = launch(ops, rows, "linear", out, x, weight)
        tiles.add((each.constants["OUTPUTS"], each.constants["TOKENS"]))
        results.append(out.live[-3:])
    assert len(tiles) == 3
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    ("kind", "tokens", "count", "top_k"),
    [("channel", 1, 9, 3), ("block", 21, 5, 2), ("channel", 70, 3, 2), ("bfloat16", 37, 3, 1)],
)
def test_experts_match_the_reference(ops, kind, tokens, count, top_k):
    hidden, inner = 140, 150
    up = ops.weight([matrix_of(kind, inner, hidden, 2) for _ in range(count)], None, Gate.SILU)
    down = ops.weight([matrix_of(kind, hidden, inner) for _ in range(count)])
    x = filled(ops, uneven(tokens, hidden), Precision.GEMM_INPUT)
    routing = ops.routing(len(x.data), count, top_k)
    scores = torch.randn(tokens, count) - 9 * (torch.arange(count) == 1)  # one expert stays idle
    ops.reference.moe_route(routing, filled(ops, scores, count=x.count), True)
    for weight, out_kind in [(up, Precision.GEMM_INPUT), (down, Precision.HALF)]:
        found, expected = (blank(ops, x, weight.outputs, out_kind, top_k) for _ in "12")
        launch(ops, tokens, "linear", found, x, weight, routing)
        ops.reference.linear(expected, x, weight, routing)
        assert_same_rows(found, expected, 0.03)
        x = expected


@without_fp8
@pytest.mark.parametrize(
    ("tokens", "count", "top_k", "shared"),
    [
        (140, 11, 8, None),
        *((*sizes, shared) for sizes in [(1, 2, 2), (9, 60, 4), (5, 130, 1)] for shared in SHARED),
    ],
)
def test_moe_route_and_sum_match_the_reference(ops, tokens, count, top_k, shared):
    width = count + (shared == "gated")
    logits = filled(ops, (3 * torch.randn(tokens, width)).round())  # full of ties
    ours, theirs = (ops.routing(len(logits.data), count, top_k) for _ in "12")
    launch(ops, tokens, "moe_route", ours, logits, not shared)
    ops.reference.moe_route(theirs, logits, not shared)
    assert torch.equal(ours.expert_ids, theirs.expert_ids) and torch.equal(
        ours.sorted_pairs, theirs.sorted_pairs
    )
    torch.testing.assert_close(ours.weights, theirs.weights)

    width = 130 if tokens < 100 else 3
    routed = filled(ops, torch.randn(tokens * top_k, width), Precision.HALF, top_k, logits.count)
    extra = (
        filled(ops, torch.randn(tokens, width), Precision.HALF, 1, logits.count) if shared else None
    )
    found, expected = (blank(ops, logits, width, Precision.HALF) for _ in "12")
    launch(ops, tokens, "moe_sum", found, routed, ours, extra, logits)
    ops.reference.moe_sum(expected, routed, ours, extra, logits)
    assert_same_rows(found, expected)


@without_fp8
def test_a_token_of_nan_goes_to_real_experts(ops):
    logits, routing = filled(ops, torch.full((1, 5), torch.nan)), ops.routing(4, 5, 3)
    launch(ops, 1, "moe_route", routing, logits, True)
    assert routing.expert_ids[:3].tolist() == [0, 1, 2] and routing.weights[:3].isnan().all()
