"""The transformers backend, against transformers' own pass over a whole text."""

import random
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from octavo.engine.runner.capability_probe import CapabilityProbe
from octavo.engine.runner.own_cache_runner import OwnCacheExecutor
from octavo.engine.sampling_params import SamplingParams
from octavo.models.backends.transformers.model import TransformersModel
from tests.support.backends import (
    PROMPT,
    assert_matches,
    engine_of,
    error_of,
    neighbours,
    torch_logits,
)
from tests.support.engines import (
    logits_of,
    random_ids,
    relative_error,
    request,
    run,
    save_tiny,
)

EXPERTS = {"hidden_size": 96, "intermediate_size": 64, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
TWO_SIZES = {"head_dim": 8, "global_head_dim": 40, "hidden_size_per_layer_input": 0}
CHUNKS = {"attention_chunk_size": 40, "moe_layers": [], "head_dim": 16}
SHARING = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 20}
SHARING |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
MAMBA = {"mamba_n_heads": 6, "mamba_d_state": 8, "mamba_d_ssm": 48, "mamba_chunk_size": 16}
# Each family's cache, whether it is batched, and its sizes. Each has a trait that no other has.
FAMILIES = {
    "gpt2": ("paged", True, {}),
    "olmoe": ("paged", True, EXPERTS | {"num_experts": 4}),
    "cohere2": ("paged", True, {"sliding_window": 20, "sliding_window_pattern": 2}),
    "vaultgemma": ("paged", True, {"head_dim": 12, "attn_logit_softcapping": 0.3}),
    "minicpm3": ("paged", True, LATENT | {"v_head_dim": 12, "num_key_value_heads": 6}),
    "gemma4_text": ("paged", True, TWO_SIZES | SHARING),
    "bloom": ("own", True, {}),
    "gpt_oss": ("own", True, EXPERTS | {"num_local_experts": 4, "sliding_window": 20}),
    "llama4_text": ("own", False, CHUNKS | {"floor_scale": 50, "no_rope_layer_interval": 2}),
    "lfm2": ("own", True, {"layer_types": ["conv", "full_attention"]}),
    "falcon_h1": ("own", True, MAMBA),
    "mamba": ("own", True, {}),
    "roberta": ("own", False, {"is_decoder": True, "pad_token_id": 301, "vocab_size": 302}),
    "openai-gpt": ("none", False, {}),
}
SMALL_STEPS = {"max_num_batched_tokens": 16, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    found = {}

    def get(family):
        if family not in found:
            folder = tmp_path_factory.mktemp(family)
            found[family] = folder, save_tiny(folder, family, **FAMILIES[family][2])
        return found[family]

    return get


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_in_a_ragged_batch_in_chunks_and_after_preemption(saved, family):
    folder, model = saved(family)
    engine = engine_of(folder, num_blocks=7, max_model_len=96, **SMALL_STEPS)
    runtime = engine.runtime
    assert runtime.backend == "transformers"
    assert (runtime.cache, runtime.batched) == FAMILIES[family][:2]
    assert_matches(model, engine, *neighbours(1, 18))
    assert_matches(model, engine, *neighbours(13, 14, tokens=20))
    assert engine.scheduler.preemptions


@pytest.mark.parametrize("family", ["gpt2", "olmoe", "gpt_oss", "mamba"])
def test_fp8_takes_a_byte_for_a_weight_and_stays_close(saved, family):
    folder, model = saved(family)
    engine = engine_of(folder, quantization="fp8", max_model_len=96)
    assert 1e-3 < error_of(model, engine, *neighbours(7)).median() < 0.2
    positions = 2048 * 72 * (family == "gpt2")  # which stay as they are
    assert engine.runtime.weight_bytes - 4 * positions < 1.6 * (model.num_parameters() - positions)


def test_a_paged_model_shares_prefixes_and_takes_an_fp8_cache(saved):
    folder, model = saved("cohere2")
    engine = engine_of(folder)
    first, again = (logits_of(engine, request("target", PROMPT)) for _ in range(2))
    assert again[1].cached_tokens == 32 and relative_error(again[0], first[0]) < 1e-5
    engine = engine_of(folder, kv_cache_dtype="fp8")
    assert engine.runtime.kv_cache_dtype == "fp8" and 1e-3 < error_of(model, engine).max() < 0.2


def test_blocks_of_layers_with_different_heads_move_between_engines(saved):
    folder, model = saved("gemma4_text")
    prefill, decode = engine_of(folder), engine_of(folder)
    kv_payload = run(prefill, replace(request("it", PROMPT, 0), export_from=0))["it"].kv_payload
    logits, output = logits_of(decode, replace(request("target", PROMPT), kv_payload=kv_payload))
    assert decode.received_blocks == 3 and not decode.prefilled_tokens
    assert relative_error(logits, torch_logits(model, PROMPT + output.tokens[:-1], 8)) < 1e-4


@pytest.mark.parametrize("family", ["gpt2", "bloom", "mamba"])
def test_each_request_has_its_own_sampling_and_its_prompt_logprobs(saved, family):
    folder, model = saved(family)
    engine = engine_of(folder, **SMALL_STEPS)
    drawn = [request(str(seed), PROMPT[:9], 12, temperature=2, seed=seed) for seed in range(2)]
    alone = {each.id: run(engine, each)[each.id].tokens for each in drawn}
    sampling = SamplingParams(1, prompt_logprobs=True, top_logprobs=0)
    found = run(engine, *drawn, replace(request("scored", PROMPT), sampling=sampling))
    assert alone["0"] != alone["1"] and all(found[name].tokens == alone[name] for name in alone)
    expected = torch_logits(model, PROMPT, 45).log_softmax(1)[range(44), PROMPT[1:]]
    scores = torch.tensor([score[0] for score in found["scored"].prompt_logprobs])
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["gpt_oss", "lfm2"])
def test_streams_that_come_and_go_share_passes_and_stay_right(saved, family, monkeypatch):
    folder, model = saved(family)
    engine, rng, sizes, decode = engine_of(folder), random.Random(0), [], OwnCacheExecutor.decode
    monkeypatch.setattr(
        OwnCacheExecutor, "decode", lambda d, i, p: sizes.append(len(i)) or decode(d, i, p)
    )
    prompts, tokens = {}, {}
    while len(prompts) < 10 or engine.busy:
        if len(prompts) < 10 and rng.random() < 0.4:
            prompts[name := str(len(prompts))] = random_ids(rng.randint(1, 40), len(prompts))
            engine.add(request(name, prompts[name], rng.randint(1, 25), temperature=0))
        for output in engine.step():
            tokens.setdefault(output.id, []).extend(output.tokens)
    for name, answer in tokens.items():
        logits = torch_logits(model, prompts[name] + answer[:-1], len(answer))
        assert logits.argmax(1).tolist() == answer
    assert len(tokens) == 10 and max(sizes) >= 4


