"""Refuses an `hf_overrides` key that nothing would read, and names the nearest real one."""

import difflib
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from octavo.errors import StartupError
from octavo.models.hf_config.known_keys import KnownKeys, known_keys
from octavo.models.hf_config.rope_overrides import ROPE_DICTS, SCALING_KEYS
from octavo.models.hf_config.values import NEUTRAL_VALUES
from octavo.models.layers import rope

# Read by octavo or by transformers' loader, whatever the model.
_UNIVERSAL_KEYS = {
    *("model_type", "architectures", "auto_map", "is_encoder_decoder", "transformers_version"),
    *("dtype", "torch_dtype", "quantization_config", "compression_config", "per_layer_config"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings", "use_cache"),
    *("tie_word_embeddings", "chunk_size_feed_forward", "return_dict", "output_hidden_states"),
    *("output_attentions", "id2label", "label2id", "num_labels", "problem_type"),
    *("attn_implementation", "_attn_implementation", "experts_implementation"),
}
_ROPE_KEYS = {*ROPE_DICTS, "rope_theta", "partial_rotary_factor", rope.ORIGINAL_LENGTH}
# Values that turn a feature off, and so suit a model that lacks it.
_DISABLING_VALUES = NEUTRAL_VALUES | dict.fromkeys([*ROPE_DICTS, "sliding_window"], ())
_DISABLING_VALUES |= {"use_sliding_window": (False,)}
_MIN_SIMILARITY = 0.85  # of a misspelling to a real key, where the real keys are not all known


def check_overrides(config: dict[str, Any], overrides: Mapping[str, Any], folder: Path) -> None:
    """Raises a `StartupError` if `overrides` has a key that the model in `folder` lacks."""
    parts = [config, overrides, *config.values(), *overrides.values()]
    types = [p["model_type"] for p in parts if isinstance(p, Mapping) and "model_type" in p]
    own_code = sorted(folder.glob("*.py")) if "auto_map" in {**config, **overrides} else []
    known = known_keys(types, own_code)
    _check(config, overrides, known, "", complete=bool(known.config))


def _check(
    config: dict[str, Any],
    overrides: Mapping[str, Any],
    known: KnownKeys,
    path: str,
    complete: bool,
) -> None:
    """Checks the overrides of one object in config.json, and of the objects within it.

    Unless the known keys are `complete` for this object, only a likely misspelling is refused.
    """
    stated = config | (config.get("text_config") or {})
    real = {*stated, *known.config, *_UNIVERSAL_KEYS} if complete else set(stated)
    if complete and not real.isdisjoint([*ROPE_DICTS, "rope_theta"]):
        real |= _ROPE_KEYS
    for key, value in overrides.items():
        turns_off = key in _DISABLING_VALUES and value in (None, *_DISABLING_VALUES[key])
        if key not in real and not turns_off and (complete or _is_misspelt(key, real, known)):
            _refuse(path, key, real, "this model")
        if key in ROPE_DICTS and value is not None:
            _check_rope(stated, value, known, f"{path}{key}.")
        elif isinstance(value, Mapping) and isinstance(inner := stated.get(key), dict):
            is_model = key == "text_config" or "model_type" in inner
            _check(inner, value, known, f"{path}{key}.", complete and is_model)


def _check_rope(
    config: dict[str, Any], changes: Any, known: KnownKeys, path: str, layer_type: str = rope.FULL
) -> None:
    """Checks an override of `rope_parameters` or `rope_scaling` against its RoPE type."""
    if not isinstance(changes, Mapping):
        raise StartupError(f"hf_overrides has {path[:-1]} = {changes!r}, which is not an object")
    if rope.is_per_layer(changes):
        for name, own in changes.items():
            _check_rope(config, own or {}, known, f"{path}{name}.", name)
        return
    stated = config.get("rope_parameters") or {}
    stated = (stated.get(layer_type) or {}) if rope.is_per_layer(stated) else stated
    stated = stated | (config.get("rope_scaling") or {})
    typed = changes if "rope_type" in changes or "type" in changes else stated
    kind = rope.rope_type(typed, config.get("model_type"))
    general = {*rope.COMMON_KEYS, *stated, "attn_factor"}
    for key in changes:
        if key not in general | SCALING_KEYS | known.rope:
            _refuse(path, key, general | SCALING_KEYS, "RoPE")
    of_type = general | rope.KEYS_BY_TYPE.get(kind, SCALING_KEYS) | known.rope
    for key, value in changes.items():
        if key not in of_type and value is not None:
            raise StartupError(
                f"hf_overrides has {path}{key}, which RoPE type {kind!r} does not read: "
                "leave it out, or give a rope_type that does"
            )


def _is_misspelt(key: str, real: Collection[str], known: KnownKeys) -> bool:
    """Whether a key is likely a misspelling of a real one.

    Keys that differ only in a number, as `load_in_4bit` and `load_in_8bit` do, are both real.
    """
    close = difflib.get_close_matches(key, real, cutoff=_MIN_SIMILARITY)
    words = {re.sub(r"\d+", "", each) for each in close}
    return bool(close) and key not in known.config and re.sub(r"\d+", "", key) not in words


def _refuse(path: str, key: str, real: Collection[str], owner: str) -> NoReturn:
    public = sorted(name for name in real if not name.startswith("_"))
    advice = f"the nearest is {path}{difflib.get_close_matches(key, public, 1, 0)[0]}"
    if key == "max_model_len":  # vLLM's examples put it here
        advice = "give it as --max-model-len"
    raise StartupError(f"hf_overrides has {path}{key}, which is not a key of {owner}: {advice}")
