"""Lark rules for JSON whose objects may have their keys in any order.

llguidance holds keys to the schema's order, so a model that begins with the second optional key
could never write the first. These rules spell out objects, and what holds them. Every other value
stays a JSON schema of llguidance's.
"""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from octavo.text import schemas
from octavo.text.prompts import Json

_BITS = 63  # that a Lark rule can count in its parameter
_MAX_NODES = 5000  # merging the branches of a schema can multiply them
_MAX_NESTING, _MAX_REPEATS = 16, 2**31 - 1  # of brackets in a Lark rule, and in its {n,m}
_TYPES = "object", "array", "string", "number", "boolean", "null"
_LEFT_WHOLE = {"const", "enum", "patternProperties", "additionalItems"}
_HOLDERS = {"properties", "additionalProperties", "items", "prefixItems", "$defs", "definitions"}
_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'  # no \u, which could spell a listed key


class UnwritableError(Exception):
    """The schema must be left to llguidance: it is too large, or no value fits a part of it."""


class Member(NamedTuple):
    rule: str  # a key with its value
    required: bool


def permutation(
    name: str, members: Sequence[Member], joint: str, extra: str | None = None, least: int = 0
) -> list[str]:
    """Rules for `name`: each member at most once, any number of `extra`, and `joint` between.

    The rules' parameter has a bit for each member that has been written, so their size is linear.
    If there are too few bits, the last members keep their order among themselves, and the high bits
    say how many of those have been passed.
    """
    if not (members or extra):
        return [f'{name}: ""']
    free = len(members) if len(members) <= _BITS else _BITS - len(members).bit_length()
    steps, complete, unfinished, rules = [], [], [], []
    for bit, member in enumerate(members[:free]):
        steps.append(f"{member.rule} {name}_rest::set_bit({bit}) %if bit_clear({bit})")
        complete += [f"bit_set({bit})"] if member.required else []
    if free:
        unfinished.append(f"bit_count_lt([0:{free}], {free})")
    if ordered := members[free:]:
        passed, needed = f"[{free}:{_BITS}]", 0
        for index, member in enumerate(ordered):
            condition = f"and(ge({passed}, {needed}), le({passed}, {index}))"
            own, count = f"{name}_{index}", (index + 1) << free
            steps.append(f"{own}::bit_and({(1 << free) - 1:#x}) %if {condition}")
            rules.append(f"{own}::_ : {member.rule} {name}_rest::bit_or({count:#x})")
            needed = index + 1 if member.required else needed
        complete += [f"ge({passed}, {needed})"] if needed else []
        unfinished.append(f"lt({passed}, {len(ordered)})")
    if least:
        complete.append(f"bit_count_ge(_, {least})")
    if extra:
        steps, unfinished = [*steps, f"{extra} {name}_rest::_"], []
    ending = '""' + _if("and", complete)
    return [
        *rules,
        f"{name}: {name}_next::0" + ("" if complete else ' | ""'),
        f"{name}_next::_ : {' | '.join(steps)}",
        f"{name}_rest::_ : {ending} | {joint} {name}_next::_{_if('or', unfinished)}",
    ]


