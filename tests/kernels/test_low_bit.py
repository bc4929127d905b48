"""Low-bit weights on every CPU kernel: accuracy, batch invariance and edge values."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import octavo_kernels
from octavo.models.quantization.fp4 import E2M1
from octavo_kernels import low_bit
from octavo_kernels.layer_params import RouterParams
from octavo_kernels.ops import CODE_BITS, CODE_GROUPS, Coding, Matrix
from tests.kernels.test_linear import multiply
from tests.support.engines import KERNELS, NATIVE
from tests.support.kernels import blank, filled, ints, written
from tests.support.low_bit import CPU_KINDS, random_k_quant, random_matrix, weights_of

FORMS = st.tuples(
    st.builds(Coding, st.sampled_from(CODE_BITS), st.sampled_from(CODE_GROUPS), st.none()),
    st.booleans(),
    st.booleans(),
) | st.tuples(st.builds(Coding, st.just(4), st.sampled_from(CODE_GROUPS), st.just(E2M1)))
FORMS |= st.just(CPU_KINDS["W8A8"])
WIDE_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 127)


def exact_in_int8(rows, inputs):
    """Inputs that lose nothing when any 16 of them are quantised together."""
    return (torch.randint(0, 2, (rows, inputs)) * 2 - 1) * torch.randint(0, 2, (rows, inputs)) * 0.5


@pytest.mark.parametrize("name", KERNELS)
@settings(max_examples=80)
@given(
    form=FORMS,
    rows=st.integers(1, 5) | st.sampled_from([64, 65, 131]),
    units=st.integers(1, 19),
    outputs=st.integers(1, 50),
    gated=st.booleans(),
)
def test_linear_matches_the_definition_and_ignores_other_rows(
    name, form, rows, units, outputs, gated
):
    torch.manual_seed(0)
    ops, bias = octavo_kernels.create("cpu", 2, name), torch.randn(2 * outputs)
    matrix = random_matrix(2 * outputs, 16 * units, *form)
    for x, tolerance in (
        (exact_in_int8(rows, 16 * units), 1e-4),
        (torch.randn(rows, 16 * units), 0.1),
    ):
        expected = x.double() @ weights_of(matrix).T + bias
        if gated:
            expected = torch.nn.functional.silu(expected[:, :outputs]) * expected[:, outputs:]
        found = multiply(ops, x, matrix, bias, gated)
        torch.testing.assert_close(found.double(), expected, atol=tolerance, rtol=tolerance)
        assert torch.equal(found[-1:], multiply(ops, x[-1:], matrix, bias, gated))


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("kind", CPU_KINDS)
@pytest.mark.parametrize(("outputs", "gated"), [(1090, False), (4170, False), (4400, True)])
def test_one_row_of_a_large_weight_has_the_bits_that_it_has_in_a_batch(name, kind, outputs, gated):
    """Such a row takes the GEMV path."""
    torch.manual_seed(0)
    ops, x, bias = octavo_kernels.create("cpu", 2, name), torch.randn(2, 208), torch.randn(outputs)
    matrix = random_matrix(outputs, 208, *CPU_KINDS[kind])
    alone = multiply(ops, x[1:], matrix, bias, gated)
    assert torch.equal(alone, multiply(ops, x, matrix, bias, gated)[1:]) and alone.std() > 0.1


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize(
    "kind",
    [
        (Coding(4, 32), True),
        (Coding(5, 32), True),
        (Coding(6, 16), False),
        (Coding(4, 32, E2M1), False),
    ],
)
def test_super_blocks_hold_the_same_weights_in_less_memory(name, kind):
    torch.manual_seed(0)
    ops, x = octavo_kernels.create("cpu", 2, name), exact_in_int8(7, 768)
    matrix = random_k_quant(1090, 768, *kind)
    found = multiply(ops, x, matrix)
    expected = x.double() @ weights_of(matrix).T
    torch.testing.assert_close(found.double(), expected, atol=2e-5, rtol=0)
    assert torch.equal(found[-1:], multiply(ops, x[-1:], matrix))  # by the GEMV path
    plain = replace(matrix, super_scales=None)
    assert len(ops.weight([matrix]).data) < 0.96 * len(ops.weight([plain]).data)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("kind", CPU_KINDS)
def test_each_expert_has_its_own_codes_scales_and_order(name, kind):
    torch.manual_seed(0)
    ops, x = octavo_kernels.create("cpu", 2, name), exact_in_int8(150, 208)
    experts = [random_matrix(37, 208, *CPU_KINDS[kind]) for _ in range(3)]
    rows, routing = filled(ops, x), ops.routing(151, 3, 2)
    ops.moe_route(routing, filled(ops, torch.randn(150, 3)), RouterParams())
    out = ops.rows(151, 37, rows.count, repeat=2)
    ops.linear(out, rows, ops.weight(experts), routing)
    chosen = torch.stack(list(map(weights_of, experts)))[routing.expert_ids[:300]]
    expected = (chosen @ x.double().repeat_interleave(2, 0)[..., None])[..., 0]
    torch.testing.assert_close(out.live.double(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("kind", CPU_KINDS)
def test_an_embedding_is_exactly_the_tables_row(name, kind):
    torch.manual_seed(0)
    ops, ids = octavo_kernels.create("cpu", 1, name), ints([69, 0, 33, 16])
    matrix, out = random_matrix(70, 144, *CPU_KINDS[kind][:2]), blank(ops, 4, 144)
    ops.embed(out, ops.weight([matrix]), ids, ids)
    torch.testing.assert_close(written(out), weights_of(matrix)[ids].float(), atol=0, rtol=2e-7)


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("bits", CODE_BITS)
def test_the_largest_sums_do_not_overflow_and_nan_stays_in_its_row(name, bits):
    ops, half = octavo_kernels.create("cpu", 1, name), 2 ** (bits - 1)
    codes = torch.tensor([[half - 1], [-half]], dtype=torch.int8).expand(2, 64)
    x = torch.tensor([[3.0], [-3.0], [1.0], [1.0]]).repeat(1, 64)
    x[2, 40], x[3, 7] = torch.nan, torch.inf
    found = multiply(ops, x, Matrix(codes, torch.ones(2, 2), Coding(bits, 32)))
    torch.testing.assert_close(found[:2], x[:2] @ codes.float().T)
    assert found[2:].isnan().all()


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize(
    "coding",
    [None, Coding(5, 32), Coding(6, 16), Coding(6, 32), Coding(8, 32)]
    + [Coding(4, group, WIDE_TABLE) for group in (16, 32)],
    ids=str,
)
@given(seed=st.integers(0, 2**16), share=st.sampled_from([0.05, 0.3, 1.0]))
def test_inputs_along_a_weights_largest_row_do_not_overflow(name, coding, seed, share):
    """Such inputs give the largest sums. A `share` of one row's codes, in any tile, are extreme."""
    torch.manual_seed(seed)
    ops, row = octavo_kernels.create("cpu", 2, name), seed % 70
    matrix, half = random_matrix(70, 112, coding), 2 ** ((coding.bits if coding else 8) - 1)
    matrix.values.div_(8, rounding_mode="trunc")
    extreme = torch.randint(0, 2, (112,)) * (2 * half - 1) - half
    matrix.values[row] = extreme.where(torch.rand(112) < share, matrix.values[row])
    weights = weights_of(replace(matrix, scales=matrix.scales.fill_(1)))
    x = torch.stack([weights[row], -weights[row], weights[row].sign(), torch.ones(112)]).float()
    error = (multiply(ops, x, matrix) - x.double() @ weights.T).abs()
    assert (error <= 0.02 * x.norm(dim=1, keepdim=True) * weights.norm(dim=1)).all()


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_w8a8_rounds_inputs_to_about_eight_bits_and_keeps_an_outlier_to_its_block(name, size):
    torch.manual_seed(0)
    ops, x = octavo_kernels.create("cpu", 2, name), size * torch.randn(9, 1600)
    values = torch.randn(64, 1600)
    x[:, 5], values[:, 5], x[0] = 30 * size, 0, 0
    matrix = replace(ops.quantize(values, torch.int8), int8_inputs=True)
    found, expected = multiply(ops, x, matrix).double(), x.double() @ weights_of(matrix).T
    assert 0.003 < (found - expected).norm() / expected.norm() < 0.02 and not found[0].any()