def test_a_step_that_fails_halfway_spoils_no_cache(saved):
    folder, model = saved("lfm2")
    engine, calls = engine_of(folder), iter(range(1000))
    last = engine.runner._executor.model.model.model.layers[-1]
    last.register_forward_hook(lambda *_: None if next(calls) != 6 else 1 / 0)
    assert_matches(model, engine, *neighbours(5))
    assert next(calls) > 7


def spoil_chunked_prefill(call, ids, positions, mask, cache, keep):
    if ids.shape[1] > 1:
        cache, mask = None, torch.ones_like(ids)
    return call(ids, positions, mask, cache, keep)


def spoil_padding(call, ids, positions, mask, cache, keep):
    return call(ids, positions, torch.ones_like(mask), cache, keep)


def spoil_cache(call, ids, positions, mask, cache, keep):
    return call(ids, positions, torch.ones_like(ids), None, keep)


@pytest.mark.parametrize(
    ("spoil", "kept"),
    [
        (lambda call, *given: call(*given), (True, True, "left")),
        (spoil_chunked_prefill, (True, False, "left")),
        (spoil_padding, (True, True, None)),
        (spoil_cache, (False, False, None)),
    ],
)
def test_the_probe_drops_just_the_optimisation_that_a_model_gets_wrong(saved, spoil, kept):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved("gpt2")[0])
    pretrained = TransformersModel(model, torch.device("cpu"))

    def spoiled(*given):
        return spoil(pretrained, *given)

    spoiled.device = pretrained.device
    executor = CapabilityProbe(spoiled, exact=True).choose_executor()
    assert (executor.layout is not None, executor.chunked_prefill, executor.padding_side) == kept


