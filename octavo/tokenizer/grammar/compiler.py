"""Writes the llguidance grammar of an answer: a thought, then its shape or its tool calls."""

import contextlib
import json
import re
from dataclasses import replace
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from octavo.errors import RequestError, one_line
from octavo.tokenizer.chat_formats import (
    END_PARAMETER,
    END_THINK,
    PARAMETER,
    PYTHON_TAG,
    THINK,
    CallFormat,
)
from octavo.tokenizer.grammar import bare_values, schemas, subschemas, xml_parameters
from octavo.tokenizer.grammar.any_order import (
    AnyOrder,
    Budget,
    Member,
    UnsatisfiableError,
    UnwritableError,
    literal,
    permutation,
)
from octavo.tokenizer.tool_parser import Spelling, Syntax, Thought
from octavo.tokenizer.types import Json, StructuredOutput, Tools

_NO_PARAMETERS = {"type": "object", "properties": {}}
# What the XML format cannot hold a call's parameters to, as a whole.
_BEYOND_XML = {"anyOf", "oneOf", "allOf", "$ref", "const", "enum", "patternProperties"}
_BEYOND_XML |= {"minProperties", "maxProperties"}
_ANY_OBJECT = {"type": "object"}
_TAIL_CHARACTERS = 24  # enough for the first token of any prose
_STEPS_A_CHECK = 5  # of the budget, to compile a small schema
_LIMITS = LLParserLimits(verbose_errors=False)


class GrammarJob(NamedTuple):
    shape: StructuredOutput | None
    tools: Tools | None
    calls: CallFormat
    thought: Thought

    @property
    def field(self) -> str:
        return self.shape.field if self.shape else "tools"


def write_grammar(job: GrammarJob) -> tuple[str, Syntax]:
    """Also compiles it, which may take any time."""
    shape, tools, calls, thought = job
    if not tools and thought == "none" and shape and shape.kind != "json":
        return _checked([_shaped(shape)], job.field), Syntax()
    if tools and shape and not tools.required:
        # Text of a given shape may hold a trigger, or begin as Llama's untagged call does.
        tagged = tuple(trigger for trigger in calls.triggers if trigger.startswith(PYTHON_TAG))
        calls = replace(calls, triggers=tagged or calls.triggers, anywhere=False)
    writer = _Writer(calls)
    writer.start(shape, tools, thought)
    syntax = Syntax(thought, calls if tools else None, writer.spellings)
    if writer.any_order:
        grammar = json.dumps({"grammars": writer.grammars(any_order=True)})
        # Only a matcher meets all of llguidance's limits on size.
        if not LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=_LIMITS).is_error():
            return grammar, syntax
    return _checked(writer.grammars(any_order=False), job.field), syntax


def _checked(grammars: list[Json], field: str) -> str:
    if fault := _fault(*grammars):
        raise RequestError(f"{field}: {fault}", field, "invalid_grammar")
    return json.dumps({"grammars": grammars})


