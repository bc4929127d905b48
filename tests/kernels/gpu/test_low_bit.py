"""Low-bit weights in the Triton kernels: accuracy and batch invariance."""

from dataclasses import replace

import pytest
import torch

from octavo_kernels.layer_params import RouterParams
from octavo_kernels.ops import Gate, Precision
from tests.support.gpu import ON_GPU, assert_same_rows, blank, filled, launch
from tests.support.low_bit import KINDS, random_matrix

pytestmark = pytest.mark.gpu
SIZES = [(17, 592, 130, Gate.NONE), (3, 48, 9, Gate.SILU)]
SIZES += [(777, 4112, 3100, Gate.SILU)] * ON_GPU


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rows", "inputs", "outputs", "gate"), SIZES)
def test_linear_matches_the_reference(ops, kind, rows, inputs, outputs, gate):
    matrix = random_matrix(outputs * (2 if gate else 1), inputs, *KINDS[kind])
    weight = ops.weight([matrix], torch.randn(len(matrix.values)), gate)
    x = filled(ops, torch.randn(rows, inputs), Precision.HALF)
    found, expected = (blank(ops, x, outputs) for _ in "12")
    launch(ops, rows, "linear", found, x, weight)
    ops.reference.linear(expected, x, weight)
    assert_same_rows(found, expected, 0.03 if gate else 0.01)  # a weight is rounded to bfloat16


@pytest.mark.parametrize("kind", KINDS)
def test_an_embedding_matches_the_reference(ops, kind):
    table = ops.weight([random_matrix(200, 272, *KINDS[kind][:2])])
    x = filled(ops, torch.zeros(19, 1))
    ids = torch.randint(0, 200, (len(x.data),), dtype=torch.int32, device=ops.device)
    found, expected = (blank(ops, x, 272) for _ in "12")
    launch(ops, 19, "embed", found, table, ids, ids)
    ops.reference.embed(expected, table, ids, ids)
    assert_same_rows(found, expected, 1e-6)


@pytest.mark.parametrize("kind", ["4 bits, offsets, reordered", "6 bits"])
def test_experts_match_the_reference_with_the_same_bits_in_every_tile_and_split(ops, kind):
    from octavo_kernels.gpu.gemm.kernel import launch_gemm
    from octavo_kernels.gpu.gemm.tiles import GemmShape, unsplit_tiles

    inputs, outputs = (4112, 4096) if ON_GPU else (272, 128)
    weight = ops.weight([random_matrix(outputs, inputs, *KINDS[kind]) for _ in "12"])
    values, scores = torch.randn(64, inputs), torch.randn(64, 2)

    def problem(rows):
        x = filled(ops, values[-rows:], Precision.HALF)
        routing = ops.routing(len(x.data), 2, 2)
        ops.reference.moe_route(routing, filled(ops, scores[-rows:], count=x.count), RouterParams())
        return blank(ops, x, outputs, repeat=2), x, weight, routing

    def run(rows, tile):
        out, *rest = problem(rows)
        for each in launch_gemm(ops.bucket(rows), tile, out, *rest):
            each()
        return out

    first, *others = unsplit_tiles(GemmShape.of(ops.bucket(64), *problem(64)), ops.gpu)
    found, (expected, *rest) = run(3, first), problem(3)
    ops.reference.linear(expected, *rest)
    assert_same_rows(found, expected, 0.01)
    assert len(others) >= 2
    for rows, tile in [
        *((tile.tokens - 1, tile) for tile in others),
        (13, replace(first, splits=2)),
    ]:
        assert torch.equal(run(rows, tile).live[-6:], found.live), tile
