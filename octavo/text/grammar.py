"""Writes the llguidance grammar of an answer: a thought, then its shape or its tool calls."""

import functools
import json
from dataclasses import replace
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from octavo.errors import RequestError, one_line
from octavo.text import schemas
from octavo.text.call_formats import (
    END_PARAMETER,
    END_THINK,
    PARAMETER,
    PYTHON_TAG,
    THINK,
    CallFormat,
)
from octavo.text.parser import Spelling, Syntax, Thought
from octavo.text.prompts import Json, Shape, Tools

_NO_PARAMETERS = {"type": "object", "properties": {}}


def write_grammar(
    shape: Shape | None, tools: Tools | None, calls: CallFormat, thought: Thought
) -> tuple[str, Syntax]:
    if not tools and thought == "none" and shape:
        return json.dumps({"grammars": [_shaped(shape)]}), Syntax()
    if tools and shape and not tools.required:
        # Text of a given shape may hold a trigger, or begin as Llama's untagged call does.
        tagged = tuple(trigger for trigger in calls.triggers if trigger.startswith(PYTHON_TAG))
        calls = replace(calls, triggers=tagged or calls.triggers, anywhere=False)
    writer = _Writer(calls)
    writer.start(shape, tools, thought)
    grammars = [{"lark_grammar": "\n".join(writer.rules)}, *writer.parts]
    return json.dumps({"grammars": grammars}), Syntax(
        thought, calls if tools else None, writer.spellings
    )


class _Writer:
    def __init__(self, calls: CallFormat) -> None:
        self._format = calls
        self.rules = ["ANY: /(?s:.*)/", r"GAP: /[ \n]{1,2}/"]
        self.parts: list[Json] = []  # grammars that the rules name
        self.spellings: dict[tuple[str, str], Spelling] = {}

    def start(self, shape: Shape | None, tools: Tools | None, thought: Thought) -> None:
        self.rules.append(f"TRIGGER: {' | '.join(map(_literal, self._format.triggers))}")
        self.rules.append(f"thought[lazy]: ANY {_literal(END_THINK)}")
        if tools:
            self._calls(tools)
        if tools and not tools.required and not shape:
            self.rules.append(rf"THINK: /\s*/ {_literal(THINK)}")
            after = self._free("after", [])
            first = self._free("first", ["THINK"]) if thought == "optional" else after
            think, after = "THINK", f"thought {after}"
        else:
            choices = ["TRIGGER calls"] if tools else []
            choices += (
                [self._part(_shaped(shape))] if shape and not (tools and tools.required) else []
            )
            first = f"({' | '.join(choices)})"
            think, after = _literal(THINK), f"thought GAP? {first}"
        starts = {"none": first, "open": after, "optional": f"{first} | {think} {after}"}
        self.rules.append(f"start: {starts[thought]}")

    def _free(self, name: str, openings: list[str]) -> str:
        """Any text that begins with none of `openings`, and perhaps calls."""
        text, before = name.upper(), "ANY" if self._format.anywhere else r"/\s*/"
        self.rules.append(f"{text}_ANY: ANY" + "".join(f" & ~({o} ANY)" for o in openings))
        self.rules.append(f"{text}_CALL: ({before} TRIGGER) & {text}_ANY")
        self.rules.append(f"{name}_call[lazy]: {text}_CALL")
        return f"({text}_ANY? | {name}_call calls)"

    def _calls(self, tools: Tools) -> None:
        """What follows the first trigger."""
        form, functions = self._format, [spec["function"] for spec in tools.specs]
        choices = [
            f"{_literal(function['name'] + form.after_name)} {self._arguments(function, tools)}"
            for function in functions
            if tools.names is None or function["name"] in tools.names
        ]
        self.rules.append(f"call: ({' | '.join(choices)}) {_literal(form.after_arguments)}")
        joint = _literal(form.joint) if form.joint else f"GAP? TRIGGER {_literal(form.lead)}"
        more = f"({joint} call)*" if tools.parallel else ""
        self.rules.append(f"calls: {_literal(form.lead)} call {more} {_literal(form.end)} GAP?")

    def _arguments(self, function: Json, tools: Tools) -> str:
        name, lenient = function["name"], not function.get("strict")
        schema = (function.get("parameters") or _NO_PARAMETERS) | {"type": "object"}
        if fault := _fault(json.dumps(schemas.prepared(schema, lenient))):
            # Tool servers write look-aheads, and nobody has asked that these be enforced.
            if lenient and not tools.required:
                schema = schemas.without_patterns(schema)
                fault = _fault(json.dumps(schemas.prepared(schema, lenient)))
            if fault:
                message = f"tools: the parameters of {name} cannot be used: {fault}"
                raise RequestError(message, "tools", "invalid_grammar")
        if self._format.xml:
            return self._xml(name, schema, lenient)
        return self._part({"json_schema": schemas.prepared(schema, lenient)})

    def _xml(self, tool: str, root: Json, lenient: bool) -> str:
        schema, opening = schemas.resolved(root, root), _literal(PARAMETER)
        if not isinstance(schema, dict) or "properties" not in schema:
            return rf'({opening} /[^<>\n]{{1,64}}/ ">\n" {self._text({})} "\n")*'
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        required, parameters = schema.get("required", []), []
        for key, node in (dict.fromkeys(required, True) | schema["properties"]).items():
            if node is False or ">\n" in key:
                continue
            spelling, string = _spelling({"type": "string"} if node is True else node, root)
            self.spellings[tool, key] = spelling
            if spelling == "json":
                part = {"json_schema": schemas.prepared(node | definitions, lenient)}
                value = f"{self._part(part)} {_literal(END_PARAMETER)}"
            else:
                value = self._text(string, nullable=spelling == "nullable")
            head = _literal(f"{PARAMETER}{key}>\n")
            parameters.append((key, rf'({head} {value} "\n"){"" if key in required else "?"}'))
        order = {key: place for place, key in enumerate(schema["properties"])}
        return " ".join(rule for _, rule in sorted(parameters, key=lambda p: order.get(p[0], -1)))

    def _text(self, string: Json, nullable: bool = False) -> str:
        """A bare string and the tag that ends it."""
        name, end = f"value{len(self.rules)}", _literal(END_PARAMETER)
        conditions = []
        if values := [string["const"]] if "const" in string else string.get("enum"):
            conditions.append(" | ".join(json.dumps(v) for v in values if isinstance(v, str)))
        if pattern := string.get("pattern"):
            inner = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
            before, after = "ANY" * (pattern[0] != "^"), "ANY" * (pattern[-1] != "$")
            conditions.append(f"{before} /(?:{inner})/ {after}")
        if string.keys() & {"minLength", "maxLength"}:
            conditions.append(
                f"/(?s:.{{{string.get('minLength', 0)},{string.get('maxLength', '')}}})/"
            )
        body = "ANY"
        if conditions:
            body = " & ".join(f"({each})" for each in [*conditions, f"~(ANY {end} ANY)"])
        self.rules.append(f"{name.upper()}: {body}" + ' | "null"' * nullable)
        self.rules.append(f"{name}[lazy]: {name.upper()} {end}")
        return name

    def _part(self, grammar: Json) -> str:
        self.parts.append(grammar | {"name": f"part{len(self.parts)}"})
        return f"@part{len(self.parts) - 1}"