class _Writer:
    def __init__(self, calls: CallFormat) -> None:
        self._format, self._budget = calls, Budget()
        self.rules = ["ANY: /(?s:.*)/", r"GAP: /[ \n]{1,2}/"]
        self._parts: dict[str, Json] = {}  # grammars that the rules name, by their text
        # The rules of each JSON value, by its name: with its keys in the schema's order, or in any.
        self._ordered: dict[str, str] = {}
        self.any_order: dict[str, str] = {}
        self.spellings: dict[tuple[str, str | None], Spelling] = {}

    def grammars(self, any_order: bool) -> list[Json]:
        values = self._ordered | self.any_order if any_order else self._ordered
        lark = "\n".join([*self.rules, *values.values()])
        used = set(re.findall(r"@(part\d+)", lark))
        return [{"lark_grammar": lark}, *(p for p in self._parts.values() if p["name"] in used)]

    def start(self, shape: StructuredOutput | None, tools: Tools | None, thought: Thought) -> None:
        self.rules.append(f"TRIGGER: {' | '.join(map(literal, self._format.triggers))}")
        self.rules.append(f"thought[lazy]: ANY {literal(END_THINK)}")
        if tools:
            self._calls(tools)
        if tools and not tools.required and not shape:
            self.rules.append(rf"THINK: /\s*/ {literal(THINK)}")
            after = self._free("after", [])
            first = self._free("first", ["THINK"]) if thought == "optional" else after
            think, after = "THINK", f"thought {after}"
        else:
            choices = ["TRIGGER calls"] if tools else []
            if shape and not (tools and tools.required):
                choices.append(self._shape(shape))
            first = f"({' | '.join(choices)})"
            think, after = literal(THINK), f"thought GAP? {first}"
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
            f"{literal(function['name'] + form.after_name)} {self._arguments(function, tools)}"
            for function in functions
            if tools.names is None or function["name"] in tools.names
        ]
        self.rules.append(f"call: ({' | '.join(choices)}) {literal(form.after_arguments)}")
        lead = literal(form.lead)
        if not tools.parallel:
            self.rules.append(f"calls: {lead} call {literal(form.end)} GAP?")
        elif form.end:
            more = f"({literal(form.joint or '')} call)*"
            self.rules.append(f"calls: {lead} call {more} {literal(form.end)} GAP?")
        else:
            # A model that turns to prose is done calling. With prose masked, the likeliest token
            # left would often open the same call again. So it may begin, and the parser drops it.
            marks = " | ".join(map(literal, [form.before_name, *form.triggers]))
            opening = f"TRIGGER {lead}"
            if form.joint:
                opening += f" | {literal(form.joint.lstrip('; '))}"
            self.rules.append(rf"NEXT: /[\s;]{{0,8}}/ ({opening})")
            self.rules.append(f"TAIL: /(?s:.{{1,{_TAIL_CHARACTERS}}})/ & ~(ANY ({marks}) ANY)")
            self.rules.append(f"calls: {lead} call (NEXT call)* TAIL?")

    def _shape(self, shape: StructuredOutput) -> str:
        if shape.kind != "json":
            return self._part(_shaped(shape))
        schema = schemas.narrowed(shape.source)
        if shape.lenient:
            schema = schemas.without_patterns(schema, _is_unusable)
        if fault := _fault(schemas.as_grammar(schema, shape.lenient)):
            raise RequestError(f"{shape.field}: {fault}", shape.field, "invalid_grammar")
        return self._json(schema, shape.lenient, shape.strict)

    def _arguments(self, function: Json, tools: Tools) -> str:
        name, strict = function["name"], bool(function.get("strict"))
        promised = tools.required or strict
        schema = (function.get("parameters") or _NO_PARAMETERS) | {"type": "object"}
        if schema.get("properties") == {} and not schema.get("required"):
            schema = {"additionalProperties": False} | schema
        schema = schemas.narrowed(schema)
        if not strict:
            schema = schemas.without_patterns(schema, _is_unusable)
        fault = _fault(schemas.as_grammar(schema, not strict))
        if fault and not promised:  # one tool server's mistake must not end an agent's every turn
            schema, fault = _ANY_OBJECT, ""
        whole = schemas.resolved(schema, schema)
        if self._format.xml and promised and (keys := sorted(whole.keys() & _BEYOND_XML)):
            fault = fault or f"this model's format of calls cannot follow {keys[0]} at the top"
        if fault:
            message = f"tools: the parameters of {name} cannot be used: {fault}"
            raise RequestError(message, "tools", "invalid_grammar")
        if self._format.xml:
            return self._xml(name, subschemas.with_pointers(schema), strict)
        return self._json(schema, not strict, strict)

    def _json(self, schema: Json, lenient: bool, ordered: bool) -> str:
        def leaf(node: Json) -> str:
            grammar = schemas.as_grammar(node, lenient)
            if json.dumps(grammar) not in self._parts:
                self._budget.spend(_STEPS_A_CHECK)
                # An optional key may have a schema that nothing fits, but no whole grammar may.
                if fault := _fault(grammar):
                    raise UnsatisfiableError if "Unsatisfiable" in fault else UnwritableError
            return self._part(grammar)

        name = f"json{len(self._ordered)}"
        if not ordered and schemas.may_list_keys(schema):
            with contextlib.suppress(UnwritableError):
                written = AnyOrder(schema, name, leaf, self._budget)
                self.any_order[name] = "\n".join([f"{name}: {written.start}", *written.rules])
        self._ordered[name] = f"{name}: {self._part(schemas.as_grammar(schema, lenient))}"
        return name

    def _xml(self, tool: str, root: Json, strict: bool) -> str:
        def is_usable(node: Json) -> bool:
            return not _fault(schemas.as_grammar(subschemas.standalone(node, root), not strict))

        def value(key: str | None, node: Json | bool) -> str:
            node = node if isinstance(node, dict) else {"type": "string"}
            spelling, strings = bare_values.spelling_of(node, root)
            self.spellings[tool, key] = spelling
            if spelling != "json":
                return rf'{self._text(strings, nullable=spelling == "nullable")} "\n"'
            part = self._json(subschemas.standalone(node, root), not strict, strict)
            return rf'{part} {literal(END_PARAMETER)} "\n"'

        listed, required, others = xml_parameters.parameters_of(root, is_usable)
        listed = listed | {key: others for key in required if key not in listed}
        heads = {key: literal(f"{PARAMETER}{key}>\n") for key in listed}
        parameters = [
            Member(f"{heads[key]} {value(key, node)}", key in required)
            for key, node in listed.items()
            if bare_values.is_possible(node) and ">\n" not in key
        ]
        name, extra = f"parameters{len(self.rules)}", None
        if others is not False:
            head = rf'({literal(PARAMETER)} /[^<>\n]{{1,64}}/ ">\n")'
            self.rules.append(f"{name.upper()}_HEAD: {' & ~'.join([head, *heads.values()])}")
            extra = f"{name.upper()}_HEAD {value(None, others)}"
        if strict:
            rules = [f"({rule}){'' if needed else '?'}" for rule, needed in parameters]
            return " ".join([*rules, f"({extra})*"] if extra else rules)
        self.rules += permutation(name, parameters, "", extra)
        return name

    def _text(self, strings: list[Json], nullable: bool) -> str:
        """A bare string that fits one of the schemas, and the tag that ends it."""
        name, end = f"value{len(self.rules)}", literal(END_PARAMETER)
        choices = ['"null"'] if nullable else []
        for conditions in map(bare_values.conditions_on, strings):
            every = [*conditions, f"~(ANY {end} ANY)"] if conditions else ["ANY"]
            choices.append(" & ".join(f"({each})" for each in every))
        self.rules.append(f"{name.upper()}: {' | '.join(choices)}")
        self.rules.append(f"{name}[lazy]: {name.upper()} {end}")
        return name

    def _part(self, grammar: Json) -> str:
        named = grammar | {"name": f"part{len(self._parts)}"}
        return f"@{self._parts.setdefault(json.dumps(grammar), named)['name']}"


def _is_unusable(pattern: str) -> bool:
    """Whether llguidance refuses a schema's pattern, as it does one with a look-around."""
    return bool(_fault(schemas.as_grammar({"type": "string", "pattern": pattern}, False)))


def _shaped(shape: StructuredOutput) -> Json:
    match shape.kind:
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
