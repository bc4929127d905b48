import pytest
import torch

from octavo_kernels.ops import Kind, Sampling
from tests.gpu.support import DEVICE, ON_GPU, assert_same_rows, blank, filled, ints, launch
from tests.gpu.test_matmul import FORMATS, matrix_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", FORMATS)
def test_embedding_matches_the_reference(ops, kind):
    table = ops.weight([matrix_of(kind, 301, 200)])
    ids, drawn = ints([0, 300, -2, 129, -1, -3, 7, 8, 9]), ints([5, 299, -1])
    found, expected = (filled(ops, torch.zeros(len(ids), 200)) for _ in "12")
    launch(ops, 16, "embed", found, table, ids, drawn)
    ops.reference.embed(expected, table, ints([0, 300, 299, 129, 5, 0, 7, 8, 9]), drawn)
    assert_same_rows(found, expected, 1e-6)


@pytest.mark.parametrize("kind", Kind)
def test_gather_matches_the_reference(ops, kind):
    x, index = filled(ops, torch.randn(30, 300), kind), ints([29, 0, 7, 7, 12, 3])
    found, expected = (filled(ops, torch.zeros(6, 300), kind) for _ in "12")
    launch(ops, 8, "gather", found, x, index)
    ops.reference.gather(expected, x, index)
    assert_same_rows(found, expected, 0)


@pytest.mark.parametrize("width", [1, 128, 577, 4096, 5000])
@pytest.mark.parametrize("adds", [False, True])
def test_norm_matches_the_reference(ops, width, adds):
    values, weight = torch.randn(3, width) * torch.tensor([[0], [1], [1e3]]), torch.randn(width)
    delta = filled(ops, torch.randn(3, width), Kind.NARROW) if adds else None
    ours, theirs = filled(ops, values), filled(ops, values)
    found, expected = (blank(ops, ours, width, Kind.OPERAND) for _ in "12")
    launch(ops, 4, "norm", found, ours, delta, ops.vector(weight), 1e-5)
    ops.reference.norm(expected, theirs, delta, ops.vector(weight), 1e-5)
    assert_same_rows(ours, theirs, 0)
    assert_same_rows(found, expected)


def test_angles_match_the_reference_at_any_position(ops):
    positions = ints([0, 1, 2, 3, 355, 4097, 131071, 10**6, 2**24])
    frequencies = ops.vector(1e4 ** -torch.linspace(0, 1, 40))
    found, expected = (filled(ops, torch.zeros(len(positions), 80)) for _ in "12")
    launch(ops, 16, "angles", found, positions, frequencies, 1.2)
    ops.reference.angles(expected, positions, frequencies, 1.2)
    assert_same_rows(found, expected, 3e-7)


def draws(ops, logits, settings):
    temperature, top_k, top_p = zip(*settings, strict=True)
    keys = torch.randint(-(2**63), 2**63 - 1, (len(logits),))
    floats = (
        torch.tensor(each, dtype=torch.float32, device=DEVICE) for each in (temperature, top_p)
    )
    sampling, rows = Sampling(*floats, ints(top_k), keys.to(DEVICE)), filled(ops, logits)
    found, expected = ints([-7] * (len(logits) + 1)), ints([-7] * (len(logits) + 1))
    launch(ops, len(logits) + 1, "sample", found, rows, sampling)
    ops.reference.sample(expected, rows, sampling)
    return found.tolist(), expected.tolist()


@pytest.mark.parametrize("size", [1, 45, 4500] + [151936] * ON_GPU)
@pytest.mark.parametrize("spread", [0, 3])
def test_draws_equal_the_references(ops, size, spread):
    settings = [(t, k, p) for t in (1e-4, 1.3) for k in (0, 1, 7) for p in (0, 0.6, 1)]
    settings += [(0, 0, 1), (0.7, 10**6, 0.9)]
    logits = torch.randn(len(settings), size) * spread - 100
    logits[::2] = (4 * logits[::2]).round() / 4  # ties
    found, expected = draws(ops, logits, settings)
    assert found == expected


@pytest.mark.parametrize("setting", [(0, 0, 1), (1, 2, 0.9)])
def test_broken_logits_are_reported_and_masked_ones_never_drawn(ops, setting):
    inf = torch.inf
    logits = torch.tensor([[0, torch.nan, 1], [0, inf, 1], [-inf, -inf, -inf], [-inf, -5, -inf]])
    assert draws(ops, logits, [setting] * 4)[0] == [-1, -1, -1, 1, -7]


def test_torch_code_replays_between_kernels_on_its_buckets_rows(ops):
    x, index = filled(ops, torch.randn(8, 30)), ints(list(range(8)))
    before, after = (filled(ops, torch.zeros(8, 30)) for _ in "12")

    def calls():
        ops.gather(before, x, index)
        ops.edit(before, lambda rows: rows.neg_())
        ops.gather(after, before, index)

    replay = ops.record(calls, 8)
    for tokens in (8, 4):
        replay(tokens)
        assert torch.equal(after.live[:tokens], -x.live[:tokens])
