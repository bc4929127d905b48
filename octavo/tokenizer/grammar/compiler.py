"""Compiles the grammar of an answer, for structured output (guided decoding) and tool calls.

The grammar allows reasoning first, and then the structured output, tool calls or free text. It is
written in llguidance's dialect of Lark, where an upper-case name is a terminal (a regex, which `&`
intersects and `~` negates), a `[lazy]` rule ends at its first match, and `@name` refers to a
subgrammar such as a JSON schema. Every mark comes from `chat_formats`, as the parsers' marks do.
"""

import contextlib
import json
import re
from dataclasses import replace
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from octavo.errors import RequestError, one_line
from octavo.tokenizer.chat_formats import Channels, LiteralArguments, ToolCallFormat, XmlArguments
from octavo.tokenizer.grammar import key_order, schemas, subschemas, xml_parameters
from octavo.tokenizer.grammar.lark_rules import Member, literal, permutation
from octavo.tokenizer.grammar.literal_rules import LiteralRules
from octavo.tokenizer.types import Json, OutputSyntax, StructuredOutput, Tools, ValueEncoding

_NO_PARAMETERS = {"type": "object", "properties": {}}
_ANY_OBJECT, _ANY_NUMBER = {"type": "object"}, {"type": "number"}
# Keywords that XML calls cannot enforce when they stand at the top of a tool's schema.
_BEYOND_XML = {*schemas.COMBINATORS, *key_order.LEAF_KEYWORDS, "minProperties", "maxProperties"}
_TAIL_CHARACTERS = 24  # of prose after the last call: enough for the first token of any
_STEPS_PER_CHECK = 5  # of the `key_order.Budget`, for compiling a small schema
_LIMITS = LLParserLimits(verbose_errors=False)


class GrammarJob(NamedTuple):
    """Everything that decides an answer's grammar. It has structured output, tools or both."""

    structured_output: StructuredOutput | None
    tools: Tools | None
    tool_call_format: ToolCallFormat
    syntax: OutputSyntax  # of the reasoning; `compile_grammar` adds that of the tool calls

    @property
    def field(self) -> str:
        """The request's field to name in an error."""
        return self.structured_output.field if self.structured_output else "tools"


def compile_grammar(job: GrammarJob) -> tuple[str, OutputSyntax]:
    """Returns the grammar in llguidance's JSON form, and the syntax for the answer's parser.

    llguidance compiles the grammar here once, so that a bad one is a `RequestError` before any
    generator sees it. That may take any amount of time: call this through `GrammarWorkers`.
    """
    output, tools, form, syntax = job
    if not tools and syntax.reasoning == "none" and output and output.kind != "json":
        return _validated([_non_json_grammar(output)], job.field), syntax
    if tools and output and not tools.required and not syntax.reasoning_format.channels:
        # Structured output may contain a trigger, or begin as a call without a tag does (Llama's
        # is plain JSON). So a call must begin the answer, with a tag if the format has one.
        tagged = tuple(each for each in form.triggers if each.startswith(form.special_tokens))
        form = form._replace(triggers=tagged or form.triggers, after_text=False)
    builder = _GrammarBuilder(form)
    builder.add_start_rule(job)
    if tools:
        syntax = replace(syntax, tool_call_format=form, value_encodings=builder.encodings)
    if builder.any_order:
        grammar = json.dumps({"grammars": builder.grammars(any_order=True)})
        # Validation misses some of llguidance's limits on size. Building a matcher meets them all.
        if not LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=_LIMITS).is_error():
            return grammar, syntax
    return _validated(builder.grammars(any_order=False), job.field), syntax


