"""Whole models through the engine, on the Triton kernels."""

import logging

import pytest
import torch

from benchmarks.quality import logits_at_each_position
from tests.gpu.support import DEVICE, NAMES, ON_GPU, needs_gpu
from tests.support import load, logits_of, random_ids, relative_error, request, run, save_tiny

pytestmark = pytest.mark.gpu
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
MODELS = {
    "dense": (
        "qwen3",
        {"head_dim": 24, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "experts": (
        "qwen2_moe",
        EXPERTS | {"shared_expert_intermediate_size": 50, "mlp_only_layers": [0]},
    ),
}
# The interpreter takes milliseconds over each program.
LENGTH = 700 if ON_GPU else 14
SETTINGS = {
    "device": DEVICE,
    "max_model_len": LENGTH + 10,
    "max_num_seqs": 64 if ON_GPU else 8,
    "overlap": True,
}
SETTINGS |= {"max_num_batched_tokens": 1024 if ON_GPU else 16, "num_blocks": 4096}
IDS = random_ids(LENGTH)


@pytest.fixture(scope="module", params=MODELS)
def saved(request, tmp_path_factory):
    family, changes = MODELS[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_tiny(folder, family, torch.bfloat16, **changes)


@pytest.fixture(scope="module", params=NAMES)
def engine(request, saved):
    return load(saved[0], kernels=request.param, disable_prefix_caching=True, **SETTINGS)


def test_every_kernel_passes_its_check(engine):
    assert engine.runtime.failed_kernels == {}
    assert engine.runtime.cuda_graphs == ON_GPU


def test_logits_and_tokens_agree_with_the_reference(engine, saved):
    reference = load(saved[0], kernels="reference", **SETTINGS)
    errors = relative_error(*(logits_at_each_position(e, IDS) for e in (engine, reference)), dim=1)
    # Two sound ways to round activations to FP8 differ by more than either does from 16 bits.
    wide = engine.runtime.kernels == "triton-bf16"
    assert errors.median() < (0.03 if wide else 0.25)
    greedy = request("a", IDS[:9], 4, temperature=0)
    tokens = run(engine, greedy)["a"].tokens
    logits = logits_at_each_position(reference, IDS[:9] + tokens)[8:-1]
    shortfall = logits.amax(1) - logits[range(4), tokens]
    assert shortfall.max() < (0.1 if wide else 1) * logits.std()


def test_logits_are_the_same_alone_in_a_batch_and_prefilled(engine):
    target = request("target", IDS, 4, seed=3, top_p=0.9)
    alone, output = logits_of(engine, target)
    for count in (2, 17, 63) if ON_GPU else (2,):
        others = [request(str(i), random_ids(3 + i, i), 2 + i % 5) for i in range(count)]
        assert torch.equal(logits_of(engine, *others, target)[0], alone)
    prefilled, _ = logits_of(engine, request("target", IDS + output.tokens[:3], 1))
    assert torch.equal(prefilled[0], alone[3])


def test_unquantised_weights_and_an_fp8_cache_stay_near_transformers(saved):
    folder, model = saved
    engine = load(folder, kernels=NAMES[0], quantization="none", kv_cache_dtype="fp8", **SETTINGS)
    assert (engine.runtime.kv_cache_dtype, engine.runtime.failed_kernels) == ("fp8", {})
    expected = model(torch.tensor([IDS])).logits[0].detach()
    assert relative_error(logits_at_each_position(engine, IDS), expected, dim=1).median() < 0.15


def with_wrong_eps(launch):
    launch.arguments = *launch.arguments[:-1], 1.0


def with_no_such_argument(launch):
    launch.arguments = *launch.arguments, *[0] * 9


@pytest.mark.parametrize("spoil", [with_wrong_eps, with_no_such_argument])
def test_a_kernel_that_fails_its_check_gives_way_loudly(tiny, monkeypatch, caplog, spoil):
    from octavo_kernels.gpu import rowwise

    sound = rowwise.norm

    def norm(bucket, *arguments):
        (launch,) = sound(bucket, *arguments)
        spoil(launch)
        return [launch]

    monkeypatch.setattr(rowwise, "norm", norm)
    engine = load(tiny, kernels="triton-bf16", **SETTINGS)
    assert list(engine.runtime.failed_kernels) == ["norm"] and not engine.runtime.cuda_graphs
    assert [
        "norm failed its check" in r.message for r in caplog.records if r.levelno == logging.ERROR
    ] == [True]
    reference = load(tiny, kernels="reference", **SETTINGS)
    assert relative_error(*(logits_at_each_position(e, IDS) for e in (engine, reference))) < 0.03


@needs_gpu
def test_cuda_graphs_change_no_bit(engine, saved):
    eager = load(saved[0], kernels=engine.runtime.kernels, enforce_eager=True, **SETTINGS)
    assert not eager.runtime.cuda_graphs
    assert torch.equal(*(logits_at_each_position(each, IDS) for each in (engine, eager)))


@needs_gpu
def test_a_step_is_queued_with_no_wait_for_the_device(engine):
    engine.add(request("a", IDS, 3, top_k=5, top_p=0.9))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert engine.step() == []
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run(engine)["a"].finish_reason == "length"
