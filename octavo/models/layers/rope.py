"""Rotary frequencies, with the scalings that stretch a model's context."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.errors import NotNativeError, StartupError

FULL, SLIDING = "full_attention", "sliding_attention"
ORIGINAL_LENGTH = "original_max_position_embeddings"
COMMON_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", ORIGINAL_LENGTH}
KEYS_BY_TYPE = {
    "default": set(),
    # It departs from the default only past max_position_embeddings, where we never go.
    "dynamic": {"factor"},
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "mscale", "mscale_all_dim"}
    | {"beta_fast", "beta_slow", "truncate", "finetuned"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
}


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, for each pair that rotates
    amplitude: float
    max_model_len: int  # the longest context


def is_per_layer(parameters: Mapping[str, Any] | None) -> bool:
    """Whether `rope_parameters` holds one set of parameters for each type of layer."""
    return any(isinstance(value, Mapping) for value in (parameters or {}).values())


def rope_type(rope: Mapping[str, Any], model_type: str | None = None) -> str:
    kind: str = rope.get("rope_type") or rope.get("type") or "default"
    # Both are the first Phi-3 checkpoints' names for LongRoPE.
    return "longrope" if kind == "su" or (kind, model_type) == ("yarn", "phi3") else kind


def gather_rope(config: Mapping[str, Any], layer_type: str | None = None) -> dict[str, Any]:
    """The RoPE parameters from all the places where they may stand, by transformers' precedence.

    `layer_type` is for models whose types of layer have parameters of their own.
    """
    scaling, parameters = config.get("rope_scaling") or {}, config.get("rope_parameters") or {}
    if layer_type:
        rope = (parameters.get(layer_type) or {}) | (scaling if layer_type == FULL else {})
        rope.pop("truncate", None)  # transformers reads it only where all layers share it
    else:
        rope = dict(scaling or parameters)
        if config.get(ORIGINAL_LENGTH):  # the one key that wins from the top level
            rope[ORIGINAL_LENGTH] = config[ORIGINAL_LENGTH]
    theta_key = "rope_local_base_freq" if layer_type == SLIDING else "rope_theta"
    outer = {
        "rope_theta": config.get(theta_key),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        ORIGINAL_LENGTH: config["max_position_embeddings"],
    }
    rope |= {key: value for key, value in outer.items() if rope.get(key) is None}
    rope["rope_type"] = rope_type(rope, config.get("model_type"))
    if rope["rope_type"] == "yarn":  # where null is not the same as leaving a key out
        if rope.get("factor", 1) is None:
            rope["factor"] = config["max_position_embeddings"] / rope[ORIGINAL_LENGTH]
        rope["truncate"] = bool(rope.get("truncate", True))
    return {key: value for key, value in rope.items() if value is not None}


def max_context(rope: Mapping[str, Any], max_positions: int) -> int:
    """The longest context on one set of frequencies: for LongRoPE, that of its short factors."""
    if rope["rope_type"] == "longrope":
        return int(rope[ORIGINAL_LENGTH])
    if rope["rope_type"] == "yarn":
        return max(max_positions, int(rope[ORIGINAL_LENGTH] * float(rope.get("factor", 1))))
    return max_positions


def read_rope(
    config: dict[str, Any], head_dim: int, context: int | None, layer_type: str | None = None
) -> Rope:
    rope = gather_rope(config, layer_type)
    if (kind := rope["rope_type"]) not in KEYS_BY_TYPE:
        raise NotNativeError(f"RoPE type {kind!r} has no native code")
    share = rope.get("partial_rotary_factor", 1)
    if share != 1 and config["model_type"] != "phi3":
        raise StartupError("partial_rotary_factor other than 1 is not supported")
    if not 0 < share <= 1 or (head_dim := int(head_dim * share)) % 2 or not head_dim:
        raise ValueError(f"partial_rotary_factor = {share} leaves no whole pairs")
    rope.pop("attn_factor", None)  # DeepSeek's Qwen3 has it, and transformers does not read it
    if unknown := sorted(rope.keys() - COMMON_KEYS - KEYS_BY_TYPE[kind]):
        raise StartupError(f"{unknown[0]!r} is not supported with RoPE type {kind!r}")
    for key in "rope_theta", "factor":
        if not float(rope.get(key, 1)) > 0:
            raise ValueError(f"{key} = {rope[key]!r} is not positive")

    max_positions = int(config["max_position_embeddings"])
    frequencies = float(rope["rope_theta"]) ** (-2 * np.arange(head_dim // 2) / head_dim)
    if kind == "longrope":
        return _long_rope(rope, frequencies, max_positions, context)
    if kind in ("default", "dynamic"):
        return Rope(tuple(frequencies.tolist()), 1.0, max_positions)

    factor, amplitude = float(rope["factor"]), 1.0
    stretched = np.ones(len(frequencies))  # how far each pair moves to frequency / factor
    if kind == "llama3":
        stretched = _llama3_ramp(rope, frequencies)
    elif kind == "yarn":
        stretched, amplitude = _yarn_ramp(rope, head_dim), _yarn_amplitude(rope)
    frequencies *= 1 - stretched + stretched / factor
    return Rope(tuple(frequencies.tolist()), amplitude, max_context(rope, max_positions))


def _llama3_ramp(rope: dict[str, Any], frequencies: Any) -> Any:
    turns = rope[ORIGINAL_LENGTH] * frequencies / math.tau
    low = rope["low_freq_factor"]
    high = max(low, rope["high_freq_factor"])
    return np.clip((high - turns) / ((high - low) or 1e-9), 0, 1)


def _yarn_ramp(rope: dict[str, Any], head_dim: int) -> Any:
    theta = float(rope["rope_theta"])
    first, last = (
        head_dim / 2 * math.log(rope[ORIGINAL_LENGTH] / (turns * math.tau), theta)
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope["truncate"]:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return np.clip((np.arange(head_dim // 2) - first) / ((last - first) or 1e-3), 0, 1)


def _yarn_amplitude(rope: dict[str, Any]) -> float:
    def gain(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(float(rope["factor"]), 1))

    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):  # either one alone has no effect
        return gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    return gain(1)


def _long_rope(rope: dict[str, Any], plain: Any, max_positions: int, context: int | None) -> Rope:
    """Takes one set of factors for all requests, by the context that the server is to have.

    transformers switches factors as a batch grows long, and so changes what it has cached.
    """
    trained = rope[ORIGINAL_LENGTH]
    long = (context or 0) > trained
    factors = np.array(rope["long_factor" if long else "short_factor"], dtype=float)
    if factors.shape != plain.shape:
        raise ValueError(f"longrope needs {len(plain)} factors, not {factors.size}")
    stretch = max(1, rope.get("factor", max_positions / trained))
    amplitude = rope.get("attention_factor", math.sqrt(1 + math.log(stretch, trained)))
    return Rope(tuple((plain / factors).tolist()), amplitude, max_positions if long else trained)