class _GrammarBuilder:
    """Collects the Lark rules and the subgrammars of one answer.

    A method that returns a string has added the rules that it needs, and returns the Lark
    expression that refers to them.
    """

    def __init__(self, form: ToolCallFormat) -> None:
        self._format, self._budget = form, key_order.Budget()
        self._rules = ["ANY: /(?s:.*)/", r"GAP: /[ \n]{1,2}/"]
        self._subgrammars: dict[str, Json] = {}  # by their JSON text, so that each comes once
        # The rules of each JSON value, by its name: with its keys in the schema's order, or in any.
        self._ordered: dict[str, str] = {}
        self.any_order: dict[str, str] = {}
        self.encodings: dict[str, dict[str | None, ValueEncoding]] = {}  # for the XML parser

    def grammars(self, any_order: bool) -> list[Json]:
        """Returns the Lark grammar, followed by the subgrammars that it refers to."""
        values = self._ordered | self.any_order if any_order else self._ordered
        lark = "\n".join([*self._rules, *values.values()])
        used = set(re.findall(r"@(part\d+)", lark))
        subgrammars = (each for each in self._subgrammars.values() if each["name"] in used)
        return [{"lark_grammar": lark}, *subgrammars]

    def add_start_rule(self, job: GrammarJob) -> None:
        """Adds the rules of the whole answer."""
        output, tools, mode = job.structured_output, job.tools, job.syntax.reasoning
        marks = job.syntax.reasoning_format
        opening, closing = literal(marks.start), literal(marks.end)
        self._rules.append(f"TRIGGER: {' | '.join(map(literal, self._format.triggers))}")
        self._rules.append(f"reasoning[lazy]: ANY {closing}")
        if tools:
            self._add_call_rules(tools)
        # `direct` is an answer without reasoning, and `reasoned` is what follows the opening mark.
        if marks.channels and mode != "none":
            direct = self._messages(job, marks.channels, closing)
            reasoned = f"reasoning {direct}"
        elif tools and not tools.required and not output:
            self._rules.append(rf"THINK: /\s*/ {opening}")
            after = self._text_or_calls("after", [])
            direct = self._text_or_calls("first", ["THINK"]) if mode == "optional" else after
            opening, reasoned = "THINK", f"reasoning {after}"
        else:
            choices = ["TRIGGER calls"] if tools else []
            if output and not (tools and tools.required):
                choices.append(self._structured_output(output))
            direct = f"({' | '.join(choices)})"
            reasoned = f"reasoning GAP? {direct}"
        starts = {"none": direct, "open": reasoned, "optional": f"{direct} | {opening} {reasoned}"}
        self._rules.append(f"start: {starts[mode]}")

    def _messages(self, job: GrammarJob, channels: Channels, closing: str) -> str:
        """Allows the messages that follow the reasoning, in a format with channels."""
        output, tools, final = job.structured_output, job.tools, literal(channels.final)
        choices = ["TRIGGER calls"] if tools else []
        if output and not (tools and tools.required):
            choices.append(f"{final} {self._structured_output(output)}")
        elif tools and not tools.required:
            self._rules.append(
                f"BODY: ANY & ~(ANY ({closing} | {literal(channels.header_start)}) ANY)"
            )
            self._rules.append(f"preamble[lazy]: BODY {closing}")
            choices.append(f"{final} BODY?")
            return f"({literal(channels.preamble)} preamble)? ({' | '.join(choices)})"
        return f"({' | '.join(choices)})"

    def _text_or_calls(self, name: str, excluded: list[str]) -> str:
        """Allows any text that begins with none of the `excluded` terminals, and calls after it."""
        text, before = name.upper(), "ANY" if self._format.after_text else r"/\s*/"
        self._rules.append(f"{text}_ANY: ANY" + "".join(f" & ~({each} ANY)" for each in excluded))
        self._rules.append(f"{text}_CALL: ({before} TRIGGER) & {text}_ANY")
        self._rules.append(f"{name}_call[lazy]: {text}_CALL")
        return f"({text}_ANY? | {name}_call calls)"

    def _add_call_rules(self, tools: Tools) -> None:
        """Adds the rule `calls`, which is all that follows the first trigger."""
        form, functions = self._format, [spec["function"] for spec in tools.specs]

        def head(name: str) -> str:
            return " | ".join(
                literal(name + end) for end in (form.after_name, *form.other_after_names)
            )

        choices = [
            f"({head(function['name'])}) {self._arguments(function, tools)}"
            for function in functions
            if tools.names is None or function["name"] in tools.names
        ]
        self._rules.append(f"call: ({' | '.join(choices)}) {literal(form.after_arguments)}")
        lead = literal(form.lead)
        if not (tools.parallel and form.parallel):
            self._rules.append(f"calls: {lead} call {literal(form.end)} GAP?")
        elif form.end:
            more = f"({literal(form.separator or '')} call)*"
            self._rules.append(f"calls: {lead} call {more} {literal(form.end)} GAP?")
        else:
            # A model that turns to prose is done calling. With prose masked, the likeliest token
            # left would often open the same call again. So a short tail of prose is allowed, and
            # the parser drops it.
            marks = " | ".join(map(literal, [form.before_name, *form.triggers]))
            opening = f"TRIGGER {lead}"
            if form.separator:  # NEXT allows any white space and semicolons before it
                opening += f" | {literal(form.separator.lstrip('; '))}"
            self._rules.append(rf"NEXT: /[\s;]{{0,8}}/ ({opening})")
            self._rules.append(f"TAIL: /(?s:.{{1,{_TAIL_CHARACTERS}}})/ & ~(ANY ({marks}) ANY)")
            self._rules.append(f"calls: {lead} call (NEXT call)* TAIL?")

    def _structured_output(self, output: StructuredOutput) -> str:
        if output.kind != "json":
            return self._subgrammar(_non_json_grammar(output))
        schema = _prepared(output.source, output.lenient)
        _validated([schemas.as_grammar(schema, output.lenient)], output.field)
        return self._json(schema, output.lenient, output.strict)

    def _arguments(self, function: Json, tools: Tools) -> str:
        """Allows the arguments that fit one tool's schema."""
        name, strict = function["name"], bool(function.get("strict"))
        must_enforce = tools.required or strict
        schema = (function.get("parameters") or _NO_PARAMETERS) | {"type": "object"}
        if schema.get("properties") == {} and not schema.get("required"):
            schema = {"additionalProperties": False} | schema
        schema = _prepared(schema, lenient=not strict)
        error = _error_in(schemas.as_grammar(schema, not strict))
        if error and not must_enforce:  # one tool server's mistake must not fail every turn
            schema, error = _ANY_OBJECT, ""
        beyond_xml = schemas.resolved(schema, schema).keys() & _BEYOND_XML
        if self._format.xml and must_enforce and beyond_xml and not error:
            error = f"this model's format of calls cannot follow {min(beyond_xml)} at the top"
        if error:
            raise _unusable_parameters(name, error)
        if self._format.xml:
            return self._xml(self._format.xml, name, subschemas.with_pointers(schema), strict)
        if self._format.literals:
            return self._literals(
                self._format.literals, name, subschemas.with_pointers(schema), strict
            )
        return self._json(schema, not strict, strict)

    def _literals(self, syntax: LiteralArguments, tool: str, root: Json, strict: bool) -> str:
        """Allows one tool's arguments as literals."""

        def number(node: Json) -> str:
            grammar = schemas.as_grammar(node, lenient=True)
            return self._subgrammar(
                schemas.as_grammar(_ANY_NUMBER, True) if _error_in(grammar) else grammar
            )

        found = LiteralRules(root, syntax, f"literal{len(self._rules)}", number, strict)
        if strict and found.ignored:
            error = f"this model's format of calls cannot follow {min(found.ignored)}"
            raise _unusable_parameters(tool, error)
        self._rules += found.rules
        return found.start

    def _json(self, schema: Json, lenient: bool, ordered: bool) -> str:
        """Allows a JSON value. Unless `ordered`, it also tries for rules with keys in any order."""

        def leaf(node: Json) -> str:
            grammar = schemas.as_grammar(node, lenient)
            if json.dumps(grammar) not in self._subgrammars:
                self._budget.spend(_STEPS_PER_CHECK)
                # An optional key may have a schema that nothing fits, but no subgrammar may.
                error = _error_in(grammar)
                if "Unsatisfiable" in error:
                    raise key_order.UnsatisfiableError
                if error:
                    raise key_order.UnsupportedError
            return self._subgrammar(grammar)

        name = f"json{len(self._ordered)}"
        if not ordered and schemas.may_list_keys(schema):
            with contextlib.suppress(key_order.UnsupportedError):
                free = key_order.AnyOrderRules(schema, name, leaf, self._budget)
                self.any_order[name] = "\n".join([f"{name}: {free.start}", *free.rules])
        self._ordered[name] = f"{name}: {self._subgrammar(schemas.as_grammar(schema, lenient))}"
        return name

    def _xml(self, xml: XmlArguments, tool: str, root: Json, strict: bool) -> str:
        """Allows one tool's arguments as tags, and notes for the parser how each is encoded."""

        def is_usable(node: Json) -> bool:
            return not _error_in(schemas.as_grammar(subschemas.standalone(node, root), not strict))

        def value(key: str | None, node: Json | bool) -> str:
            node = node if isinstance(node, dict) else {"type": "string"}
            encoding, strings = xml_parameters.encoding_of(node, root)
            self.encodings.setdefault(tool, {})[key] = encoding
            end, separator = literal(xml.after_value), literal(xml.separator)
            if encoding != "json":
                return f"{self._unquoted_string(strings, encoding == 'nullable', end)} {separator}"
            rule = self._json(subschemas.standalone(node, root), not strict, strict)
            return f"{rule} {end} {separator}"

        listed, required, others = xml_parameters.parameters_of(root, is_usable)
        listed = listed | {key: others for key in required if key not in listed}
        heads = {key: literal(xml.before_key + key + xml.after_key) for key in listed}
        parameters = [
            Member(f"{heads[key]} {value(key, node)}", key in required)
            for key, node in listed.items()
            if xml_parameters.is_satisfiable(node) and xml.after_key not in key
        ]
        name, extra = f"parameters{len(self._rules)}", None
        if others is not False:
            head = f"({literal(xml.before_key)} /{xml.key_pattern}/ {literal(xml.after_key)})"
            self._rules.append(f"{name.upper()}_HEAD: {' & ~'.join([head, *heads.values()])}")
            extra = f"{name.upper()}_HEAD {value(None, others)}"
        if strict:
            rules = [f"({rule}){'' if needed else '?'}" for rule, needed in parameters]
            return " ".join([*rules, f"({extra})*"] if extra else rules)
        self._rules += permutation(name, parameters, "", extra)
        return name

    def _unquoted_string(self, strings: list[Json], nullable: bool, end: str) -> str:
        """Allows a string without quotes that fits one of the schemas, and the tag after it."""
        name = f"value{len(self._rules)}"
        choices = ['"null"'] if nullable else []
        for conditions in map(xml_parameters.conditions_on, strings):
            every = [*conditions, f"~(ANY {end} ANY)"] if conditions else ["ANY"]
            choices.append(" & ".join(f"({each})" for each in every))
        self._rules.append(f"{name.upper()}: {' | '.join(choices)}")
        self._rules.append(f"{name}[lazy]: {name.upper()} {end}")
        return name

    def _subgrammar(self, grammar: Json) -> str:
        named = grammar | {"name": f"part{len(self._subgrammars)}"}
        return f"@{self._subgrammars.setdefault(json.dumps(grammar), named)['name']}"


