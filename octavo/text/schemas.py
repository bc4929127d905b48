"""JSON schemas, made ready for llguidance."""

import copy
from collections.abc import Iterator
from typing import Any

from octavo.text.prompts import Json

# With free white space, a model can write nothing else until max_tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LARGEST_INTEGER = 9_200_000_000_000_000_000  # about that of 64 bits
_HOLD_ONE = "items", "additionalProperties", "additionalItems"
_HOLD_LISTS = "anyOf", "oneOf", "allOf", "prefixItems", "items"
_HOLD_NAMED = "properties", "patternProperties", "$defs", "definitions"
_COUNTS = {end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_REMARKS = {"title", "description", "default", "examples"}
_NEED_MORE_KEYS = {"additionalProperties", "patternProperties", "minProperties"}


def prepared(schema: Json, lenient: bool) -> Json:
    """Narrowed where a model could run on. What fits the result fits the original."""
    schema = copy.deepcopy(schema)
    for node in _nodes(schema):
        _normalise_numbers(node)
    if not any(map(_combines, _nodes(schema))):
        for node in _nodes(schema):
            _close_object(node)
            _bound_integer(node)
    return schema | {"x-guidance": _LAYOUT | {"lenient": lenient}}


def without_patterns(schema: Json) -> Json:
    schema = copy.deepcopy(schema)
    for node in _nodes(schema):
        node.pop("pattern", None)
    return schema


def resolved(node: Any, root: Json) -> Json:
    """Follows one reference within the root."""
    if not isinstance(node, dict):
        return {"allOf": [node]}
    reference, target = node.get("$ref"), root
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return node
    for step in reference.split("/")[1:]:
        if not isinstance(target := target.get(step), dict):  # type: ignore[assignment]
            return node
    return merged({key: value for key, value in node.items() if key != "$ref"}, target)


def merged(first: Json, second: Json) -> Json:
    """What fits both."""
    shared = (first.keys() & second.keys()) - _REMARKS
    clash = any(first[key] != second[key] for key in shared)
    return {"allOf": [first, second]} if clash else first | second


def standalone(node: Json, root: Json) -> Json:
    """A part of the root as a schema of its own."""
    if not any("$ref" in each for each in _nodes(node)):
        return node
    schema = copy.deepcopy(node) | {"$defs": {"root": copy.deepcopy(root)}}
    for each in _nodes(schema):
        if str(each.get("$ref")).startswith("#"):
            each["$ref"] = f"#/$defs/root{each['$ref'][1:]}"
    return schema


def _normalise_numbers(node: Json) -> None:
    """llguidance takes no 5.0 for 5, and no bound as wide as those of int64 or a double."""
    for key in _COUNTS & node.keys():
        if isinstance(node[key], float) and node[key].is_integer():
            node[key] = int(node[key])
    for key, sign in _BOUNDS.items():
        if isinstance(node.get(key), int | float) and sign * node[key] > _LARGEST_INTEGER:
            node[key] = sign * _LARGEST_INTEGER


def _close_object(node: Json) -> None:
    listed, required = node.get("properties"), node.get("required", [])
    if (
        isinstance(listed, dict)
        and listed
        and isinstance(required, list)
        and not _NEED_MORE_KEYS & node.keys()
        and all(isinstance(key, str) and key in listed for key in required)
    ):
        node["additionalProperties"] = False


def _bound_integer(node: Json) -> None:
    signs = _BOUNDS | {"multipleOf": -1}
    least = [-signs[k] * node[k] for k in signs if isinstance(node.get(k), int | float)]  # size
    plain = node.get("type") in ("integer", ["integer", "null"]) and not {"enum", "const"} & {*node}
    if plain and max(least, default=0) < _LARGEST_INTEGER / 2:
        node.setdefault("minimum", -_LARGEST_INTEGER)
        node.setdefault("maximum", _LARGEST_INTEGER)


def _combines(node: Json) -> bool:
    """Whether one object answers to several nodes, so that closing one could break another."""
    keyed = node.keys() & {"properties", "required"}
    return bool(node.keys() & {"allOf", "oneOf"} or (keyed and node.keys() & {"$ref", "anyOf"}))


def _nodes(schema: Json) -> Iterator[Json]:
    pending: list[Any] = [schema]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield node
            pending += [node[key] for key in _HOLD_ONE if key in node]
            for key in _HOLD_LISTS:
                pending += node[key] if isinstance(node.get(key), list) else ()
            for key in _HOLD_NAMED:
                pending += node[key].values() if isinstance(node.get(key), dict) else ()
