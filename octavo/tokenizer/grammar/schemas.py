"""JSON schemas, made ready for llguidance."""

import copy
import functools
import json
from collections.abc import Callable
from typing import Any

from octavo.tokenizer.grammar.subschemas import DEFINITIONS, REMARKS, nodes, target_of
from octavo.tokenizer.types import Json

# With free white space, a model can write nothing else until max_tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LARGEST_INTEGER = 9_200_000_000_000_000_000  # about that of 64 bits
_COUNTS = {end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
# In one node, the second of each pair would leave alone what the first one covers.
_INTERACTING = (
    ("patternProperties", "additionalProperties"),
    ("prefixItems", "items"),
    ("items", "additionalItems"),
)
_NEED_MORE_KEYS = {"additionalProperties", "patternProperties", "minProperties", "propertyNames"}
_NEED_MORE_KEYS |= {"dependentRequired", "unevaluatedProperties"}
_ADD_SCHEMAS = {"allOf", "oneOf", "if", "dependentSchemas", "dependencies", "contains"}
_DELEGATE = {"$ref", "$dynamicRef", "$recursiveRef", "anyOf"}
_DESCRIBE_CONTENT = {"properties", "required", "items", "prefixItems", *_NEED_MORE_KEYS}


def narrowed(schema: Json) -> Json:
    """Narrowed where a model could run on. What fits the result fits the original."""
    schema = copy.deepcopy(schema)
    for node in nodes(schema):
        _normalise_numbers(node)
    if not any(map(_combines, nodes(schema))):
        for node in nodes(schema):
            _close_object(node)
            _bound_integer(node)
    return schema


def closed_at_top(schema: Json) -> Json:
    """With no unlisted keys at the top, where `narrowed` left it open only for an inner part."""
    schema = dict(schema)
    if not _combines(schema):
        _close_object(schema)
    return schema


def as_grammar(schema: Json, lenient: bool) -> Json:
    return {"json_schema": schema | {"x-guidance": _LAYOUT | {"lenient": lenient}}}


def without_patterns(schema: Json, is_unusable: Callable[[str], bool]) -> Json:
    schema = copy.deepcopy(schema)
    for node in nodes(schema):
        if isinstance(node.get("pattern"), str) and is_unusable(node["pattern"]):
            del node["pattern"]
        keyed = node.get("patternProperties")
        if isinstance(keyed, dict) and any(map(is_unusable, keyed)):
            del node["patternProperties"]
            node["additionalProperties"] = True
    return schema


def may_list_keys(schema: Json) -> bool:
    """Whether the order of keys can matter anywhere in it."""
    return any("$ref" in node or node.get("properties") for node in nodes(schema))


def branches(node: Json, root: Json) -> list[Any]:
    """Takes one $ref, allOf, anyOf or oneOf apart, into schemas of which a value must fit one.

    Empty if that cannot be done exactly.
    """
    keyword = next(key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in node)
    rest = {key: value for key, value in node.items() if key not in (keyword, *DEFINITIONS)}
    if keyword == "$ref":
        groups = [[target_of(node["$ref"], root)]]
    elif keyword == "allOf":
        groups = [[resolved(part, root) for part in node["allOf"]]]
    else:  # llguidance takes a oneOf only where it is an anyOf
        groups = [[branch] for branch in node[keyword]]
    joined = [functools.reduce(_intersection, group, rest) for group in groups]
    return [] if None in joined else joined


def _intersection(first: Any, second: Any) -> Any:
    """What fits both, as one node with no allOf. None if there is no such node."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return None
    for own, other in (first, second), (second, first):
        unlisted = other.get("properties", {}).keys() - own.get("properties", {}).keys()
        if unlisted and own.get("additionalProperties", True) not in (True, {}):
            return None
        if any(covering in own and rest in other for covering, rest in _INTERACTING):
            return None
    both = first | second
    for key in (first.keys() & second.keys()) - REMARKS:
        ours, theirs = first[key], second[key]
        if key == "required":
            both[key] = [*dict.fromkeys(ours + theirs)]
        elif key == "properties":
            shared = ours.keys() & theirs.keys()
            both[key] = (
                ours | theirs | {name: {"allOf": [ours[name], theirs[name]]} for name in shared}
            )
        elif key == "type" and (common := [t for t in _listed(ours) if t in _listed(theirs)]):
            both[key] = common
        elif json.dumps(ours) != json.dumps(theirs):  # to Python, true is 1
            return None
    return both


def _listed(types: str | list[str]) -> list[str]:
    return [types] if isinstance(types, str) else types


def resolved(node: Any, root: Json) -> Json:
    """Follows one reference within the root."""
    if not isinstance(node, dict):
        return {"allOf": [node]}
    if (target := target_of(node.get("$ref"), root)) is None:
        return node
    return merged({key: value for key, value in node.items() if key != "$ref"}, target)


def merged(first: Json, second: Json) -> Json:
    """What fits both."""
    shared = (first.keys() & second.keys()) - REMARKS
    clash = any(first[key] != second[key] for key in shared)
    return {"allOf": [first, second]} if clash else first | second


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
        and not (_NEED_MORE_KEYS | {"const", "enum"}) & _keywords(node)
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
    keywords = _keywords(node)
    sources = len(keywords & _DELEGATE) + bool(keywords & _DESCRIBE_CONTENT)
    return sources > 1 or bool(keywords & _ADD_SCHEMAS) or _patterns_may_overlap(node)


def _patterns_may_overlap(node: Json) -> bool:
    """Whether the object under one key may answer to a pattern's schema and to another."""
    groups = node.get("properties"), node.get("patternProperties")
    listed, patterned = ([*group.values()] if isinstance(group, dict) else [] for group in groups)
    return len(listed + patterned) > 1 and any(
        isinstance(each, dict) and each.keys() & (_DELEGATE | {"properties", "required", "items"})
        for each in patterned
    )


def _keywords(node: Json) -> set[str]:
    """Without those that are false, as `unevaluatedProperties: false` asks for no more keys."""
    return {key for key, value in node.items() if value is not False}
