"""The CPU GEMM and weight quantisation: accuracy, batch invariance and edge values."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import octavo_kernels
from octavo_kernels.ops import FP8, Matrix
from tests.support.engines import KERNELS, NATIVE

FORMATS = [FP8, torch.int8, torch.bfloat16, torch.float16, torch.float32]
BLOCKS = "FP8 with a scale for each group"


def multiply(ops, x, matrix, bias=None, gated=False):
    count = torch.tensor(len(x), dtype=torch.int32)
    rows = ops.rows(len(x), x.shape[1], count)
    out = ops.rows(len(x), len(matrix.values) // (2 if gated else 1), count)
    rows.live.copy_(x)
    ops.linear(out, rows, ops.weight([matrix], bias, gated))
    return out.live


def matrix_of(ops, values, dtype):
    if dtype == BLOCKS:
        groups = [ops.quantize(group, FP8) for group in values.split(128, dim=1)]
        codes = torch.cat([group.values.view(torch.uint8) for group in groups], 1).view(FP8)
        return Matrix(codes, torch.stack([group.scales for group in groups], 1))
    return ops.quantize(values, dtype) if dtype.itemsize == 1 else Matrix(values.to(dtype))


def widened(matrix):
    if matrix.scales is None:
        return matrix.values.double()
    outputs, inputs = matrix.values.shape
    scales = matrix.scales.view(outputs, -1).repeat_interleave(
        128 if matrix.scales.ndim > 1 else inputs, 1
    )
    return matrix.values.double() * scales[:, :inputs]


@pytest.mark.parametrize("name", KERNELS)
@given(
    dtype=st.sampled_from([*FORMATS, BLOCKS]),
    rows=st.integers(1, 40) | st.sampled_from([49, 97, 200, 401]),
    inputs=st.integers(1, 300),
    outputs=st.integers(1, 50),
    biased=st.booleans(),
    gated=st.booleans(),
)
def test_linear_matches_torch_and_ignores_other_rows(
    name, dtype, rows, inputs, outputs, biased, gated
):
    torch.manual_seed(0)
    ops = octavo_kernels.create("cpu", 2, name)
    x, bias = torch.randn(rows, inputs), torch.randn(2 * outputs) if biased else None
    matrix = matrix_of(ops, torch.randn(2 * outputs, inputs) / inputs**0.5, dtype)
    expected = x.double() @ widened(matrix).T + (bias if biased else 0)
    if gated:
        expected = torch.nn.functional.silu(expected[:, :outputs]) * expected[:, outputs:]
    found = multiply(ops, x, matrix, bias, gated)
    tolerance = 2e-5 if matrix.scales is None else 1e-2
    torch.testing.assert_close(found.double(), expected, atol=tolerance, rtol=tolerance)
    assert torch.equal(found[-1:], multiply(ops, x[-1:], matrix, bias, gated))


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("dtype", [*FORMATS, BLOCKS], ids=str)
def test_a_single_row_through_a_wide_matrix_has_the_bits_that_it_has_in_a_batch(name, dtype):
    torch.manual_seed(0)
    ops = octavo_kernels.create("cpu", 2, name)
    small = (576, False), (1090, True)
    for outputs, gated in *small, (4096, False), (4098, True), (4270, False), (4934, True):
        x, bias = torch.randn(2, 290), torch.randn(outputs)
        matrix = matrix_of(ops, torch.randn(outputs, 290), dtype)
        alone = multiply(ops, x[:1], matrix, bias, gated)
        assert torch.equal(alone, multiply(ops, x, matrix, bias, gated)[:1]) and alone.any()


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("dtype", [FP8, torch.bfloat16], ids=str)
def test_every_number_of_rows_has_the_bits_of_single_rows(name, dtype):
    """Each number is cut into register blocks in its own way, and no block may be left out."""
    torch.manual_seed(0)
    ops = octavo_kernels.create("cpu", 2, name)
    x, matrix = torch.randn(64, 160), matrix_of(ops, torch.randn(40, 160), dtype)
    alone = torch.cat([multiply(ops, row, matrix) for row in x.split(1)])
    for rows in range(2, len(x) + 1):
        assert torch.equal(multiply(ops, x[:rows], matrix), alone[:rows]), rows


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("dtype", [FP8, torch.int8, BLOCKS], ids=str)
@given(
    rows=st.integers(36, 75) | st.sampled_from([192, 193, 385]),
    inputs=st.integers(1, 400),
    outputs=st.integers(1, 50),
    gated=st.booleans(),
)
def test_many_rows_have_the_bits_that_they_have_in_small_batches(
    name, dtype, rows, inputs, outputs, gated
):
    """Strassen's algorithm adds rows to one another, which must leave no trace."""
    torch.manual_seed(0)
    ops = octavo_kernels.create("cpu", 2, name)
    x, bias = torch.randn(rows, inputs) ** 3, torch.randn(2 * outputs)
    matrix = matrix_of(ops, torch.randn(2 * outputs, inputs), dtype)
    apart = [multiply(ops, few, matrix, bias, gated) for few in x.split(25)]
    assert torch.equal(multiply(ops, x, matrix, bias, gated), torch.cat(apart))


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("broken", [torch.nan, torch.inf, -torch.inf, 3e38])
def test_a_row_that_is_not_finite_spoils_no_other(name, broken):
    torch.manual_seed(0)
    ops = octavo_kernels.create("cpu", 2, name)
    x, matrix = torch.randn(48, 256), matrix_of(ops, torch.randn(64, 256), FP8)
    expected, is_broken = multiply(ops, x, matrix), torch.arange(48) % 3 == 0
    x[is_broken, ::5] = broken
    found = multiply(ops, x, matrix)
    assert torch.equal(found[~is_broken], expected[~is_broken])
    assert not found[is_broken].isfinite().any()


