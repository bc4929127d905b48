"""Merges RoPE overrides into a config, however either of them spells its RoPE parameters.

transformers 4 wrote `rope_scaling` beside `rope_theta`. transformers 5 writes both into
`rope_parameters`, for some models once for each type of layer. The config keeps its own spelling,
since a model's remote code may know no other.
"""

import copy
from collections.abc import Mapping
from typing import Any

from octavo.errors import StartupError
from octavo.models.layers.rope import (
    FULL,
    KEYS_BY_TYPE,
    ORIGINAL_LENGTH,
    SLIDING,
    is_per_layer,
    rope_type,
)

ROPE_DICTS = "rope_parameters", "rope_scaling"
# Keys that may stand at the top level, each with its name among the parameters.
ROPE_VALUES = {
    "rope_theta": "rope_theta",
    "rope_local_base_freq": "rope_theta",
    "rotary_emb_base": "rope_theta",
    "partial_rotary_factor": "partial_rotary_factor",
    "rotary_pct": "partial_rotary_factor",
    ORIGINAL_LENGTH: ORIGINAL_LENGTH,
}
SCALING_KEYS = {ORIGINAL_LENGTH}.union(*KEYS_BY_TYPE.values())
_UNSCALED = "default", "proportional"


def merge_rope(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the config with the RoPE keys among `overrides` applied."""
    config = copy.deepcopy(config)
    for key in ROPE_VALUES:
        if key in overrides:
            _override_value(config, key, overrides[key])
    given = [key for key in ROPE_DICTS if key in overrides]
    for key in sorted(given, key=lambda key: overrides[key] is not None):  # nulls go first
        changes = overrides[key]
        if changes is None and all(config.get(each) for each in ROPE_DICTS):
            config[key] = None
        elif is_per_layer(changes):
            _split_by_layer(config)
            for layer_type, own in changes.items():
                _update(config, _layer_parameters(config, layer_type), own, layer_type)
        else:
            _update(config, _main_parameters(config), changes, FULL)
    if given and config.get("rope_scaling") in ({}, {"rope_type": "default"}):
        config["rope_scaling"] = None
    return config


def _override_value(config: dict[str, Any], key: str, value: Any) -> None:
    """Sets a top-level key, and its copies among the parameters, which would win over it."""
    name, parameters = ROPE_VALUES[key], config.get("rope_parameters") or {}
    _set_outer(config, key, value, always=True)
    if is_per_layer(parameters):
        _split_by_layer(config)
        main = _layer_parameters(config, SLIDING if key == "rope_local_base_freq" else FULL)
        # Layer types that agree got their value from one key. Gemma has a key for each.
        shared = name in main and not config.get("model_type", "").startswith("gemma")
        others = [rope for rope in parameters.values() if shared and isinstance(rope, dict)]
        places = [main, *(rope for rope in others if rope.get(name) == main[name])]
    elif key == "rope_local_base_freq":
        places = []
    else:
        places = [rope for each in ROPE_DICTS if name in (rope := config.get(each) or {})]
    for rope in places:
        _set(rope, name, value)


def _update(
    config: dict[str, Any], rope: dict[str, Any], changes: Mapping[str, Any] | None, layer_type: str
) -> None:
    """Merges `changes` into one set of parameters. None turns the scaling off."""
    before = rope_type(rope, config.get("model_type"))
    if changes is None:
        changes = {} if before in _UNSCALED else {"rope_type": "default"}
    names_type = "rope_type" in changes or "type" in changes
    type_keys = {"rope_type", "type"} & {*rope, *changes}
    if names_type and rope_type(changes, config.get("model_type")) != before:
        for key in *SCALING_KEYS, "type":  # they belong to the type that is replaced
            rope.pop(key, None)
    for key, value in changes.items():
        _set(rope, key, value)
        if key in ROPE_VALUES and layer_type == FULL:
            # Phi-3 has a default for the top-level length, and that wins too.
            _set_outer(config, key, value, always=key == ORIGINAL_LENGTH)
    if names_type:
        kind = rope_type(changes)
        if kind == "default" or "auto_map" not in config:  # remote code may count the keys
            rope.pop("type", None)
            type_keys = {"rope_type"}
        rope |= dict.fromkeys(type_keys, kind)
    if rope_type(rope) == "yarn" and "factor" in changes:
        rope["factor"] = changes["factor"]  # null means the ratio of the two lengths


def _main_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """The parameters of all layers, or of those with full attention."""
    if is_per_layer(config.get("rope_parameters")):
        _split_by_layer(config)
        return _layer_parameters(config, FULL)
    key = "rope_scaling"
    if not config.get(key) and config.get("rope_parameters"):
        key = "rope_parameters"
    rope: dict[str, Any] = config.get(key) or {}
    config[key] = rope
    return rope


def _split_by_layer(config: dict[str, Any]) -> None:
    """Leaves all parameters in `rope_parameters`, by type of layer."""
    scaling, parameters = config.pop("rope_scaling", None), config.get("rope_parameters")
    if not is_per_layer(parameters):
        config["rope_parameters"] = {FULL: scaling or parameters or {}, SLIDING: {}}
    elif scaling:
        _layer_parameters(config, FULL).update(scaling)


def _layer_parameters(config: dict[str, Any], layer_type: str) -> dict[str, Any]:
    """Returns the parameters of one type of layer, to be changed in place."""
    parameters = config["rope_parameters"]
    if layer_type not in (*parameters, *(config.get("layer_types") or ())):
        raise StartupError(
            f"hf_overrides sets RoPE for {layer_type!r}, but config.json has rope_parameters for "
            f"these types of layer: {', '.join(parameters)}"
        )
    rope: dict[str, Any] = parameters.get(layer_type) or {}
    parameters[layer_type] = rope
    return rope


def _set_outer(config: dict[str, Any], key: str, value: Any, always: bool) -> None:
    """Sets a top-level key under each of its names that the config has."""
    for other in ROPE_VALUES:
        local = "rope_local_base_freq" in (key, other)
        same = other == key or (ROPE_VALUES[other] == ROPE_VALUES[key] and not local)
        if (same and other in config) or (other == key and always):
            _set(config, other, value)


def _set(place: dict[str, Any], key: str, value: Any) -> None:
    """Sets a key to a copy of the value, or removes the key if the value is None."""
    if value is None:
        place.pop(key, None)
    else:
        place[key] = copy.deepcopy(value)
