"""Llama, Mistral, Qwen and SmolLM3 against transformers, on each set of kernels."""

import pytest
import torch

from tests.support import quality
from tests.support.engines import (
    KERNELS,
    MODEL,
    NATIVE,
    edit_config,
    load,
    random_ids,
    relative_error,
    save_tiny,
)
from tests.support.logits import logits_at_each_position

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
ARCHITECTURES = {
    "llama2": ("llama", {"num_key_value_heads": 6}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "shard": "100KB"}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "llama-dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0}}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "smollm2": ("llama", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "mistral": ("mistral", {"sliding_window": 21, "head_dim": 20, "dtype": torch.float16}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 40}),
    "mixtral": (
        "mixtral",
        {"num_local_experts": 5, "intermediate_size": 152, "sliding_window": 21},
    ),
    "qwen2-moe": ("qwen2_moe", EXPERTS | WINDOW | {"shared_expert_intermediate_size": 50}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "head_dim": 20}),
    "qwen3-moe-partly": ("qwen3_moe", EXPERTS | WINDOW | {"decoder_sparse_step": 2}),
}
IDS = random_ids(300)


@pytest.fixture(scope="module", params=ARCHITECTURES)
def saved(request, tmp_path_factory):
    family, changes = ARCHITECTURES[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    with torch.no_grad():
        return folder, save_tiny(folder, family, **changes)(torch.tensor([IDS])).logits[0]


@pytest.mark.parametrize("kernels", KERNELS)
def test_float32_logits_match_transformers(saved, kernels):
    folder, expected = saved
    engine = load(folder, kernels=kernels, quantization="none", dtype="float32")
    torch.testing.assert_close(logits_at_each_position(engine, IDS), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    ("quantization", "most"), [("none", 0.02), ("int8", 0.08), ("w8a8", 0.12), ("fp8", 0.2)]
)
def test_narrow_weights_stay_near_transformers(saved, kernels, quantization, most):
    folder, expected = saved
    engine = load(folder, kernels=kernels, quantization=quantization)
    errors = relative_error(logits_at_each_position(engine, IDS), expected, dim=1)
    assert errors.median() < most  # a near tie may send a token to another expert


@pytest.mark.parametrize("kernels", NATIVE)
def test_native_fp8_matches_the_reference_on_the_same_weights(saved, kernels):
    found, expected = (
        logits_at_each_position(load(saved[0], kernels=name), IDS)
        for name in (kernels, "reference")
    )
    assert relative_error(found, expected, dim=1).median() < 0.01


@pytest.mark.parametrize("kernels", KERNELS)
def test_an_fp8_cache_takes_half_the_memory_and_stays_near(tmp_path, kernels):
    save_tiny(tmp_path, head_dim=64)
    narrow, wide = (
        load(tmp_path, kernels=kernels, kv_cache_dtype=kind) for kind in ("fp8", "auto")
    )
    assert narrow.runtime.kv_cache_dtype == "fp8"
    assert narrow.runner.caches[0].data.nbytes < 0.52 * wide.runner.caches[0].data.nbytes
    assert relative_error(*(logits_at_each_position(each, IDS) for each in (narrow, wide))) < 0.2


def test_rope_theta_is_read_at_the_top_and_inside_rope_parameters(tmp_path):
    save_tiny(tmp_path, rope_parameters=LLAMA3)
    inside = logits_at_each_position(load(tmp_path), IDS)
    scaling = {key: value for key, value in LLAMA3.items() if key != "rope_theta"}
    edit_config(tmp_path, remove=["rope_parameters"], rope_theta=5e5, rope_scaling=scaling)
    assert torch.equal(logits_at_each_position(load(tmp_path), IDS), inside)
    overridden = load(tmp_path, hf_overrides={"rope_theta": 100})
    assert not torch.equal(logits_at_each_position(overridden, IDS), inside)


@pytest.mark.skipif(not NATIVE, reason="takes an hour on the reference ops")
@pytest.mark.slow
def test_the_real_model_stays_near_transformers_on_ordinary_text():
    names = ["none", "w8a8", "fp8", quality.GPU_ACTIVATIONS]
    results = quality.measure(MODEL, quality.python_manual(), names, tokens=1000)
    assert results["none"].mean_kl < 0.001
    assert results["w8a8"].mean_kl < results["fp8"].mean_kl < 0.02
    assert abs(results["fp8"].perplexity_change) < 0.02
    assert results["fp8"].mean_kl < results[quality.GPU_ACTIVATIONS].mean_kl < 0.03
    assert abs(results[quality.GPU_ACTIVATIONS].perplexity_change) < 0.03
