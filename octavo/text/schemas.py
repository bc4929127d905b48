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
_NEED_MORE_KEYS = {"additionalProperties", "patternProperties", "minProperties"}


def prepared(schema: Json, lenient: bool) -> Json:
    """Narrowed where a model could run on. What fits the result fits the original."""
    schema = copy.deepcopy(schema)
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


def resolved(node: Any, root: Json) -> Any:
    """Follows one reference to a definition."""
    if isinstance(node, dict) and isinstance(reference := node.get("$ref"), str):
        holder, _, name = reference.removeprefix("#/").partition("/")
        if isinstance(root.get(holder), dict):
            return root[holder].get(name, node)
    return node


def _close_object(node: Json) -> None:
    listed, required = node.get("properties"), node.get("required", [])
    if (
        isinstance(listed, dict)
        and isinstance(required, list)
        and not _NEED_MORE_KEYS & node.keys()
        and all(isinstance(key, str) and key in listed for key in required)
    ):
        node["additionalProperties"] = False


def _bound_integer(node: Json) -> None:
    numbers = [abs(value) for value in node.values() if isinstance(value, int | float)]
    plain = node.get("type") in ("integer", ["integer", "null"]) and "enum" not in node
    if plain and all(number < _LARGEST_INTEGER / 2 for number in numbers):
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
