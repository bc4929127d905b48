"""RoPE settings, wherever config.json has them, against transformers' own functions."""

import copy
import random

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from octavo.models.config import parse_config

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 6}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
ORIGINAL = "original_max_position_embeddings"
OMITTED = object()
FACTORS = [0.5, 1, 2.0, 4, 40.0]
CHOICES = {
    "default": {},
    "linear": {"factor": FACTORS},
    "dynamic": {"factor": FACTORS},
    "llama3": {"factor": FACTORS, "low_freq_factor": [1.0, 2, 8], "high_freq_factor": [4.0, 32]},
    "yarn": {
        "factor": [*FACTORS, None],
        "attention_factor": [OMITTED, OMITTED, None, 1.3],
        "mscale": [OMITTED, None, 0, 0.707, 1.0],
        "mscale_all_dim": [OMITTED, None, 0, 0.5, 1.0],
        "beta_fast": [OMITTED, None, 0, 8, 64.0],
        "beta_slow": [OMITTED, None, 0, 2, 8],
        "truncate": [OMITTED, None, True, False],
    },
    "longrope": {"factor": [*FACTORS, OMITTED, None], "attention_factor": [OMITTED, None, 1.3]},
}


def pick(rng, choices):
    picked = {key: rng.choice(values) for key, values in choices.items()}
    return {key: value for key, value in picked.items() if value is not OMITTED}


def random_config(rng, family, kind):
    anywhere = {"rope_theta": [OMITTED, 500.0, 10000, 1e6], ORIGINAL: [OMITTED, 64, 512, 8192]}
    config = SIZES | {"model_type": family} | pick(rng, anywhere)
    config |= pick(rng, {"max_position_embeddings": [OMITTED, 4096, 100_000]})
    rope = pick(rng, CHOICES[kind] | anywhere)
    if family == "phi3":
        share = {"partial_rotary_factor": [OMITTED, 0.5, 1.0]}
        config, rope = config | pick(rng, share), rope | pick(rng, share)
    if kind == "longrope":
        pairs = int(16 * (config | rope).get("partial_rotary_factor", 1))
        for key in "short_factor", "long_factor":
            rope[key] = [rng.uniform(1, 30) for _ in range(pairs)]
    if family != "gemma3_text":
        rope[rng.choice(["type", "rope_type"])] = kind
        return config | {rng.choice(["rope_scaling", "rope_parameters"]): rope}
    rope["rope_type"] = kind
    config |= pick(rng, {"rope_local_base_freq": [OMITTED, 50.0]})
    unscaled = {"rope_type": "default", "rope_theta": 777.0}
    spellings = [
        {"rope_scaling": rope},
        {"rope_parameters": {"full_attention": rope}},
        {"rope_parameters": {"sliding_attention": rope, "full_attention": None}},
        {"rope_scaling": rope, "rope_parameters": {"full_attention": unscaled}},
    ]
    return config | rng.choice(spellings)


def expected_rope(config, layer_type, context):
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if rope["rope_type"] == "default":
        width = int(32 * rope.get("partial_rotary_factor", 1))
        return rope["rope_theta"] ** (-torch.arange(0, width, 2) / width), 1.0
    length = context if rope["rope_type"] == "longrope" else None
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, seq_len=length, layer_type=layer_type)


CASES = [(family, kind) for family in ("llama", "mixtral", "gemma3_text") for kind in CHOICES]


@pytest.mark.parametrize(("family", "kind"), [*CASES, ("phi3", "default"), ("phi3", "longrope")])
def test_random_rope_settings_give_transformers_frequencies_and_amplitude(family, kind):
    rng = random.Random(f"{family} {kind}")
    for _ in range(150 if kind == "yarn" else 30):
        raw, context = random_config(rng, family, kind), rng.choice([None, 1000])
        theirs = transformers.AutoConfig.for_model(**copy.deepcopy(raw))
        for index in 0, 5:  # in Gemma 3, one of each type
            ours = parse_config(raw, {}, context).layers[index].rope
            layer_type = theirs.layer_types[index] if family == "gemma3_text" else None
            frequencies, amplitude = expected_rope(theirs, layer_type, context)
            assert ours.frequencies == pytest.approx(frequencies.tolist(), rel=1e-4), raw
            assert ours.amplitude == pytest.approx(amplitude), raw
