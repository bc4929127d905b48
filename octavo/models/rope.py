"""Rotary frequencies, with the scalings that stretch a model's context."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.errors import NotNativeError, StartupError

_COMMON_KEYS = {"rope_type", "type", "rope_theta", "original_max_position_embeddings"}
_KEYS = {
    "default": set(),
    # It departs from the default only past max_position_embeddings, where we never go.
    "dynamic": {"factor"},
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "finetuned"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
}


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, for each pair that rotates
    amplitude: float
    reach: int  # the longest context


def read_rope(config: dict[str, Any], head_dim: int, context: int | None) -> Rope:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {key: value for key, value in given.items() if value is not None}
    kind = rope.get("rope_type", rope.get("type", "default"))
    phi = config["model_type"] == "phi3"
    if phi and kind in ("su", "yarn"):  # its first checkpoints' names for it
        kind = "longrope"
    if kind not in _KEYS:
        raise NotNativeError(f"RoPE type {kind!r} has no native code")
    share = rope.pop("partial_rotary_factor", config.get("partial_rotary_factor") or 1)
    if share != 1 and not phi:
        raise StartupError("partial_rotary_factor other than 1 is not supported")
    if not 0 < share <= 1 or (head_dim := int(head_dim * share)) % 2 or not head_dim:
        raise ValueError(f"partial_rotary_factor = {share} leaves no whole pairs")
    rope.pop("attn_factor", None)  # DeepSeek's Qwen3 has it, and transformers does not read it
    if unknown := sorted(rope.keys() - _COMMON_KEYS - _KEYS[kind]):
        raise StartupError(f"{unknown[0]!r} is not supported with RoPE type {kind!r}")

    outer = (config.get("rope_parameters") or {}).get("rope_theta", config["rope_theta"])
    theta = float(rope.get("rope_theta", outer))
    reach = int(config["max_position_embeddings"])
    trained = rope.get("original_max_position_embeddings", reach)
    pairs = np.arange(head_dim // 2)
    frequencies = theta ** (-2 * pairs / head_dim)
    if kind in ("default", "dynamic"):
        return Rope(tuple(frequencies.tolist()), 1.0, reach)
    if kind == "longrope":
        trained = config.get("original_max_position_embeddings") or trained
        return _long_rope(rope, frequencies, trained, reach, long=(context or 0) > trained)

    factor, amplitude = float(rope["factor"]), 1.0
    stretched = np.ones(len(pairs))  # how far each pair moves to frequency / factor
    if kind == "llama3":
        turns = trained * frequencies / math.tau
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        stretched = np.clip((high - turns) / ((high - low) or 1e-9), 0, 1)
    elif kind == "yarn":
        first, last = (
            head_dim / 2 * math.log(trained / (count * math.tau), theta)
            for count in (rope.get("beta_fast", 32), rope.get("beta_slow", 1))
        )
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        stretched = np.clip((pairs - first) / ((last - first) or 1e-3), 0, 1)
        amplitude = rope.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        reach = max(reach, int(trained * factor))
    frequencies *= 1 - stretched + stretched / factor
    return Rope(tuple(frequencies.tolist()), amplitude, reach)


def _long_rope(rope: dict[str, Any], plain: Any, trained: int, reach: int, long: bool) -> Rope:
    """transformers switches factors as a batch grows long, and so changes what it has cached."""
    factors = np.array(rope["long_factor" if long else "short_factor"], dtype=float)
    if factors.shape != plain.shape:
        raise ValueError(f"longrope needs {len(plain)} factors, not {factors.size}")
    stretch = max(1, rope.get("factor", reach / trained))
    amplitude = rope.get("attention_factor", math.sqrt(1 + math.log(stretch, trained)))
    return Rope(tuple((plain / factors).tolist()), amplitude, reach if long else trained)
