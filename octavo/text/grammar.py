"""Writes the llguidance grammar of an answer: a thought, then its shape or its tool calls."""

import json
from dataclasses import replace
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from octavo.errors import RequestError, one_line
from octavo.text import bare_values, schemas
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
# What the XML format cannot hold a call's parameters to, as a whole.
_BEYOND_XML = {"anyOf", "oneOf", "allOf", "$ref", "const", "enum", "patternProperties"}
_BEYOND_XML |= {"minProperties", "maxProperties"}
_LIMITS = LLParserLimits(verbose_errors=False)


class GrammarJob(NamedTuple):
    shape: Shape | None
    tools: Tools | None
    calls: CallFormat
    thought: Thought

    @property
    def field(self) -> str:
        return self.shape.field if self.shape else "tools"


def write_grammar(job: GrammarJob) -> tuple[str, Syntax]:
    """Also compiles it, which may take any time."""
    grammars, syntax = _assemble(*job)
    if fault := _fault(*grammars):
        raise RequestError(f"{job.field}: {fault}", job.field, "invalid_grammar")
    return json.dumps({"grammars": grammars}), syntax


def _assemble(
    shape: Shape | None, tools: Tools | None, calls: CallFormat, thought: Thought
) -> tuple[list[Json], Syntax]:
    if not tools and thought == "none" and shape:
        return [_shaped(shape)], Syntax()
    if tools and shape and not tools.required:
        # Text of a given shape may hold a trigger, or begin as Llama's untagged call does.
        tagged = tuple(trigger for trigger in calls.triggers if trigger.startswith(PYTHON_TAG))
        calls = replace(calls, triggers=tagged or calls.triggers, anywhere=False)
    writer = _Writer(calls)
    writer.start(shape, tools, thought)
    grammars = [{"lark_grammar": "\n".join(writer.rules)}, *writer.parts]
    return grammars, Syntax(thought, calls if tools else None, writer.spellings)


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
        promised = tools.required or not lenient
        schema = (function.get("parameters") or _NO_PARAMETERS) | {"type": "object"}
        if schema.get("properties") == {} and not schema.get("required"):
            schema = {"additionalProperties": False} | schema
        fault = _fault(_json(schema, lenient))
        if fault and not promised:  # tool servers write look-aheads
            schema = schemas.without_patterns(schema)
            fault = _fault(_json(schema, lenient))
        whole = schemas.resolved(schema, schema)
        if self._format.xml and promised and (keys := sorted(whole.keys() & _BEYOND_XML)):
            fault = fault or f"this model's format of calls cannot follow {keys[0]} at the top"
        if fault:
            message = f"tools: the parameters of {name} cannot be used: {fault}"
            raise RequestError(message, "tools", "invalid_grammar")
        if self._format.xml:
            return self._xml(name, whole, schema, lenient)
        return self._part(_json(schema, lenient))

    def _xml(self, tool: str, schema: Json, root: Json, lenient: bool) -> str:
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        listed = schema.get("properties", {})
        if not (listed or required) and others in (True, {}, {"type": "string"}):
            return rf'({_literal(PARAMETER)} /[^<>\n]{{1,64}}/ ">\n" {self._text({})} "\n")*'
        parameters = []
        for key, node in (listed | {key: others for key in required if key not in listed}).items():
            if node is False or ">\n" in key:
                continue
            node = {"type": "string"} if node is True else node
            spelling, string = bare_values.spelling_of(node, root)
            self.spellings[tool, key] = spelling
            if spelling == "json":
                part = self._part(_json(schemas.standalone(node, root), lenient))
                value = f"{part} {_literal(END_PARAMETER)}"
            else:
                value = self._text(string, nullable=spelling == "nullable")
            head = _literal(f"{PARAMETER}{key}>\n")
            parameters.append(rf'({head} {value} "\n"){"" if key in required else "?"}')
        return " ".join(parameters)

    def _text(self, string: Json, nullable: bool = False) -> str:
        """A bare string and the tag that ends it."""
        name, end, body = f"value{len(self.rules)}", _literal(END_PARAMETER), "ANY"
        if conditions := bare_values.conditions_on(string):
            body = " & ".join(f"({each})" for each in [*conditions, f"~(ANY {end} ANY)"])
        self.rules.append(f"{name.upper()}: {body}" + ' | "null"' * nullable)
        self.rules.append(f"{name}[lazy]: {name.upper()} {end}")
        return name

    def _part(self, grammar: Json) -> str:
        self.parts.append(grammar | {"name": f"part{len(self.parts)}"})
        return f"@part{len(self.parts) - 1}"


def _json(schema: Json, lenient: bool) -> Json:
    return {"json_schema": schemas.prepared(schema, lenient)}


def _shaped(shape: Shape) -> Json:
    match shape.kind:
        case "json":
            return _json(shape.source, shape.lenient)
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


def _fault(*grammars: Json) -> str:
    fault = LLMatcher.validate_grammar(json.dumps({"grammars": grammars}), limits=_LIMITS)
    return fault and one_line(fault.partition("<backtrace")[0])[:500]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