def _spelling(node: Json, root: Json) -> tuple[Spelling, Json]:
    """With the schema of the string, if the value is one."""
    branches = [schemas.resolved(branch, root) for branch in node.get("anyOf", [node])]
    kinds = [_kinds(branch) for branch in branches]
    strings = [branch for branch, own in zip(branches, kinds, strict=True) if "string" in own]
    every = set().union(*kinds)
    if len(strings) != 1 or every - {"string", "null"}:
        return "json", {}
    return "nullable" if "null" in every else "text", strings[0]


def _kinds(node: Any) -> set[str]:
    if not isinstance(node, dict):
        return {"other"}
    if values := [node["const"]] if "const" in node else node.get("enum"):
        return {{str: "string", type(None): "null"}.get(type(v), "other") for v in values}
    kind = node.get("type", "other")
    return set(kind) if isinstance(kind, list) else {kind}


def _shaped(shape: Shape) -> Json:
    match shape.kind:
        case "json":
            return {"json_schema": schemas.prepared(shape.source, shape.lenient)}
        case "regex":
            return {"lark_grammar": f"start: /(?:{regex_to_lark(shape.source, 'dw')})/"}
        case "choice":
            choices = (json.dumps(choice, ensure_ascii=False) for choice in shape.source)
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(choices)}"}
    try:
        return {"lark_grammar": any_to_lark(shape.source)}
    except Exception as error:  # llguidance's converter raises plain Exception
        message = f"{shape.field} is neither GBNF nor Lark: {one_line(error)[:500]}"
        raise RequestError(message, shape.field, "invalid_grammar") from error


@functools.lru_cache(128)
def _fault(schema: str) -> str:
    fault = LLMatcher.validate_grammar(f'{{"grammars": [{{"json_schema": {schema}}}]}}')
    return fault and one_line(fault)[:500]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