def _unusable_parameters(tool: str, error: str) -> RequestError:
    message = f"tools: the parameters of {tool} cannot be used: {error}"
    return RequestError(message, "tools", "invalid_grammar")


def _non_json_grammar(output: StructuredOutput) -> Json:
    """Translates a regex, a list of choices, or GBNF or Lark text into a Lark grammar."""
    match output.kind:
        case "regex":
            return {"lark_grammar": f"start: /(?:{regex_to_lark(output.source, 'dw')})/"}
        case "choice":
            choices = (json.dumps(choice, ensure_ascii=False) for choice in output.source)
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(choices)}"}
    try:
        return {"lark_grammar": any_to_lark(output.source)}
    except Exception as error:  # llguidance's converter raises plain Exception
        message = f"{output.field} is neither GBNF nor Lark: {one_line(error)[:500]}"
        raise RequestError(message, output.field, "invalid_grammar") from error


def _prepared(schema: Json, lenient: bool) -> Json:
    """Narrows a client's schema. A lenient one also loses the patterns that llguidance refuses."""
    schema = schemas.narrowed(schema)
    return schemas.without_patterns(schema, _is_unsupported_pattern) if lenient else schema


def _is_unsupported_pattern(pattern: str) -> bool:
    """Tells whether llguidance refuses a schema's pattern, as it does one with a look-around."""
    return bool(_error_in(schemas.as_grammar({"type": "string", "pattern": pattern}, False)))


def _validated(grammars: list[Json], field: str) -> str:
    """Returns the grammars as JSON text. Raises `RequestError` if llguidance refuses them."""
    if error := _error_in(*grammars):
        raise RequestError(f"{field}: {error}", field, "invalid_grammar")
    return json.dumps({"grammars": grammars})


def _error_in(*grammars: Json) -> str:
    """Returns llguidance's reason for refusing the grammars, or "" if it accepts them."""
    error = LLMatcher.validate_grammar(json.dumps({"grammars": grammars}), limits=_LIMITS)
    return error and one_line(error.partition("<backtrace")[0])[:500]
