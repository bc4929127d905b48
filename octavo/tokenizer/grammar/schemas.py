"""Rewrites JSON schemas for llguidance: narrows them, and takes their combinations apart.

A node is a schema or any schema inside it. No public function changes its argument.
"""

import copy
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from octavo.tokenizer.grammar.subschemas import ANNOTATIONS, DEFINITIONS, nodes, target_of
from octavo.tokenizer.types import Json

COMBINATORS = "$ref", "allOf", "anyOf", "oneOf"
# The white space is fixed. Were it free, a model could write nothing else until max_tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LARGEST_INTEGER = 9_200_000_000_000_000_000  # about that of 64 bits
_COUNTS = {end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}  # signs
# In one node, the second keyword of each pair skips what the first one covers. So two nodes that
# have one each cannot be merged.
_INTERACTING = (
    ("patternProperties", "additionalProperties"),
    ("prefixItems", "items"),
    ("items", "additionalItems"),
)
# Keywords by which an object may have, or must have, keys that `properties` does not list.
_NEED_MORE_KEYS = {"additionalProperties", "patternProperties", "minProperties", "propertyNames"}
_NEED_MORE_KEYS |= {"dependentRequired", "unevaluatedProperties"}
# Keywords that apply further schemas to a value, that hand it to another schema, and that describe
# its contents.
_ADD_SCHEMAS = {"allOf", "oneOf", "if", "dependentSchemas", "dependencies", "contains"}
_DELEGATE = {"$ref", "$dynamicRef", "$recursiveRef", "anyOf"}
_DESCRIBE_CONTENT = {"properties", "required", "items", "prefixItems", *_NEED_MORE_KEYS}


def narrowed(schema: Json) -> Json:
    """Returns a copy that forbids unlisted keys and endless integers, wherever that is safe.

    A model could go on writing either until max_tokens. What fits the copy fits the original.
    """
    schema = copy.deepcopy(schema)
    for node in nodes(schema):
        _normalize_numbers(node)
    if not any(map(_combines, nodes(schema))):
        for node in nodes(schema):
            _close_object(node)
            _bound_integer(node)
    return schema


def closed_at_top(schema: Json) -> Json:
    """Forbids unlisted keys at the top, if only an inner node kept `narrowed` from doing so."""
    schema = dict(schema)
    if not _combines(schema):
        _close_object(schema)
    return schema


def as_grammar(schema: Json, lenient: bool) -> Json:
    """Wraps a schema as an llguidance grammar. A lenient one ignores unsupported keywords."""
    return {"json_schema": schema | {"x-guidance": _LAYOUT | {"lenient": lenient}}}


def without_patterns(schema: Json, is_unusable: Callable[[str], bool]) -> Json:
    """Returns a copy without the `pattern` and `patternProperties` that cannot be enforced."""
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
    """Tells whether the order of keys can matter anywhere in the schema."""
    return any("$ref" in node or node.get("properties") for node in nodes(schema))


def branches(node: Json, root: Json) -> list[Any]:
    """Takes one $ref, allOf, anyOf or oneOf apart, into schemas of which a value must fit one.

    The list is empty if that cannot be done exactly.
    """
    keyword = next(key for key in COMBINATORS if key in node)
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
    """Returns one node, without an allOf at its top, for what fits both. None if there is none."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return None
    for own, other in (first, second), (second, first):
        unlisted = other.get("properties", {}).keys() - own.get("properties", {}).keys()
        if unlisted and own.get("additionalProperties", True) not in (True, {}):
            return None
        if any(covering in own and rest in other for covering, rest in _INTERACTING):
            return None
    both = first | second
    for key in (first.keys() & second.keys()) - ANNOTATIONS:
        ours, theirs = first[key], second[key]
        if key == "required":
            both[key] = [*dict.fromkeys(ours + theirs)]
        elif key == "properties":
            shared = ours.keys() & theirs.keys()
            both[key] = (
                ours | theirs | {name: {"allOf": [ours[name], theirs[name]]} for name in shared}
            )
        elif key == "type" and (common := [t for t in type_list(ours) if t in type_list(theirs)]):
            both[key] = common
        elif json.dumps(ours) != json.dumps(theirs):  # to Python, true is 1
            return None
    return both


def type_list(types: str | Sequence[str]) -> Sequence[str]:
    """Returns the names in a `type` keyword, which holds one name or several."""
    return [types] if isinstance(types, str) else types


def resolved(node: Any, root: Json) -> Json:
    """Returns the node merged with the target of its `$ref`, if it has one within the root."""
    if not isinstance(node, dict):
        return {"allOf": [node]}
    if (target := target_of(node.get("$ref"), root)) is None:
        return node
    return merged({key: value for key, value in node.items() if key != "$ref"}, target)


def merged(first: Json, second: Json) -> Json:
    """Returns a schema for what fits both: one node, or an allOf if their keywords clash."""
    shared = (first.keys() & second.keys()) - ANNOTATIONS
    clash = any(first[key] != second[key] for key in shared)
    return {"allOf": [first, second]} if clash else first | second


def _normalize_numbers(node: Json) -> None:
    """Rewrites numbers that llguidance refuses: 5.0 as a count, and bounds as wide as int64's."""
    for key in _COUNTS & node.keys():
        if isinstance(node[key], float) and node[key].is_integer():
            node[key] = int(node[key])
    for key, sign in _BOUNDS.items():
        if isinstance(node.get(key), int | float) and sign * node[key] > _LARGEST_INTEGER:
            node[key] = sign * _LARGEST_INTEGER


def _close_object(node: Json) -> None:
    """Forbids unlisted keys, if the node lists some and nothing in it asks for others."""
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
    """Limits an integer to about 64 bits, unless the schema asks for one nearly that large."""
    signs = _BOUNDS | {"multipleOf": -1}
    # How far from zero each keyword forces the value to be.
    least = [-signs[k] * node[k] for k in signs if isinstance(node.get(k), int | float)]
    plain = node.get("type") in ("integer", ["integer", "null"]) and not {"enum", "const"} & {*node}
    if plain and max(least, default=0) < _LARGEST_INTEGER / 2:
        node.setdefault("minimum", -_LARGEST_INTEGER)
        node.setdefault("maximum", _LARGEST_INTEGER)


def _combines(node: Json) -> bool:
    """Tells whether several nodes apply to one object, so that closing one could break another."""
    keywords = _keywords(node)
    delegating = keywords & _DELEGATE
    if len(delegating) > 1 or (delegating and keywords & _DESCRIBE_CONTENT):
        return True
    return bool(keywords & _ADD_SCHEMAS) or _patterns_may_overlap(node)


def _patterns_may_overlap(node: Json) -> bool:
    """Tells whether a pattern's schema and another may both apply to the object under one key."""
    groups = node.get("properties"), node.get("patternProperties")
    listed, patterned = ([*group.values()] if isinstance(group, dict) else [] for group in groups)
    return len(listed + patterned) > 1 and any(
        isinstance(each, dict) and each.keys() & (_DELEGATE | {"properties", "required", "items"})
        for each in patterned
    )


def _keywords(node: Json) -> set[str]:
    """Returns the keywords but false ones: `unevaluatedProperties: false` needs no more keys."""
    return {key for key, value in node.items() if value is not False}
