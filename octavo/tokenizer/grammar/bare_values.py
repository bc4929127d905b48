"""How the XML format of tool calls writes a parameter: a string goes bare, without quotes."""

import json
from typing import Any

from llguidance import regex_to_lark

from octavo.tokenizer.grammar import schemas
from octavo.tokenizer.tool_parser import Spelling
from octavo.tokenizer.types import Json

_UNWRITABLE = {"anyOf", "oneOf", "allOf", "$ref"}


def spelling_of(node: Json, root: Json) -> tuple[Spelling, list[Json]]:
    """With the schemas that a string may fit, if the value is one. Anything doubtful is JSON."""
    node = schemas.resolved(node, root)
    shared = {key: value for key, value in node.items() if key != "anyOf"}
    branches = [schemas.merged(shared, schemas.resolved(b, root)) for b in node.get("anyOf", [{}])]
    kinds = [_kinds(branch) for branch in branches]
    strings = [branch for branch, own in zip(branches, kinds, strict=True) if "string" in own]
    every = set().union(*kinds)
    if not strings or every - {"string", "null"}:
        return "json", []
    return "nullable" if "null" in every else "text", strings


def is_possible(node: Json | bool) -> bool:
    """False for a schema that plainly allows no value."""
    return node if isinstance(node, bool) else node.get("enum") != []


def conditions_on(string: Json) -> list[str]:
    """Lark terminals, each of which a bare string must match. ANY is any text."""
    conditions = []
    if values := _values(string):
        conditions.append(" | ".join(json.dumps(v) for v in values if isinstance(v, str)))
    if pattern := string.get("pattern"):
        # A schema searches for its pattern. A whole match is always a find.
        before = "" if "^" in pattern.replace("[^", "") else "ANY"
        after = "" if "$" in pattern else "ANY"
        conditions.append(f"{before} /(?:{regex_to_lark(pattern, 'dw')})/ {after}")
    if string.keys() & {"minLength", "maxLength"}:
        most = int(string["maxLength"]) if "maxLength" in string else ""
        conditions.append(f"/(?s:.{{{int(string.get('minLength', 0))},{most}}})/")
    return conditions


def _values(node: Json) -> list[Any]:
    return [node["const"]] if "const" in node else node.get("enum", [])


def _kinds(node: Json) -> set[str]:
    if node.keys() & _UNWRITABLE:
        return {"other"}
    listed = {{str: "string", type(None): "null"}.get(type(v), "other") for v in _values(node)}
    if "type" not in node:
        return listed or {"other"}
    typed = set(node["type"]) if isinstance(node["type"], list) else {node["type"]}
    return typed if not listed or typed - {"string", "null"} else typed & listed
