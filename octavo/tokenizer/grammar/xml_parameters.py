"""Reads from a tool's JSON schema the parameters of an XML tool call, and how each is encoded.

A call has one flat list of parameters. Where the schema has branches, the list allows whatever any
of them allows.

A string is written without quotes, so only the schema can tell the parser whether `1` is a string
or a number. llguidance's JSON schemas cannot describe such a string, so its constraints are written
as regexes.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from octavo.tokenizer.grammar import schemas
from octavo.tokenizer.types import Json, ValueEncoding


class Parameters(NamedTuple):
    """The parameters that a call may have."""

    listed: Json  # each one's schema, by its name
    required: list[str]
    others: Json | bool  # the schema of unlisted ones; True allows any string, False none


_ANY, _NONE = Parameters({}, [], True), Parameters({}, [], False)


def parameters_of(root: Json, is_usable: Callable[[Json], bool]) -> Parameters:
    """Returns the parameters of a schema that llguidance has accepted.

    It has not looked at conditional parts such as `then`, so `is_usable` checks each of those.
    """
    referenced: dict[str, Parameters] = {}

    def find(node: Any) -> Parameters:
        if not isinstance(node, dict):
            return _NONE if node is False else _ANY
        unevaluated = node.get("unevaluatedProperties")
        if isinstance(unevaluated, dict) and is_usable(unevaluated):
            node = {"additionalProperties": unevaluated} | node
        parts = [_declared(node, root), *map(find, node.get("allOf", []))]
        if reference := node.get("$ref"):
            if reference not in referenced:
                referenced[reference] = _ANY  # in case it leads back here
                referenced[reference] = find(schemas.resolved({"$ref": reference}, root))
            parts.append(referenced[reference])
        conditional = [each for each in _conditional(node) if is_usable(each)]
        # A conditional part is a union with the empty schema, since it may not apply.
        for branches in node.get("anyOf"), node.get("oneOf"), conditional and [{}, *conditional]:
            if branches:
                parts.append(_any_of([*map(find, branches)], root))
        return _all_of(parts)

    return find(schemas.closed_at_top(schemas.resolved(root, root)))


def _conditional(node: Json) -> list[Json]:
    """Returns the schemas that apply only to some calls."""
    found = [node[key] for key in ("then", "else") if key in node]
    for key in "dependentSchemas", "dependencies":
        found += node[key].values() if isinstance(node.get(key), dict) else ()
    return [each for each in found if isinstance(each, dict)]


def _declared(node: Json, root: Json) -> Parameters:
    """Returns the parameters that a node declares itself, without references or branches."""
    others = node.get("additionalProperties")
    unlisted = [*node.get("patternProperties", {}).values(), *([] if others is None else [others])]
    return Parameters(
        node.get("properties", {}),
        node.get("required", []),
        _union([True if each == {} else each for each in unlisted or [True]], root),
    )


def _all_of(parts: list[Parameters]) -> Parameters:
    """Merges parts that all apply. If several describe a parameter, the first one holds."""
    listed: Json = {}
    for part in parts:
        listed |= {key: node for key, node in part.listed.items() if key not in listed}
    required = [*dict.fromkeys(key for part in parts for key in part.required)]
    others = next((part.others for part in parts if part.others is not True), True)
    return Parameters(listed, required, others)


def _any_of(branches: list[Parameters], root: Json) -> Parameters:
    """Merges branches of which one applies. A parameter is required if all of them require it."""
    by_key: dict[str, list[Any]] = {}
    for branch in branches:
        for key, node in branch.listed.items():
            by_key.setdefault(key, []).append(node)
    return Parameters(
        {key: _union(nodes, root) for key, nodes in by_key.items()},
        [key for key in branches[0].required if all(key in each.required for each in branches)],
        _union([branch.others for branch in branches], root),
    )


def _union(nodes: list[Any], root: Json) -> Json | bool:
    """Returns a schema for what fits any of the nodes.

    If some are unquoted strings and others are JSON, the result is True: any unquoted string.
    """
    nodes = [*{json.dumps(node): node for node in nodes if node is not False}.values()]
    if len(nodes) < 2:
        return nodes[0] if nodes else False
    if True in nodes:
        return True
    flat = [b for node in nodes for b in (node["anyOf"] if node.keys() == {"anyOf"} else [node])]
    *each, whole = (encoding_of(n, root)[0] for n in [*nodes, {"anyOf": flat}])
    return True if whole == "json" and set(each) != {"json"} else {"anyOf": flat}


def encoding_of(node: Json, root: Json) -> tuple[ValueEncoding, list[Json]]:
    """Returns a value's encoding and, for a string, the schemas of which it must fit one.

    A value that may be anything but a string or null is JSON, and so is any doubtful one.
    """
    node = schemas.resolved(node, root)
    shared = {key: value for key, value in node.items() if key != "anyOf"}
    branches = [schemas.merged(shared, schemas.resolved(b, root)) for b in node.get("anyOf", [{}])]
    kinds = [_kinds(branch) for branch in branches]
    strings = [branch for branch, own in zip(branches, kinds, strict=True) if "string" in own]
    every = set().union(*kinds)
    if not strings or every - {"string", "null"}:
        return "json", []
    return "nullable" if "null" in every else "text", strings


def is_satisfiable(node: Json | bool) -> bool:
    """Returns False for a schema that plainly allows no value."""
    return node if isinstance(node, bool) else node.get("enum") != []


def conditions_on(string: Json) -> list[str]:
    """Returns the Lark terminals that an unquoted string must all match. ANY is any text."""
    conditions = []
    if values := _values(string):
        conditions.append(" | ".join(json.dumps(v) for v in values if isinstance(v, str)))
    if pattern := string.get("pattern"):
        # A schema's pattern may match anywhere in the string, but a terminal matches all of it.
        # If the pattern may have an anchor, nothing is allowed on that side, which is always safe.
        before = "" if "^" in pattern.replace("[^", "") else "ANY"
        after = "" if "$" in pattern else "ANY"
        conditions.append(f"{before} /(?:{regex_to_lark(pattern, 'dw')})/ {after}")
    if string.keys() & {"minLength", "maxLength"}:
        most = int(string["maxLength"]) if "maxLength" in string else ""
        conditions.append(f"/(?s:.{{{int(string.get('minLength', 0))},{most}}})/")
    return conditions


def _values(node: Json) -> list[Any]:
    """Returns the values that `const` or `enum` lists."""
    return [node["const"]] if "const" in node else node.get("enum", [])


def _kinds(node: Json) -> set[str]:
    """Returns the types that a schema allows. Only "string" and "null" are told exactly."""
    if node.keys() & schemas.COMBINATORS:  # a branch that still has one is encoded as JSON
        return {"other"}
    listed = {{str: "string", type(None): "null"}.get(type(v), "other") for v in _values(node)}
    if "type" not in node:
        return listed or {"other"}
    typed = set(schemas.type_list(node["type"]))
    return typed if not listed or typed - {"string", "null"} else typed & listed
