"""Writes Lark rules for JSON whose objects may have their keys in any order.

llguidance holds keys to the schema's order, so a model that begins with the second optional key
could never write the first. These rules spell out objects, and the arrays and unions that hold
them. Every other value is a leaf: it stays a JSON schema, which llguidance compiles.
"""

import json
from collections.abc import Callable

from octavo.tokenizer.grammar import schemas, subschemas
from octavo.tokenizer.grammar.lark_rules import PARAMETER_BITS, Member, literal, permutation
from octavo.tokenizer.types import Json

# A step is about the time that one value takes. Merging branches can multiply a schema's values.
_MAX_STEPS = 20_000
_CHARACTERS_PER_STEP = 20  # of the definitions that are copied into a leaf
# llguidance follows 2,000 rules at once. Each key of each branch is one, and an object adds a few.
_MAX_OPEN_RULES, _RULES_PER_OBJECT = 1800, 4
_MAX_NESTING, _MAX_REPEATS = 16, 2**31 - 1  # of brackets in a Lark rule, and in its {n,m}
_TYPES = "object", "array", "string", "number", "boolean", "null"
LEAF_KEYWORDS = {"const", "enum", "patternProperties"}  # a schema with one of these is a leaf
# The keywords that hold the schemas of an object's or an array's contents.
_CONTENT_KEYWORDS = {"properties", "prefixItems", *subschemas.HOLD_ONE}
_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'  # no \u, which could spell a listed key


class UnsupportedError(Exception):
    """The schema must keep its key order: it is too large, or no value fits a part of it."""


class UnsatisfiableError(UnsupportedError):
    """No value fits a part of the schema."""


class Budget:
    """Bounds the work for all the schemas of one request."""

    def __init__(self) -> None:
        self._left, self._reserved = _MAX_STEPS, 0

    def next_schema(self) -> None:
        """Lets the next schema use half of what is left, so that a huge one starves no other."""
        self._reserved = self._left // 2

    def spend(self, steps: int) -> None:
        """Takes steps from the budget. Raises `UnsupportedError` if this schema has too few."""
        if self._left - steps < self._reserved:
            raise UnsupportedError
        self._left -= steps


