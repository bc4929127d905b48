"""Reads config.json with `hf_overrides` merged in. Every backend and the fingerprint use this."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from octavo.errors import as_startup_error
from octavo.models.hf_config.override_check import check_overrides
from octavo.models.hf_config.rope_overrides import ROPE_DICTS, ROPE_VALUES, merge_rope
from octavo.models.layers.rope import FULL, SLIDING
from octavo.models.loader.source import read_json

_ROPE_KEYS = {*ROPE_DICTS, *ROPE_VALUES}
_OUTER_KEYS = "model_type", "architectures", "auto_map", "quantization_config", "text_config"
_SYNONYMS = (
    ("dtype", "torch_dtype"),
    ("num_experts", "num_local_experts"),
    ("layer_types", "layers_block_type"),
)
# transformers saves the `layer_types` that it derives from these keys, and then prefers that list.
_WINDOW_KEYS = {"use_sliding_window", "max_window_layers", "sliding_window_pattern"}


def read_config_json(folder: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Reads config.json and applies the overrides. One with a key the model lacks is refused."""
    config = read_json(folder / "config.json")
    if not overrides:
        return config
    malformed = "hf_overrides or config.json holds a malformed value"
    with as_startup_error(malformed, TypeError, AttributeError):
        check_overrides(config, overrides, folder)
        return merge_overrides(config, overrides)


def merge_overrides(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config with the overrides applied. Neither argument is changed.

    Objects merge key by key, and any other value replaces the one in the config.
    """
    if isinstance(text := config.get("text_config"), dict):
        # Only the text model is served, so a key at the top level is meant for it.
        inner = {
            key: value
            for key, value in overrides.items()
            if key not in _OUTER_KEYS and (key in text or not isinstance(config.get(key), dict))
        }
        config = config | {"text_config": merge_overrides(text, inner)}
        overrides = {k: v for k, v in overrides.items() if k in config or k not in _ROPE_KEYS}
    merged = merge_rope(_without_stale_lists(config, overrides), overrides)
    for key, value in overrides.items():
        if key in _ROPE_KEYS:
            continue
        if isinstance(value, Mapping) and _merges_into(merged.get(key), value):
            value = merge_overrides(merged[key], value)
        synonyms = next((names for names in _SYNONYMS if key in names), ())
        merged |= {name: value for name in synonyms if name in merged} | {key: value}
    return merged


def _merges_into(stated: Any, value: Mapping[str, Any]) -> bool:
    """Whether an override merges into the stated value, or else replaces it.

    Another quantisation method has no use for the keys of the one that it replaces.
    """
    if not isinstance(stated, dict):
        return False
    method = stated.get("quant_method")
    return method is None or bool(value.get("quant_method", method) == method)


def _without_stale_lists(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the per-layer lists that transformers derived from a key that is now overridden."""
    changed = {key for key, value in overrides.items() if value != config.get(key)}
    stale = []
    if changed & _WINDOW_KEYS and set(config.get("layer_types") or ()) <= {FULL, SLIDING}:
        stale.append("layer_types")
    if "no_rope_layer_interval" in changed:
        stale.append("no_rope_layers")
    return {key: value for key, value in config.items() if key not in stale}
