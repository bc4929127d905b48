"""Walks the schemas inside a JSON schema, and resolves the references between them."""

import json
import urllib.parse
from collections.abc import Iterator
from typing import Any

from octavo.tokenizer.types import Json

ANNOTATIONS = {"title", "description", "default", "examples"}  # they constrain nothing
DEFINITIONS = "$defs", "definitions"
# Keywords whose value is one schema, a list of schemas, or an object of schemas by name.
HOLD_ONE = "items", "additionalProperties", "additionalItems"
_HOLD_LISTS = "anyOf", "oneOf", "allOf", "prefixItems", "items"
_HOLD_NAMED = "properties", "patternProperties", *DEFINITIONS


def nodes(schema: Json) -> Iterator[Json]:
    """Yields the schema and every schema inside it. The caller may change each as it comes."""
    pending = [schema]
    while pending:
        node = pending.pop()
        yield node
        pending += (child for _, child in _children(node))


def _children(node: Json) -> Iterator[tuple[tuple[str, ...], Json]]:
    """Yields the schemas directly inside a node, each with the keys that lead to it."""
    for key, held in node.items():
        if key in HOLD_ONE and isinstance(held, dict):
            yield (key,), held
        elif key in _HOLD_LISTS and isinstance(held, list):
            yield from (((key, str(at)), s) for at, s in enumerate(held) if isinstance(s, dict))
        elif key in _HOLD_NAMED and isinstance(held, dict):
            yield from (((key, name), s) for name, s in held.items() if isinstance(s, dict))


def with_pointers(schema: Json) -> Json:
    """Returns a copy with no $id, in which each reference is a JSON pointer from the root."""
    schema = _copy(schema)
    pointers, referring = {"": "#"}, []  # by URI; nodes, each with its base URI
    pending = [(schema, "#", "")]
    while pending:
        node, pointer, base = pending.pop()
        if isinstance(name := node.pop("$id", None), str):
            base, anchor = _absolute(name, base)  # up to draft 7, an anchor is an $id
            pointers.setdefault(f"{base}#{anchor}" if anchor else base, pointer)
        if anchor := node.pop("$anchor", ""):
            pointers[f"{base}#{anchor}"] = pointer
        if isinstance(node.get("$ref"), str):
            referring.append((node, base))
        for path, child in _children(node):
            steps = (urllib.parse.quote(s.replace("~", "~0").replace("/", "~1")) for s in path)
            pending.append((child, "/".join([pointer, *steps]), base))
    for node, base in referring:
        uri, fragment = _absolute(node["$ref"], base)
        if fragment[:1] not in ("", "/"):
            uri, fragment = f"{uri}#{fragment}", ""
        if uri in pointers:
            node["$ref"] = pointers[uri] + fragment
    return schema


def _absolute(reference: str, base: str) -> tuple[str, str]:
    """Returns the URI that a reference means, and its fragment."""
    uri, _, fragment = reference.partition("#")
    try:
        return urllib.parse.urljoin(base, uri), fragment
    except ValueError:  # urllib checks a host's name, which here is only a label
        return uri, fragment


def target_of(reference: Any, root: Json) -> Json | None:
    """Returns the schema that a JSON pointer leads to, or None for any other reference."""
    if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        key = urllib.parse.unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    if isinstance(target, bool):
        return {} if target else {"allOf": [False]}
    return target if isinstance(target, dict) else None


def standalone(node: Json, root: Json) -> Json:
    """Returns a part of the root as a schema of its own, with just the definitions it needs."""
    names: dict[str, str] = {}  # by reference
    definitions: Json = {}
    schema = _without_definitions(node)
    pending = [schema]
    while pending:
        for each in nodes(pending.pop()):
            if (target := target_of(reference := each.get("$ref", ""), root)) is None:
                continue
            if reference not in names:
                names[reference] = f"d{len(names)}"
                pending.append(_without_definitions(target))
                definitions[names[reference]] = pending[-1]
            each["$ref"] = f"#/$defs/{names[reference]}"
    return schema | {"$defs": definitions} if definitions else schema


def _without_definitions(node: Json) -> Json:
    """Returns a copy with no definitions or annotations at any depth."""
    copied = _copy({key: value for key, value in node.items() if key not in DEFINITIONS})
    for each in nodes(copied):
        for key in (*DEFINITIONS, *ANNOTATIONS):
            each.pop(key, None)
    return copied


def _copy(schema: Json) -> Json:
    """Copies a schema. `deepcopy` would keep a shared node shared, to be rewritten twice."""
    copied: Json = json.loads(json.dumps(schema))
    return copied
