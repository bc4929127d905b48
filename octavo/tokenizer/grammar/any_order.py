"""Lark rules for JSON whose objects may have their keys in any order.

llguidance holds keys to the schema's order, so a model that begins with the second optional key
could never write the first. These rules spell out objects, and what holds them. Every other value
stays a JSON schema of llguidance's.
"""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from octavo.tokenizer.grammar import schemas, subschemas
from octavo.tokenizer.types import Json

_BITS = 63  # that a Lark rule can count in its parameter
# A step is about the time that one value takes. Merging branches can multiply a schema's values.
_MAX_STEPS = 20_000
_CHARACTERS_A_STEP = 20  # of the definitions that are copied into a part left to llguidance
# llguidance follows 2,000 rules at once. Each key of each branch is one, and an object adds a few.
_MAX_OPEN_RULES, _RULES_AN_OBJECT = 1800, 4
_MAX_NESTING, _MAX_REPEATS = 16, 2**31 - 1  # of brackets in a Lark rule, and in its {n,m}
_TYPES = "object", "array", "string", "number", "boolean", "null"
_LEFT_WHOLE = {"const", "enum", "patternProperties"}
_HOLDERS = {"properties", "additionalProperties", "items", "prefixItems", "additionalItems"}
_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'  # no \u, which could spell a listed key


class UnwritableError(Exception):
    """The schema must be left to llguidance: it is too large, or no value fits a part of it."""


class UnsatisfiableError(UnwritableError):
    """No value fits a part of the schema."""


class Member(NamedTuple):
    rule: str  # a key with its value
    required: bool


def permutation(
    name: str,
    members: Sequence[Member],
    joint: str,
    extra: str | None = None,
    least: int = 0,
    required_first: bool = False,
) -> list[str]:
    """Rules for `name`: each member at most once, any number of `extra`, and `joint` between.

    The rules' parameter has a bit for each member that has been written, so their size is linear.
    If there are too few bits, the last members keep their order among themselves, and the high bits
    say how many of those have been passed.

    With `required_first`, no `extra` comes before all the required members have.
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
        condition = _if("and", complete) if required_first else ""
        steps, unfinished = [*steps, f"{extra} {name}_rest::_{condition}"], []
    ending = '""' + _if("and", complete)
    return [
        *rules,
        f"{name}: {name}_next::0" + ("" if complete else ' | ""'),
        f"{name}_next::_ : {' | '.join(steps)}",
        f"{name}_rest::_ : {ending} | {joint} {name}_next::_{_if('or', unfinished)}",
    ]


class Budget:
    """Bounds the work for all the schemas of one request."""

    def __init__(self) -> None:
        self._left, self._reserved = _MAX_STEPS, 0

    def next_schema(self) -> None:
        """Each may use half of what is left, so that a huge one leaves room for the others."""
        self._reserved = self._left // 2

    def spend(self, steps: int) -> None:
        if self._left - steps < self._reserved:
            raise UnwritableError
        self._left -= steps


class AnyOrder:
    """Writes the rules for one schema, which llguidance has accepted."""

    def __init__(
        self, root: Json, prefix: str, leaf: Callable[[Json], str], budget: Budget
    ) -> None:
        """`leaf` names a grammar for a schema that is left to llguidance."""
        budget.next_schema()
        budget.spend(1)
        root = subschemas.with_pointers(root)
        self._root = subschemas.standalone(root, root)
        self._prefix, self._leaf, self._budget = prefix, leaf, budget
        self._names: dict[str, str] = {}  # by schema
        self._leaves: dict[str, str] = {}
        self._pending: list[tuple[str, Json]] = []
        self._inside: dict[str, list[str]] = {}  # the rules that each rule names
        self._widths: dict[str, int] = {}  # how many rules are open at an object's start
        self._rivals: set[str] = set()  # branches of one anyOf that all have rules of their own
        self._named: list[str] = []
        self.rules: list[str] = []
        self.start = self._value(self._root)
        while self._pending:
            name, node = self._pending.pop()
            self._named = self._inside[name] = []
            choices = self._expand(name, node)
            self.rules.append(f"{name}: {choices}")
        if self._most_open_rules() > _MAX_OPEN_RULES:
            raise UnwritableError

    def _most_open_rules(self) -> int:
        """An upper bound. Until a key tells branches apart, the parser follows all of them."""
        reached, pending = set(self._rivals), list(self._rivals)
        while pending:
            pending += (new := set(self._inside[pending.pop()]) - reached)
            reached |= new
        return sum(self._widths.get(name, 0) for name in reached)

    def _value(self, node: Json | bool) -> str:
        self._budget.spend(1)
        if node is False:
            raise UnsatisfiableError
        if node is True:
            return self._whole({})
        if not schemas.may_list_keys(target := schemas.resolved(node, self._root)):
            return self._whole(target)
        if (key := json.dumps(node)) not in self._names:
            self._names[key] = f"{self._prefix}_{len(self._names)}"
            self._pending.append((self._names[key], node))
        self._named.append(self._names[key])
        return self._names[key]

    def _optional(self, node: Json | bool) -> str | None:
        """A value that an answer can do without. None if nothing fits it."""
        try:
            return self._value(node)
        except UnsatisfiableError:
            return None

    def _whole(self, node: Json) -> str:
        if (key := json.dumps(node)) not in self._leaves:
            schema = subschemas.standalone(node, self._root)
            self._budget.spend(len(json.dumps(schema.get("$defs"))) // _CHARACTERS_A_STEP)
            self._leaves[key] = self._leaf(schema)
        return self._leaves[key]

    def _expand(self, name: str, node: Json) -> str:
        if node.keys() & _LEFT_WHOLE:
            return self._whole(node)
        if node.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            branches = schemas.branches(node, self._root)
            choices = [*filter(None, map(self._optional, branches))]
            if len(self._named) > 1:
                self._rivals.update(self._named)
            return " | ".join(choices) or self._whole(node)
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
            Member(f'{keys[key]} ": " {value}', key in required)
            for key, own in listed.items()
            if (value := self._value(own) if key in required else self._optional(own))
        ]
        self._widths[name] = min(len(members), _BITS) + _RULES_AN_OBJECT
        extra = None
        if other := self._optional(others):
            unlisted = "".join(f" & ~{key}" for key in keys.values())
            self.rules.append(f"{name.upper()}_KEY: {_KEY}{unlisted}")
            extra = f'{name.upper()}_KEY ": " {other}'
        least, most = node.get("minProperties", 0), node.get("maxProperties")
        rule = f"{name}_members"
        if not members and extra:
            return f'"{{" {_listing([], extra, least, most)} "}}"'
        if most is None and least <= (len(members) if len(members) <= _BITS else 0):
            # A model that does not know the keys would invent more for ever, unable to close.
            required_first = "additionalProperties" not in node
            self.rules += permutation(rule, members, '", "', extra, least, required_first)
            return f'"{{" {rule} "}}"'
        if not (members and all(member.required for member in members)):
            return self._whole(node | {"type": "object"})
        self.rules += permutation(rule, members, '", "')
        later = len(members) - 1  # the members count as one item
        most = None if most is None else most - later
        return f'"{{" {_listing([rule], extra, max(1, least - later), most)} "}}"'

    def _array(self, node: Json) -> str:
        first, others = node.get("prefixItems", []), node.get("items", True)
        if isinstance(others, list):  # a tuple, as drafts before 2020 write it
            first, others = others, node.get("additionalItems", True)
        least, most = node.get("minItems", 0), node.get("maxItems")
        items = _listing([*map(self._value, first)], self._optional(others), least, most)
        return f'"[" {items} "]"'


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
