"""The families that differ most from Llama, against transformers."""

import copy
import json

import pytest
import torch
import transformers

from octavo.errors import StartupError
from octavo.models.config import parse_config
from tests.support.engines import (
    KERNELS,
    load,
    logits_of,
    random_ids,
    relative_error,
    request,
    run,
)
from tests.support.families import (
    FAMILIES,
    LONG_ROPE,
    WRAPPERS,
    logits,
    save_family,
    save_with_vision,
)
from tests.support.logits import logits_at_each_position
from tests.support.speculation import speculated, with_logprobs

IDS, FORCED = random_ids(90), 9
EXACT = {"quantization": "none", "dtype": "float32"}
TARGET = request("target", IDS[:60], 30, logit_bias={FORCED: 100})
OTHERS = [request(f"other{i}", random_ids(1 + 9 * i, i + 1), 5 + 6 * i) for i in range(6)]


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_family(folder, request.param)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_float32_logits_match_transformers(saved):
    folder, model = saved
    expected = logits(model, IDS)
    for kernels in KERNELS:
        assert_close(logits_at_each_position(load(folder, kernels=kernels, **EXACT), IDS), expected)


@pytest.mark.parametrize(
    ("settings", "most"),
    [({"quantization": "none"}, 0.03), ({}, 0.2), ({"kv_cache_dtype": "fp8"}, 0.25)],
    ids=["16 bits", "fp8", "fp8 cache"],
)
def test_narrow_weights_stay_near_transformers(saved, settings, most):
    folder, model = saved
    errors = relative_error(
        logits_at_each_position(load(folder, **settings), IDS), logits(model, IDS), dim=1
    )
    assert errors.median() < most  # a near tie may send a token to another expert


@pytest.mark.parametrize("settings", [EXACT, {}], ids=["float32", "fp8"])
def test_logits_are_batch_invariant_under_chunked_prefill_and_preemption(saved, settings):
    folder, model = saved

    def engine(**more):
        return load(folder, **settings | {"threads": 1} | more)

    alone, _ = logits_of(engine(), TARGET)
    if settings:
        expected = logits(model, TARGET.prompt + [FORCED] * 29)[-30:]
        assert_close(alone[:, FORCED + 1 :], expected[:, FORCED + 1 :])
    assert torch.equal(logits_of(engine(threads=2), *OTHERS[:3], TARGET, *OTHERS[3:])[0], alone)
    assert torch.equal(logits_of(engine(max_num_batched_tokens=7), *OTHERS[:2], TARGET)[0], alone)
    small_cache = engine(num_blocks=7)
    assert torch.equal(logits_of(small_cache, request("earlier", [5] * 16, 40), TARGET)[0], alone)
    assert small_cache.scheduler.preemptions
    warm = engine()
    run(warm, request("earlier", IDS[:58]))
    found, output = logits_of(warm, TARGET)
    assert torch.equal(found, alone) and output.cached_tokens == 48


def test_speculation_changes_no_logprob_whether_drafts_are_right_or_wrong(saved):
    asked = request("target", IDS[:40], 50, temperature=1, seed=3, top_logprobs=3)
    expected = with_logprobs(load(saved[0]), asked)
    engine = load(saved[0], disable_speculation=False)
    found = speculated(engine, asked, expected)
    assert found == expected and 10 < engine.accepted_tokens < engine.draft_tokens


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_model_with_a_vision_tower_serves_its_text(tmp_path, name, original_names):
    model = save_with_vision(tmp_path, name, save_original_format=original_names)
    assert_close(
        logits_at_each_position(load(tmp_path, backend="native", **EXACT), IDS), logits(model, IDS)
    )


def test_longrope_takes_its_long_factors_only_for_a_long_context(tmp_path):
    model = save_family(tmp_path, "phi4-mini", original_max_position_embeddings=64)
    short, long = load(tmp_path, **EXACT), load(tmp_path, max_model_len=2048, **EXACT)
    assert (short.context_length, long.context_length) == (64, 2048)
    assert_close(logits_at_each_position(short, IDS[:64]), logits(model, IDS[:64]))
    assert_close(logits_at_each_position(long, IDS), logits(model, IDS))