class AnyOrderRules:
    """The rules for one schema, which llguidance has accepted.

    `start` is the expression of the whole value, and `rules` are those that it needs. Their names
    begin with `prefix`. `leaf` makes a subgrammar of a schema, and returns the reference to it.
    """

    def __init__(
        self, root: Json, prefix: str, leaf: Callable[[Json], str], budget: Budget
    ) -> None:
        budget.next_schema()
        budget.spend(1)
        root = subschemas.with_pointers(root)
        self._root = subschemas.standalone(root, root)
        self._prefix, self._make_leaf, self._budget = prefix, leaf, budget
        self._names: dict[str, str] = {}  # of the rules, by their schema's JSON text
        self._leaves: dict[str, str] = {}  # the references to subgrammars, likewise
        self._pending: list[tuple[str, Json]] = []  # rules that have a name but no body yet
        self._references: dict[str, list[str]] = {}  # the rules that each rule refers to
        self._widths: dict[str, int] = {}  # how many rules are open at an object's start
        self._union_branches: set[str] = set()  # the rules that are branches of some union
        self._referenced: list[str] = []  # the rules that the one being expanded refers to
        self.rules: list[str] = []
        self.start = self._value(self._root)
        while self._pending:
            name, node = self._pending.pop()
            self._referenced = self._references[name] = []
            choices = self._expand(name, node)
            self.rules.append(f"{name}: {choices}")
        if self._max_open_rules() > _MAX_OPEN_RULES:
            raise UnsupportedError

    def _max_open_rules(self) -> int:
        """Returns an upper bound on the rules that llguidance must follow at once.

        Until a key tells the branches of a union apart, it follows all of them.
        """
        reached, pending = set(self._union_branches), list(self._union_branches)
        while pending:
            new = set(self._references[pending.pop()]) - reached
            pending += new
            reached |= new
        return sum(self._widths.get(name, 0) for name in reached)

    def _value(self, node: Json | bool) -> str:
        """Returns the expression for a schema: a leaf, or a rule that is queued for `_expand`."""
        self._budget.spend(1)
        if node is False:
            raise UnsatisfiableError
        if node is True:
            return self._leaf({})
        if not schemas.may_list_keys(target := schemas.resolved(node, self._root)):
            return self._leaf(target)
        if (key := json.dumps(node)) not in self._names:
            self._names[key] = f"{self._prefix}_{len(self._names)}"
            self._pending.append((self._names[key], node))
        self._referenced.append(self._names[key])
        return self._names[key]

    def _optional(self, node: Json | bool) -> str | None:
        """Does as `_value` for a value that may be left out, but returns None if nothing fits."""
        try:
            return self._value(node)
        except UnsatisfiableError:
            return None

    def _leaf(self, node: Json) -> str:
        """Leaves a schema to llguidance, with the definitions that it needs."""
        if (key := json.dumps(node)) not in self._leaves:
            schema = subschemas.standalone(node, self._root)
            self._budget.spend(len(json.dumps(schema.get("$defs"))) // _CHARACTERS_PER_STEP)
            self._leaves[key] = self._make_leaf(schema)
        return self._leaves[key]

    def _expand(self, name: str, node: Json) -> str:
        """Returns the body of a schema's rule: one alternative for each branch or type."""
        if node.keys() & LEAF_KEYWORDS:
            return self._leaf(node)
        if node.keys() & schemas.COMBINATORS:
            branches = schemas.branches(node, self._root)
            choices = [*filter(None, map(self._optional, branches))]
            if len(self._referenced) > 1:
                self._union_branches.update(self._referenced)
            return " | ".join(choices) or self._leaf(node)
        scalar = {key: value for key, value in node.items() if key not in _CONTENT_KEYWORDS}
        choices = []
        for kind in dict.fromkeys(schemas.type_list(node.get("type", _TYPES))):
            if kind == "object":
                choices.append(self._object(name, node))
            elif kind == "array":
                choices.append(self._array(node))
            else:
                choices.append(self._leaf(scalar | {"type": kind}))
        return " | ".join(choices)

    def _object(self, name: str, node: Json) -> str:
        """Returns the expression for an object, or a leaf if rules cannot count its keys."""
        required, others = node.get("required", []), node.get("additionalProperties", True)
        listed = node.get("properties", {})
        listed = listed | {key: others for key in required if key not in listed}
        keys = {key: literal(json.dumps(key, ensure_ascii=False)) for key in listed}
        members = [
            Member(f'{keys[key]} ": " {value}', key in required)
            for key, own in listed.items()
            if (value := self._value(own) if key in required else self._optional(own))
        ]
        self._widths[name] = min(len(members), PARAMETER_BITS) + _RULES_PER_OBJECT
        extra = None
        if other := self._optional(others):
            unlisted = "".join(f" & ~{key}" for key in keys.values())
            self.rules.append(f"{name.upper()}_KEY: {_KEY}{unlisted}")
            extra = f'{name.upper()}_KEY ": " {other}'
        least, most = node.get("minProperties", 0), node.get("maxProperties")
        rule = f"{name}_members"
        if not members and extra:
            return f'"{{" {_comma_list([], extra, least, most)} "}}"'
        if most is None and least <= (len(members) if len(members) <= PARAMETER_BITS else 0):
            # A model that does not know the keys would invent more for ever, unable to close.
            required_first = "additionalProperties" not in node
            self.rules += permutation(rule, members, '", "', extra, least, required_first)
            return f'"{{" {rule} "}}"'
        if not (members and all(member.required for member in members)):
            return self._leaf(node | {"type": "object"})
        self.rules += permutation(rule, members, '", "')
        later = len(members) - 1  # the members count as one item
        most = None if most is None else most - later
        return f'"{{" {_comma_list([rule], extra, max(1, least - later), most)} "}}"'

    def _array(self, node: Json) -> str:
        first, others = node.get("prefixItems", []), node.get("items", True)
        if isinstance(others, list):  # a tuple, as drafts before 2020 write it
            first, others = others, node.get("additionalItems", True)
        least, most = node.get("minItems", 0), node.get("maxItems")
        items = _comma_list([*map(self._value, first)], self._optional(others), least, most)
        return f'"[" {items} "]"'


def _comma_list(first: list[str], other: str | None, least: int, most: int | None) -> str:
    """Allows `least` to `most` items with commas between: those of `first`, and then `other`."""
    if most is not None and most > _MAX_REPEATS:
        most = None  # no answer has that many
    if other is None:
        most = len(first) if most is None else min(most, len(first))
    if (most is not None and most < least) or len(first) > _MAX_NESTING:
        raise UnsupportedError
    first = (first or [str(other)])[:most]
    rest = ""
    if most is None or most > len(first):
        limit = "" if most is None else most - len(first)
        rest = f'(", " {other}){{{max(0, least - len(first))},{limit}}}'
    for index, item in reversed(list(enumerate(first))):
        comma, optional = '", " ' if index else "", "" if index < least else "?"
        rest = f"({comma}{item} {rest}){optional}"
    return rest