@pytest.mark.parametrize("name", NATIVE)
def test_w8a8_is_plain_int8_where_the_inputs_are_no_multiple_of_16(name):
    torch.manual_seed(0)
    ops, x = octavo_kernels.create("cpu", 2, name), torch.randn(3, 72)
    matrix = random_matrix(8, 72, None)
    plain = replace(matrix, int8_inputs=False)
    assert torch.equal(multiply(ops, x, matrix), multiply(ops, x, plain))


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("bits", [4, 6])
def test_searched_scales_beat_rounding_by_the_largest_weight(name, bits):
    torch.manual_seed(0)
    values, half = torch.randn(64, 208).bfloat16(), 2 ** (bits - 1)
    values[0], values[1, 5] = 0, torch.inf
    matrix = octavo_kernels.create("cpu", 2, name).quantize(values, Coding(bits, 32))
    assert not weights_of(matrix)[0].any() and not matrix.scales[1].isfinite().all()
    assert -half <= matrix.values[2:].min() and matrix.values[2:].max() < half
    groups = values[2:, :192].float().unflatten(1, (-1, 32))
    step = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -half
    plain = ((groups / step).round().clamp(-half, half - 1) * step - groups).norm()
    assert (weights_of(matrix)[2:, :192] - groups.flatten(1)).norm() < 0.97 * plain


@given(st.sampled_from(CODE_BITS), st.integers(1, 40))
def test_codes_come_back_from_their_planes(bits, units):
    codes = random_matrix(3, 16 * units, Coding(bits, 16)).values
    assert torch.equal(low_bit.from_planes(low_bit.to_planes(codes, bits), bits, 16 * units), codes)