SIZES = {"vocab_size": 512, "hidden_size": 1536, "intermediate_size": 512}
SIZES |= {"num_hidden_layers": 12, "num_attention_heads": 12}
FACTORS = {"short_factor": [1.0, 1.5] * 24, "long_factor": [3.0, 40.0] * 24}
PHI_LONG = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
GRANITE = {"attention_multiplier": 0.015625, "embedding_multiplier": 12, "logits_scaling": 3}
GRANITE |= {"residual_multiplier": 0.246, "rope_scaling": None, "rope_theta": 10000}
HYBRID = GRANITE | {"layer_types": ["mamba", "mamba", "attention"] * 4, "mamba_n_heads": 48}
HYBRID |= {"position_embedding_type": "nope", "normalization_function": "rmsnorm"}
# The keys that transformers 4 wrote. Whatever is left out is left to each library's defaults.
OLDER = {
    "gemma2": {"model_type": "gemma2", "hidden_act": "gelu_pytorch_tanh", "rope_theta": 10000.0},
    "gemma3-1b": SIZES
    | {"model_type": "gemma3_text", "attn_logit_softcapping": None, "rope_scaling": None}
    | {"rope_local_base_freq": 20000, "rope_theta": 500000, "sliding_window_pattern": 4},
    "gemma3-4b": {
        "model_type": "gemma3",
        "vision_config": {"model_type": "siglip_vision_model"},
        "text_config": {"model_type": "gemma3_text", "hidden_size": 2560, "sliding_window": 1024}
        | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
    },
    "phi3-4k": SIZES | {"model_type": "phi3", "sliding_window": 2047, "rope_scaling": None},
    "phi3-128k": SIZES
    | PHI_LONG
    | {"model_type": "phi3", "hidden_size": 1152, "rope_scaling": {"type": "longrope"} | FACTORS},
    "phi4-mini": SIZES
    | PHI_LONG
    | {"model_type": "phi3", "rope_scaling": {"type": "longrope"} | FACTORS}
    | {"partial_rotary_factor": 0.75, "sliding_window": 262144, "full_attn_mod": 1},
    "granite": SIZES | GRANITE | {"model_type": "granite"},
    "granite-moe": SIZES | GRANITE | {"model_type": "granitemoe", "num_local_experts": 32},
    "granite4-h": SIZES
    | HYBRID
    | {"model_type": "granitemoehybrid", "num_local_experts": 0, "num_experts_per_tok": 0},
    "granite4-h-moe": SIZES | HYBRID | {"model_type": "granitemoehybrid", "mamba_d_head": 64},
    "olmo2": SIZES | {"model_type": "olmo2", "rope_theta": 500000, "rope_scaling": None},
    "minimax-m2": SIZES | {"model_type": "minimax_m2", "rotary_dim": 64, "num_key_value_heads": 1},
}


@pytest.mark.parametrize("name", OLDER)
def test_an_older_config_means_what_transformers_rewrites_it_as(name):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(OLDER[name]))
    rewritten = json.loads(config.to_json_string(use_diff=False))
    for context in None, 10_000:
        assert parse_config(OLDER[name], {}, context) == parse_config(rewritten, {}, context)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("gemma2", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma3-1b", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3-1b", {"rope_parameters": {"rope_type": "linear"}}, "rope_parameters"),
        ("phi4-mini", {"rope_scaling": LONG_ROPE}, "48 factors"),
        ("phi4-mini", {"partial_rotary_factor": 1.5}, "partial_rotary_factor"),
        ("granite", {"attention_multiplier": 0}, "attention_multiplier"),
        ("granite4-h", {"mamba_n_groups": 8}, "mamba_n_groups"),
        ("granite4-h", {"mamba_d_head": 7}, "mamba_d_head"),
        ("granite4-h", {"layer_types": ["mamba"] * 12}, "no attention layer"),
    ],
)
def test_a_config_that_we_would_misread_is_refused_by_name(name, changes, named):
    with pytest.raises(StartupError, match=named):
        parse_config(OLDER[name] | changes)