@pytest.mark.parametrize("name", KERNELS)
def test_every_fp8_value_survives_packing(name):
    ops = octavo_kernels.create("cpu", 1, name)
    codes = torch.tensor([c for c in range(256) if c & 127 != 127], dtype=torch.uint8).view(FP8)
    count = torch.tensor(1, dtype=torch.int32)
    out = ops.rows(1, len(codes), count)
    ids = torch.zeros(1, dtype=torch.int32)
    ops.embed(out, ops.weight([Matrix(codes[None], torch.ones(1))]), ids, ids)
    least_exact, most_error = (2, 1 / 8) if name == "avx2" else (1 / 8, 1 / 16)
    exact = codes.float().abs() >= least_exact
    assert torch.equal(out.live[0][exact], codes.float()[exact])
    assert (out.live[0] - codes.float()).abs().max() <= most_error


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("outlier", [1, 30, 100])
def test_packing_adds_little_to_fp8s_own_error_beside_an_outlier(name, outlier):
    torch.manual_seed(0)
    ops, values = octavo_kernels.create("cpu", 1, name), torch.randn(32, 1024)
    values[:, 0] = outlier
    matrix = ops.quantize(values, FP8)
    out, ids = ops.rows(32, 1024, torch.tensor(32, dtype=torch.int32)), torch.arange(32).int()
    ops.embed(out, ops.weight([matrix]), ids, ids)
    own_error = (matrix.values.float() * matrix.scales[:, None] - values)[:, 1:].norm()
    assert (out.live - values)[:, 1:].norm() < (1.2 if outlier == 100 else 1.02) * own_error


@pytest.mark.parametrize("name", KERNELS)
def test_a_row_far_below_its_scale_loses_nothing(name):
    """As under one scale for a whole tensor."""
    ops = octavo_kernels.create("cpu", 1, name)
    codes = torch.arange(40, dtype=torch.uint8).expand(40, -1).tril().view(FP8)
    out, ids = ops.rows(40, 40, torch.tensor(40, dtype=torch.int32)), torch.arange(40).int()
    ops.embed(out, ops.weight([Matrix(codes, torch.ones(40))]), ids, ids)
    assert torch.equal(out.live, codes.float())


@pytest.mark.parametrize("name", KERNELS)
def test_every_finite_float16_is_widened_exactly(name):
    ops = octavo_kernels.create("cpu", 1, name)
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    values = values[values.isfinite()][:, None]
    assert torch.equal(multiply(ops, torch.ones(1, 1), Matrix(values)), values.float().T)


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("rows", [3, 48])
@pytest.mark.parametrize("every", [1, 128])  # the second gives the largest int16 inputs
def test_the_largest_possible_integer_sum_does_not_overflow(name, size, rows, every):
    matrix = Matrix(torch.full((64, 1024), 448.0).to(FP8), torch.ones(64))
    x = torch.zeros(rows, 1024)
    x[:, ::every] = size
    found = multiply(octavo_kernels.create("cpu", 1, name), x, matrix)
    expected = torch.full((rows, 64), size * 448 * 1024 / every)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("source", FORMATS[2:])
def test_quantising_rounds_as_torch_does_and_beats_the_plain_scale(name, source):
    torch.manual_seed(0)
    ops = octavo_kernels.create("cpu", 2, name)
    values = (torch.randn(37, 333) * torch.rand(37, 333) ** 3).to(source)
    fp8, int8 = ops.quantize(values, FP8), ops.quantize(values, torch.int8)
    assert torch.equal(fp8.values.float(), (values / fp8.scales[:, None]).to(FP8).float())
    assert torch.equal(int8.values.float(), (values / int8.scales[:, None]).round())
    scales = values.float().abs().amax(1) / 448
    plain = Matrix((values / scales[:, None]).to(FP8), scales)
    assert (widened(fp8) - values).norm() < 0.95 * (widened(plain) - values).norm()


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("dtype", FORMATS[:2])
def test_a_zero_row_stays_zero_and_a_broken_row_is_marked(name, dtype):
    values = torch.tensor([[0.0, 0.0], [1.0, torch.inf], [torch.nan, 1.0]])
    matrix = octavo_kernels.create("cpu", 1, name).quantize(values, dtype)
    assert matrix.scales.isnan().tolist() == [False, True, True]
    assert not widened(matrix)[0].any()


def test_the_variable_forces_kernels_and_names_those_that_exist(monkeypatch):
    for name in KERNELS:
        monkeypatch.setenv("OCTAVO_KERNELS", name)
        assert octavo_kernels.create("cpu", 1).name == name
    monkeypatch.setenv("OCTAVO_KERNELS", "sse9")
    with pytest.raises(octavo_kernels.UnknownKernelsError, match=r"sse9.*reference"):
        octavo_kernels.create("cpu", 1)
