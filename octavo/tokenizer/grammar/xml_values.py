"""Decides how an XML tool call encodes each parameter's value.

A string is written without quotes, so only the schema can tell the parser whether `1` is a string
or a number. llguidance's JSON schemas cannot describe such a string, so its constraints are written
as regexes.
"""

import json
from typing import Any

from llguidance import regex_to_lark

from octavo.tokenizer.grammar import schemas
from octavo.tokenizer.types import Json, ValueEncoding

_COMBINATORS = {"anyOf", "oneOf", "allOf", "$ref"}  # a branch that still has one is encoded as JSON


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
    if node.keys() & _COMBINATORS:
        return {"other"}
    listed = {{str: "string", type(None): "null"}.get(type(v), "other") for v in _values(node)}
    if "type" not in node:
        return listed or {"other"}
    typed = set(schemas.type_list(node["type"]))
    return typed if not listed or typed - {"string", "null"} else typed & listed
