import pytest
import torch

from octavo_kernels.ops import FP8, Gate, Kind, Matrix, ceil_div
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
    x = filled(ops, uneven(rows, inputs), Kind.OPERAND)
    found, expected = (blank(ops, x, outputs, Kind.OPERAND if gated else Kind.EXACT) for _ in "12")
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
        x = filled(ops, values[-rows:], Kind.OPERAND)
        out = blank(ops, x, outputs)
        (each,) = launch(ops, rows, "linear", out, x, weight)
        tiles.add((each.constants["OUTPUTS"], each.constants["TOKENS"]))
        results.append(out.live[-3:])
    assert len(tiles) == 3
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    ("kind", "tokens", "count", "choices"),
    [("channel", 1, 9, 3), ("block", 21, 5, 2), ("channel", 70, 3, 2), ("bfloat16", 37, 3, 1)],
)
def test_experts_match_the_reference(ops, kind, tokens, count, choices):
    hidden, inner = 140, 150
    up = ops.weight([matrix_of(kind, inner, hidden, 2) for _ in range(count)], None, Gate.SILU)
    down = ops.weight([matrix_of(kind, hidden, inner) for _ in range(count)])
    x = filled(ops, uneven(tokens, hidden), Kind.OPERAND)
    routing = ops.routing(len(x.data), count, choices)
    scores = torch.randn(tokens, count) - 9 * (torch.arange(count) == 1)  # one expert stays idle
    ops.reference.route(routing, filled(ops, scores, count=x.count), True)
    for weight, out_kind in [(up, Kind.OPERAND), (down, Kind.NARROW)]:
        found, expected = (blank(ops, x, weight.outputs, out_kind, choices) for _ in "12")
        launch(ops, tokens, "linear", found, x, weight, routing)
        ops.reference.linear(expected, x, weight, routing)
        assert_same_rows(found, expected, 0.03)
        x = expected


@without_fp8
@pytest.mark.parametrize(
    ("tokens", "count", "choices", "shared"),
    [
        (140, 11, 8, None),
        *((*sizes, shared) for sizes in [(1, 2, 2), (9, 60, 4), (5, 130, 1)] for shared in SHARED),
    ],
)
def test_routing_and_mixing_match_the_reference(ops, tokens, count, choices, shared):
    width = count + (shared == "gated")
    logits = filled(ops, (3 * torch.randn(tokens, width)).round())  # full of ties
    ours, theirs = (ops.routing(len(logits.data), count, choices) for _ in "12")
    launch(ops, tokens, "route", ours, logits, not shared)
    ops.reference.route(theirs, logits, not shared)
    assert torch.equal(ours.chosen, theirs.chosen) and torch.equal(ours.plan, theirs.plan)
    torch.testing.assert_close(ours.weights, theirs.weights)

    width = 130 if tokens < 100 else 3
    routed = filled(ops, torch.randn(tokens * choices, width), Kind.NARROW, choices, logits.count)
    extra = (
        filled(ops, torch.randn(tokens, width), Kind.NARROW, 1, logits.count) if shared else None
    )
    found, expected = (blank(ops, logits, width, Kind.NARROW) for _ in "12")
    launch(ops, tokens, "mix", found, routed, ours, extra, logits)
    ops.reference.mix(expected, routed, ours, extra, logits)
    assert_same_rows(found, expected)


@without_fp8
def test_a_token_of_nan_goes_to_real_experts(ops):
    logits, routing = filled(ops, torch.full((1, 5), torch.nan)), ops.routing(4, 5, 3)
    launch(ops, 1, "route", routing, logits, True)
    assert routing.chosen[:3].tolist() == [0, 1, 2] and routing.weights[:3].isnan().all()
