"""The sampler on the CPU kernels and the reference, against transformers and each other."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

import octavo_kernels
from octavo.engine.sample.sampler import sample_key
from octavo_kernels.ops import Sampling
from tests.support.engines import KERNELS, NATIVE


def draw(name, logits, count, temperature=1.0, top_k=0, top_p=1.0):
    """`count` draws from one row of logits, at successive positions of one seed."""
    ops = octavo_kernels.create("cpu", 2, name)
    rows = ops.rows(count, len(logits), torch.tensor(count, dtype=torch.int32))
    rows.live.copy_(logits)
    keys = torch.tensor([sample_key(7, position) for position in range(count)], dtype=torch.uint64)
    sampling = Sampling(
        torch.full((count,), float(temperature)),
        torch.full((count,), float(top_p)),
        torch.full((count,), top_k, dtype=torch.int32),
        keys.view(torch.int64),
    )
    out = torch.empty(count, dtype=torch.int32)
    ops.sample(out, rows, sampling)
    return out


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.7, 0, 0.9), (2, 5, 1), (1.5, 20, 0.6)]
)
def test_samples_follow_the_distribution_of_transformers(name, temperature, top_k, top_p):
    torch.manual_seed(0)
    logits, count = torch.randn(45), 6000
    scores = TopKLogitsWarper(top_k or 45)(None, logits[None] / temperature)
    expected = TopPLogitsWarper(top_p)(None, scores)[0].softmax(0) * count
    seen = draw(name, logits, count, temperature, top_k, top_p).bincount(minlength=45)
    kept = expected > 0
    assert torch.equal(seen > 0, kept)
    freedom = kept.sum() - 1
    chi_square = ((seen - expected)[kept] ** 2 / expected[kept]).sum()
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("name", NATIVE)
@given(
    size=st.integers(1, 70) | st.just(5000),
    spread=st.sampled_from([0, 0.1, 3, 50]),
    temperature=st.sampled_from([0, 1e-4, 0.7, 1, 1e6]),
    top_k=st.sampled_from([0, 1, 3, 50, 10**6]),
    top_p=st.sampled_from([0, 0.31, 0.93, 1]),
)
def test_native_samples_equal_the_references(name, size, spread, temperature, top_k, top_p):
    torch.manual_seed(size)
    logits = torch.randn(size) * spread - 100
    if temperature > 100:  # float32 weights tie where float64 ones do not
        top_k, top_p = 0, 1
    arguments = logits, 8, temperature, top_k, top_p
    assert torch.equal(draw(name, *arguments), draw("reference", *arguments))


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_logits_are_reported_and_masked_ones_never_sampled(name, temperature):
    for value in (torch.nan, torch.inf):
        assert draw(name, torch.tensor([0, value, 1]), 1, temperature).item() == -1
    assert draw(name, torch.tensor([-torch.inf, -5, -torch.inf]), 50, temperature).eq(1).all()


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("temperature", [-0.01, 1e-44, torch.nan])
def test_a_temperature_that_cannot_divide_is_greedy(name, temperature):
    assert draw(name, torch.tensor([0.0, 9, 1]), 4, temperature, top_p=0.9).eq(1).all()


def test_keys_made_for_a_whole_batch_equal_those_made_one_by_one():
    seeds, positions = [0, 1, 2**63, 2**64 - 1, 12345], [0, 2**31, 7, 131071, 1]
    keys = sample_key(np.array(seeds, np.uint64), np.array(positions, np.uint64))
    assert keys.tolist() == list(map(sample_key, seeds, positions))
