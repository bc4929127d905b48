"""Joining and cutting matrices changes no weight."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from octavo.errors import StartupError
from octavo.models.loader import matrices
from octavo_kernels.ops import Coding, Matrix
from tests.support.low_bit import KINDS, random_k_quant, random_matrix

INPUTS = 272
INTEGER_TABLE = Coding(4, 32, tuple(float(n * abs(n)) for n in range(-8, 8)))


def matrix_of(kind):
    if kind == "int8":
        return Matrix(torch.randint(-127, 128, (5, INPUTS), dtype=torch.int8), torch.rand(5))
    if kind == "float":
        return Matrix(torch.randn(5, INPUTS))
    return random_matrix(5, INPUTS, *KINDS.get(kind, [INTEGER_TABLE]))


def weights(matrix):
    return matrices.dequantized(matrix, torch.float32)


@given(st.lists(st.sampled_from([*KINDS, "int8", "float", "table"]), min_size=1, max_size=3))
def test_any_parts_join_to_the_same_weights_and_stay_packed_if_a_coding_holds_all(kinds):
    torch.manual_seed(0)
    parts = list(map(matrix_of, kinds))
    (joined,) = matrices.join([list(parts)], torch.float32)
    torch.testing.assert_close(weights(joined), torch.cat(list(map(weights, parts))))
    if not {"float", "FP4", "4 bits, offsets, reordered"} & set(kinds):
        assert joined.values.dtype == torch.int8


def test_super_scales_outlast_a_join_only_where_every_part_of_every_expert_keeps_its_own():
    q4_k, q6_k = (
        random_k_quant(5, 512, *kind) for kind in [(Coding(4, 32), True), (Coding(6, 16), False)]
    )
    q4_1, last_rows = random_matrix(5, 512, Coding(4, 32), True), torch.tensor([4, 3])
    (joined,) = matrices.join([[q4_k, matrices.take_rows(q4_k, last_rows)]], torch.float32)
    assert torch.equal(joined.super_scales, q4_k.super_scales[[0, 1, 2, 3, 4, 4, 3]])
    for experts in [[q4_k, q6_k]], [[q4_k], [q6_k]], [[q4_k], [q4_1]]:
        assert all(each.super_scales is None for each in matrices.join(experts, torch.float32))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "reordered" not in kind])
@pytest.mark.parametrize(("start", "stop"), [(0, 128), (48, 96), (160, INPUTS)])
def test_a_ranks_inputs_keep_their_weights(kind, start, stop):
    matrix = matrix_of(kind)
    part = matrices.take_inputs("layer", matrix, start, stop)
    assert part.coding and torch.equal(weights(part), weights(matrix)[:, start:stop])


def test_a_rank_keeps_the_super_scales_of_whole_super_blocks():
    matrix = random_k_quant(5, 768, Coding(4, 32), True)
    part = matrices.take_inputs("layer", matrix, 256, 768)
    assert torch.equal(part.super_scales, matrix.super_scales[:, 1:])
    assert matrices.take_inputs("layer", matrix, 384, 768).super_scales is None


@pytest.mark.parametrize(("kind", "stop"), [("4 bits", 136), ("4 bits, offsets, reordered", 128)])
def test_a_cut_that_no_coding_allows_names_the_setting(kind, stop):
    with pytest.raises(StartupError, match="tensor_parallel_size"):
        matrices.take_inputs("layer", matrix_of(kind), 0, stop)
