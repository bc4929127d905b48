"""Batch invariance: a request's logits depend on the request alone, bit for bit."""

import itertools
from dataclasses import replace

import pytest
import torch

from tests.support.engines import (
    KERNELS,
    NATIVE,
    load,
    logits_of,
    random_ids,
    request,
    run,
    save_tiny,
)

PROMPT = random_ids(1200)
TARGET = request("target", PROMPT, 40, temperature=0.8, top_p=0.9, seed=5)
FORMATS = {"fp8": {}, "int8": {"quantization": "int8"}, "16 bits": {"quantization": "none"}}
FORMATS["float32"] = FORMATS["16 bits"] | {"dtype": "float32"}
FORMATS |= {name: {"quantization": name} for name in ("int4", "w8a8")}
FORMATS["fp8 cache"] = {"kv_cache_dtype": "fp8"}


def others(count):
    return [
        request(f"other{i}", random_ids(3 + 17 * i, i + 1), 60 + i, seed=i) for i in range(count)
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One layer sees everything and one has a window."""
    folder = tmp_path_factory.mktemp("mixed")
    save_tiny(
        folder,
        "qwen3",
        head_dim=24,
        intermediate_size=144,  # this and the heads' 144 outputs fit int4's groups
        use_sliding_window=True,
        sliding_window=300,
        max_window_layers=1,
    )
    return folder


@pytest.fixture(
    scope="module", params=[*itertools.product(NATIVE, FORMATS), ("reference", "fp8")], ids=str
)
def case(request, model):
    """Builds engines of one kind, and checks them against a lone, unchunked, one-thread run."""
    kernels, weights = request.param

    class Case:
        def engine(self, **settings):
            return load(model, kernels=kernels, **FORMATS[weights] | {"threads": 1} | settings)

        def check(self, engine, *requests):
            logits, output = logits_of(engine, *requests)
            assert torch.equal(logits, expected)
            return output

    expected, _ = logits_of(Case().engine(max_num_batched_tokens=2048), TARGET)
    assert len(expected) == 40 and expected.isfinite().all()
    return Case()


def test_logits_are_the_same_in_a_batch(case):
    case.check(case.engine(), *others(15)[:7], TARGET, *others(15)[7:])


@pytest.mark.parametrize("tokens", [1, 37, 256])
def test_logits_are_the_same_with_any_chunked_prefill(case, tokens):
    case.check(case.engine(max_num_batched_tokens=tokens), TARGET)


@pytest.mark.parametrize(("earlier", "cached"), [(500, 496), (1200, 1184)])
def test_logits_are_the_same_after_a_prefix_cache_hit(case, earlier, cached):
    engine = case.engine()
    run(engine, request("earlier", PROMPT[:earlier]))
    assert case.check(engine, TARGET).cached_tokens == cached


@pytest.mark.parametrize("uncached", [False, True])
def test_logits_are_the_same_after_preemption(case, uncached):
    engine = case.engine(num_blocks=79, disable_prefix_caching=uncached)
    case.check(engine, request("elder", [5] * 16, 70), TARGET)
    assert engine.scheduler.preemptions


def test_logits_are_the_same_when_paused_and_preempted_for_a_smaller_request(case):
    engine = case.engine(max_num_seqs=4, max_num_batched_tokens=200)
    scored = request("scored", random_ids(30), 3, prompt_logprobs=True, top_logprobs=0)
    step, late = engine.step, [scored]

    def step_with_a_late_request():
        outputs = step()
        if late and any(output.id == "target" for output in outputs):
            engine.add(late.pop())
        return outputs

    engine.step = step_with_a_late_request
    group = [replace(each, group="large") for each in (*others(3), TARGET)]
    assert case.check(engine, *group).preemptions == 1


def test_logits_are_the_same_with_other_threads_and_block_sizes(case):
    case.check(case.engine(threads=2, block_size=64), TARGET)


def test_logits_are_the_same_with_nan_in_the_unused_cache(case):
    engine = case.engine()
    for cache in engine.runner.caches:
        cache.data.view(torch.uint8).fill_(0xFF)
    case.check(engine, *others(3), TARGET)


@pytest.mark.parametrize("kernels", KERNELS)
def test_moe_logits_are_batch_invariant(tmp_path, kernels):
    experts = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
    save_tiny(tmp_path, "qwen2_moe", shared_expert_intermediate_size=50, **experts)
    alone, _ = logits_of(load(tmp_path, kernels=kernels, threads=1), TARGET)
    threads = 1 if kernels == "reference" else 4 * torch.multiprocessing.cpu_count()
    crowded = load(tmp_path, kernels=kernels, threads=threads, max_num_batched_tokens=100)
    assert torch.equal(logits_of(crowded, *others(9), TARGET)[0], alone)


@pytest.mark.skipif(not NATIVE, reason="about the native thread pool")
def test_a_real_model_is_batch_invariant_when_threads_lose_their_cores(smol):
    """With far more threads than cores, tasks are taken over all the time."""
    target = request("target", random_ids(600), 30, seed=1)
    alone, _ = logits_of(load(smol, threads=1), target)
    crowded = load(smol, threads=4 * torch.multiprocessing.cpu_count(), max_num_batched_tokens=100)
    assert torch.equal(logits_of(crowded, *others(5), target)[0], alone)


@pytest.mark.parametrize("kernels", NATIVE[:-1] or NATIVE)  # the portable ones are slow
def test_logits_are_the_same_over_a_long_context(tmp_path, kernels):
    save_tiny(tmp_path, max_position_embeddings=16384)
    target = request("target", random_ids(9000), 4)
    found = [
        logits_of(load(tmp_path, kernels=kernels, num_blocks=600, **settings), target)[0]
        for settings in ({"threads": 1}, {"threads": 2, "max_num_batched_tokens": 3001})
    ]
    assert torch.equal(*found)
