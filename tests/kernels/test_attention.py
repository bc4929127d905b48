"""Paged attention on the CPU kernels and the reference, against torch's SDPA."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import octavo_kernels
from octavo_kernels.ops import FP8, Batch, CacheShape
from tests.support.engines import KERNELS, NATIVE


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def attend(ops, qkv, shape, window, cuts, *scores):
    """One sequence, fed in the chunks that `cuts` ends, into scattered blocks full of NaN."""
    length, size = len(qkv), shape.block_size
    table = torch.randperm(length // size + 3).int()
    (cache,) = ops.cache(shape, len(table))
    cache.data.view(torch.uint8).fill_(0xFF)
    parts = []
    for start, end in zip([0, *cuts], [*cuts, length], strict=True):
        count, positions = ints(end - start), torch.arange(start, end, dtype=torch.int32)
        slots = table[positions // size] * size + positions % size
        batch = Batch(ints(1), ints([0, end - start]), positions, slots, ints([0]), table, length)
        rows = ops.rows(length, qkv[0].numel(), count)
        heads = qkv.shape[1] - shape.parts * shape.heads
        out = ops.rows(length, heads * (shape.latent or shape.head_dim), count)
        rows.live.copy_(qkv[start:end].flatten(1))
        for passed in table[: max(start + 1 - window, 0) // size * bool(window)]:
            cache.data.view(torch.uint8)[passed] = 0xFF  # as if another sequence had the block now
        ops.rotary(rows, None, None, 1e-6, cache, batch)
        ops.attention(out, rows, cache, batch, window, *scores)
        parts.append(out.live)
    return torch.cat(parts)


def sdpa(qkv, kv_heads, window):
    q, k, v = qkv.double().transpose(0, 1).split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads])
    age = torch.arange(len(qkv))[:, None] - torch.arange(len(qkv))
    mask = (age >= 0) & (age < (window or len(qkv)))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return out.transpose(0, 1).flatten(1).float()


@pytest.mark.parametrize("name", KERNELS)
@settings(max_examples=40)
@given(
    length=st.integers(2, 40) | st.integers(250, 600),
    head_dim=st.sampled_from([2, 24, 64, 80, 128, 256]),
    kv_heads=st.integers(1, 2),
    group=st.sampled_from([1, 3, 4, 7, 13]),
    block_size=st.sampled_from([16, 48]),
    window=st.sampled_from([0, 0, 1, 7, 100, 300]),
    dtype=st.sampled_from([torch.bfloat16, torch.float32, FP8]),
    data=st.data(),
)
def test_attention_matches_sdpa_however_it_is_chunked(
    name, length, head_dim, kv_heads, group, block_size, window, dtype, data
):
    torch.manual_seed(0)
    ops = octavo_kernels.create("cpu", 2, name)
    shape = CacheShape(1, kv_heads, head_dim, block_size, dtype, [(0.03, 0.03)])
    qkv = torch.randn(length, kv_heads * (group + 2), head_dim)
    whole = attend(ops, qkv, shape, window, [])
    tolerance = {torch.float32: 2e-5, torch.bfloat16: 4e-3, FP8: 1e-2}[dtype]
    cached = qkv.clone()
    if dtype == FP8:
        cached[:, -2 * kv_heads :] = (qkv[:, -2 * kv_heads :] / 0.03).to(FP8).float() * 0.03
    torch.testing.assert_close(whole, sdpa(cached, kv_heads, window), atol=tolerance, rtol=0)
    cuts = sorted(data.draw(st.sets(st.integers(1, length - 1), max_size=4)) | {length - 1})
    assert torch.equal(whole, attend(ops, qkv, shape, window, cuts))


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("scale", "cap", "window"), [(0.02, 0, 0), (0.4, 2, 100), (0.2, 50, 0)])
def test_scores_are_scaled_and_capped_before_the_mask(name, dtype, scale, cap, window):
    torch.manual_seed(0)
    ops, shape = octavo_kernels.create("cpu", 2, name), CacheShape(1, 1, 24, 16, dtype)
    qkv, age = torch.randn(270, 5, 24), torch.arange(270)[:, None] - torch.arange(270)
    scores = torch.einsum("qhd,kd->hqk", qkv[:, :3], qkv[:, 3]) * scale
    scores = cap * (scores / cap).tanh() if cap else scores
    weights = scores.masked_fill((age < 0) | (age >= (window or 270)), -torch.inf).softmax(2)
    whole = attend(ops, qkv, shape, window, [], scale, cap)
    expected = (weights @ qkv[:, 4]).transpose(0, 1).flatten(1)
    torch.testing.assert_close(whole, expected, atol=2e-5 if dtype.itemsize == 4 else 4e-3, rtol=0)
    assert torch.equal(whole, attend(ops, qkv, shape, window, [3, 269], scale, cap))


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, FP8])
@pytest.mark.parametrize("window", [0, 515])
def test_a_long_context_that_is_split_over_threads_gives_the_same_bits(name, dtype, window):
    torch.manual_seed(0)
    shape, qkv = CacheShape(1, 2, 24, 16, dtype), 3 * torch.randn(1030, 10, 24)
    scores = 0.2, 0, torch.randn(6)
    whole = attend(octavo_kernels.create("cpu", 1, name), qkv, shape, window, [], *scores)
    # Short chunks late in a context are split. Some of these cross a span's or a window's edge.
    cuts = [600, 601, 765, 775, 776, 1020, 1024, 1025]
    split = attend(octavo_kernels.create("cpu", 3, name), qkv, shape, window, cuts, *scores)
    assert torch.equal(whole, split)


@pytest.mark.parametrize("name", NATIVE)
@settings(max_examples=15)
@given(
    # For each sequence: the blocks that it shares, the cached tokens after those, and its new ones.
    sequences=st.lists(
        st.tuples(
            st.sampled_from([0, 15, 16, 17, 32, 33, 40]),
            st.sampled_from([0, 1, 40, 300]),
            st.sampled_from([1, 1, 1, 2, 5, 40]),
        ),
        min_size=8,
        max_size=14,
    ),
    window=st.sampled_from([0, 0, 0, 300]),
    dtype=st.sampled_from([torch.bfloat16, torch.float32, FP8]),
    latent=st.sampled_from([0, 0, 16]),
)
def test_sequences_that_share_blocks_give_the_same_bits_as_alone(
    name, sequences, window, dtype, latent
):
    torch.manual_seed(0)
    ops, shape = (
        octavo_kernels.create("cpu", 1, name),
        CacheShape(1, 2, 24, 16, dtype, latent=latent),
    )
    width = 8 * latent or 6 * 24  # a latent cache has no values, so two more heads are queries
    (cache,) = ops.cache(shape, 64 * (1 + len(sequences)))
    cache.data.view(torch.uint8).fill_(0xFF)
    prefix = 2 * torch.randn(640, 10 * 24)

    def step(parts):
        """Runs the rows of each (table, first position, rows)."""
        tables, starts, qkv = zip(*parts, strict=True)
        row_starts = ints([0, *map(len, qkv)]).cumsum(0).int()
        each = [start + torch.arange(len(rows)) for start, rows in zip(starts, qkv, strict=True)]
        slots = [table[at // 16] * 16 + at % 16 for table, at in zip(tables, each, strict=True)]
        places = torch.cat(each).int(), torch.cat(slots).int()
        table_starts, count = 64 * torch.arange(len(parts)).int(), int(row_starts[-1])
        batch = Batch(ints(len(parts)), row_starts, *places, table_starts, torch.cat(tables), 1024)
        rows, out = ops.rows(count, 10 * 24, ints(count)), ops.rows(count, width, ints(count))
        rows.live.copy_(torch.cat(qkv))
        ops.rotary(rows, None, None, 1e-6, cache, batch)
        ops.attention(out, rows, cache, batch, window)
        return out.live

    step([(torch.arange(64).int(), 0, prefix)])
    parts = []
    for index, (shared, cached, new) in enumerate(sequences, 1):
        table = torch.arange(64).int()
        table[shared:] += 64 * index
        if cached:
            step([(table, 16 * shared, 2 * torch.randn(cached, 10 * 24))])
        parts.append((table, 16 * shared + cached, 2 * torch.randn(new, 10 * 24)))
    assert torch.equal(step(parts), torch.cat([step([part]) for part in parts]))


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("query", [0.0, 1.0, -30.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_equal_keys_and_full_values_do_not_overflow(name, query, dtype):
    qkv = torch.full((512, 3, 64), 7.0)
    qkv[:, 0] = query
    shape = CacheShape(1, 1, 64, 16, dtype, [(7.001 / 448, 7.001 / 448)])
    found = attend(octavo_kernels.create("cpu", 1, name), qkv, shape, 0, [])
    torch.testing.assert_close(found, torch.full((512, 64), 7.0), atol=0, rtol=2e-3)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, FP8])
@pytest.mark.parametrize(
    ("heads", "head_dim", "latent"), [(3, 30, 22), (20, 576, 512), (128, 96, 64)]
)
def test_a_latent_cache_holds_only_keys_whose_ends_are_the_values(
    name, dtype, heads, head_dim, latent
):
    torch.manual_seed(0)
    ops, qk = octavo_kernels.create("cpu", 2, name), torch.randn(270, heads + 1, head_dim)
    shape, plain = (CacheShape(1, 1, head_dim, 16, dtype, latent=each) for each in (latent, 0))
    assert 2 * ops.block_bytes(shape) == ops.block_bytes(plain)
    qk[:, -1] = qk[:, -1].to(FP8).float()
    qk[7, 0], qk[5, -1] = 1, 1  # the largest sum that the integers can meet
    expected = sdpa(torch.cat([qk, qk[:, -1:]], 1), 1, 0).unflatten(1, (heads, -1))[..., -latent:]
    whole, tolerance = attend(ops, qk, shape, 0, []), 2e-5 if dtype.itemsize == 4 else 0.02
    torch.testing.assert_close(whole, expected.flatten(1), atol=tolerance, rtol=0)
    assert torch.equal(whole, attend(ops, qk, shape, 0, [3, 269]))
