"""Builds pieces of llguidance's Lark syntax: string literals, and lists of members in any order.

A parametric rule, `name::_`, carries a 64-bit number. An alternative can change it, as with
`set_bit`, and can depend on it through a `%if` condition.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

PARAMETER_BITS = 63  # that a rule may use of its parameter


class Member(NamedTuple):
    """One key of a JSON object, or one parameter of an XML tool call."""

    rule: str  # the Lark expression of the key with its value
    required: bool


def permutation(
    name: str,
    members: Sequence[Member],
    separator: str,
    extra: str | None = None,
    least: int = 0,
    required_first: bool = False,
) -> list[str]:
    """Returns the rules of `name`: the members in any order, with `separator` between them.

    Each member comes at most once, a required one exactly once, and at least `least` come in all.
    `extra` may come any number of times; with `required_first`, only after the required members.

    The rules' parameter has a bit for each member that has been written, so their size is linear.
    If there are too few bits, the last members keep their order among themselves, and the high bits
    say how many of those have been passed.
    """
    if not (members or extra):
        return [f'{name}: ""']
    # So many members have a bit of their own.
    free = len(members)
    if free > PARAMETER_BITS:
        free = PARAMETER_BITS - len(members).bit_length()
    # The alternatives for the next member; the conditions that must all hold for the list to end;
    # those of which one must hold for it to go on; and the rules of the ordered members.
    steps, complete, unfinished, rules = [], [], [], []
    for bit, member in enumerate(members[:free]):
        steps.append(f"{member.rule} {name}_rest::set_bit({bit}) %if bit_clear({bit})")
        complete += [f"bit_set({bit})"] if member.required else []
    if free:
        unfinished.append(f"bit_count_lt([0:{free}], {free})")
    if ordered := members[free:]:
        passed, needed = f"[{free}:{PARAMETER_BITS}]", 0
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
        f"{name}_rest::_ : {ending} | {separator} {name}_next::_{_if('or', unfinished)}",
    ]


def _if(operator: str, conditions: Sequence[str]) -> str:
    """Returns a `%if` clause of the conditions, or nothing if there are none."""
    return f" %if {_joined(operator, conditions)}" if conditions else ""


def _joined(operator: str, conditions: Sequence[str]) -> str:
    """Joins conditions in a balanced tree: `and` and `or` take two, and cannot nest deeply."""
    if half := len(conditions) // 2:
        halves = (_joined(operator, part) for part in (conditions[:half], conditions[half:]))
        return f"{operator}({', '.join(halves)})"
    return conditions[0]


def literal(text: str) -> str:
    """Quotes text for Lark: as JSON does, but with DEL escaped. An empty text gives nothing."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""