def test_a_mask_of_chunks_is_found_beyond_the_probes_length(tmp_path):
    model = save_tiny(tmp_path, "llama4_text", attn_temperature_tuning=False, **CHUNKS)
    engine = engine_of(tmp_path)
    assert (engine.runtime.cache, engine.runtime.batched) == ("own", True)
    assert_matches(model, engine, *neighbours(70))


def test_overrides_apply_to_a_config_with_an_infinity(saved):
    folder, model = saved("falcon_h1")
    assert error_of(model, engine_of(folder, hf_overrides={"lm_head_multiplier": 2.0})).min() > 0.99


def test_a_model_that_mixes_tokens_outside_attention_gets_no_paged_attention(saved, monkeypatch):
    block = transformers.models.gpt2.modeling_gpt2.GPT2MLP
    forward = block.forward
    monkeypatch.setattr(block, "forward", lambda mlp, x: forward(mlp, x.cumsum(1)))
    folder, model = saved("gpt2")
    engine = engine_of(folder)
    assert engine.runtime.cache == "none"
    assert_matches(model, engine, *neighbours(5))


def test_what_the_native_backend_lacks_of_a_family_goes_to_transformers(tmp_path):
    model = save_tiny(tmp_path, hidden_act="relu", dtype=torch.bfloat16)
    engine = engine_of(tmp_path)
    assert engine.runtime.backend == "transformers"
    assert_matches(model, engine, tolerance=3e-3)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_pickled_weights_load(tiny, tmp_path, backend):
    folder = shutil.copytree(tiny, tmp_path / "model")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    assert_matches(model, engine_of(folder, backend=backend, dtype="float32"))


def test_four_bits_load_from_float_storage_and_in_odd_sizes(tmp_path):
    full = save_tiny(tmp_path, hidden_size=192, intermediate_size=144, initializer_range=0.05)
    options = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage="bfloat16")
    transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=options, device_map="cpu", dtype=torch.bfloat16
    ).save_pretrained(tmp_path / "stored")
    assert error_of(full, engine_of(tmp_path / "stored")).median() < 0.4


@pytest.mark.parametrize("form", ["nf4", "fp4", "bnb-int8"])
def test_bitsandbytes_matches_transformers_and_so_does_what_that_saves(tmp_path, form):
    plain, stored = tmp_path / "plain", tmp_path / "stored"
    full = save_tiny(plain, hidden_size=192, intermediate_size=256, initializer_range=0.05)
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": form}
    options = {"load_in_8bit": True} if form == "bnb-int8" else options
    model = transformers.AutoModelForCausalLM.from_pretrained(
        plain, quantization_config=transformers.BitsAndBytesConfig(**options), device_map="cpu"
    )
    model.save_pretrained(stored)
    engines = engine_of(plain, quantization=form), engine_of(stored)
    for engine in engines:
        runtime = engine.runtime
        assert (runtime.quantization, runtime.cache) == (form, "paged")
        assert runtime.weight_bytes < 2 * full.num_parameters()
        assert error_of(model, engine, *neighbours(7)).median() < 0.02
        assert error_of(full, engine).median() > (0.003 if form == "bnb-int8" else 0.05)
    assert [engine.runtime.checkpoint_format for engine in engines] == [None, "bitsandbytes"]