class AnyOrder:
    """Writes the rules for one schema, which llguidance has accepted."""

    def __init__(self, root: Json, prefix: str, leaf: Callable[[Json], str]) -> None:
        """`leaf` names a grammar for a schema that is left to llguidance."""
        self._root, self._prefix, self._leaf = root, prefix, leaf
        self._names: dict[str, str] = {}  # by schema
        self._pending: list[tuple[str, Json]] = []
        self.rules: list[str] = []
        self.start = self._value(root)
        while self._pending:
            if len(self._names) > _MAX_NODES:
                raise UnwritableError
            name, node = self._pending.pop()
            choices = self._expand(name, node)
            self.rules.append(f"{name}: {choices}")

    def _value(self, node: Json | bool) -> str:
        if node is False:
            raise UnwritableError
        if node is True or not schemas.may_list_keys(node):
            return self._whole({} if node is True else node)
        if (key := json.dumps(node)) not in self._names:
            self._names[key] = f"{self._prefix}_{len(self._names)}"
            self._pending.append((self._names[key], node))
        return self._names[key]

    def _whole(self, node: Json) -> str:
        return self._leaf(schemas.standalone(schemas.without_remarks(node), self._root))

    def _expand(self, name: str, node: Json) -> str:
        if node.keys() & _LEFT_WHOLE or isinstance(node.get("items"), list):
            return self._whole(node)
        if node.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            branches = schemas.branches(node, self._root)
            return " | ".join(map(self._value, branches)) if branches else self._whole(node)
        types = node.get("type", _TYPES)
        scalar = {key: value for key, value in node.items() if key not in _HOLDERS}
        choices = []
        for kind in [types] if isinstance(types, str) else dict.fromkeys(types):
            if kind == "object":
                choices.append(self._object(name, node))
            elif kind == "array":
                choices.append(self._array(node))
            else:
                choices.append(self._whole(scalar | {"type": kind}))
        return " | ".join(choices)

    def _object(self, name: str, node: Json) -> str:
        required, others = node.get("required", []), node.get("additionalProperties", True)
        listed = node.get("properties", {})
        listed = listed | {key: others for key in required if key not in listed}
        keys = {key: literal(json.dumps(key, ensure_ascii=False)) for key in listed}
        members = [
            Member(f'{keys[key]} ": " {self._value(value)}', key in required)
            for key, value in listed.items()
            if value is not False or key in required
        ]
        extra = None
        if others is not False:
            unlisted = "".join(f" & ~{key}" for key in keys.values())
            self.rules.append(f"{name.upper()}_KEY: {_KEY}{unlisted}")
            extra = f'{name.upper()}_KEY ": " {self._value(others)}'
        least, most = node.get("minProperties", 0), node.get("maxProperties")
        rule = f"{name}_members"
        if not members and extra:
            return f'"{{" {_listing([], extra, least, most)} "}}"'
        if most is None and least <= (len(members) if len(members) <= _BITS else 0):
            self.rules += permutation(rule, members, '", "', extra, least)
            return f'"{{" {rule} "}}"'
        if not (members and all(member.required for member in members)):
            return self._whole(node | {"type": "object"})
        self.rules += permutation(rule, members, '", "')
        later = len(members) - 1  # the members count as one item
        most = None if most is None else most - later
        return f'"{{" {_listing([rule], extra, max(1, least - later), most)} "}}"'

    def _array(self, node: Json) -> str:
        first, others = map(self._value, node.get("prefixItems", [])), node.get("items", True)
        item = None if others is False else self._value(others)
        return f'"[" {_listing([*first], item, node.get("minItems", 0), node.get("maxItems"))} "]"'


def _listing(first: list[str], other: str | None, least: int, most: int | None) -> str:
    """From `least` to `most` items with commas between: those of `first`, and then `other`."""
    if most is not None and most > _MAX_REPEATS:
        most = None  # no answer has that many
    if other is None:
        most = len(first) if most is None else min(most, len(first))
    if (most is not None and most < least) or len(first) > _MAX_NESTING:
        raise UnwritableError
    first = (first or [str(other)])[:most]
    rest = ""
    if most is None or most > len(first):
        limit = "" if most is None else most - len(first)
        rest = f'(", " {other}){{{max(0, least - len(first))},{limit}}}'
    for index, item in reversed(list(enumerate(first))):
        comma, optional = '", " ' if index else "", "" if index < least else "?"
        rest = f"({comma}{item} {rest}){optional}"
    return rest


def _if(operator: str, conditions: Sequence[str]) -> str:
    return f" %if {_joined(operator, conditions)}" if conditions else ""


def _joined(operator: str, conditions: Sequence[str]) -> str:
    """Lark's `and` and `or` take two conditions, and cannot nest deeply."""
    if half := len(conditions) // 2:
        halves = (_joined(operator, part) for part in (conditions[:half], conditions[half:]))
        return f"{operator}({', '.join(halves)})"
    return conditions[0]


def literal(text: str) -> str:
    """A Lark string, which is a JSON string with no bare DEL. Nothing for an empty text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""
