"""The fields that ask for structured output (guided decoding), as each API spells them."""

from typing import ClassVar, Literal

from pydantic import Field

from octavo.api.body import Schema
from octavo.api.protocols.common.field_types import (
    ChoiceList,
    GrammarText,
    JsonObject,
    SchemaOrText,
)
from octavo.errors import invalid_field
from octavo.tokenizer.types import StructuredOutput


class NamedSchema(Schema):
    """A JSON schema with OpenAI's `strict` flag."""

    ignored = frozenset({"name", "description"})
    unsupported: ClassVar = {"properties": ()}  # a schema that is not under `schema`

    schema_: JsonObject | None = Field(default=None, alias="schema")
    strict: bool | None = None


class ResponseFormat(NamedSchema):
    """OpenAI's `response_format`.

    Chat completions have the schema under `json_schema`, and /v1/responses beside the type.
    """

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def structured_output(self, field: str) -> StructuredOutput | None:
        """Returns what it asks for, or None for plain text. `field` is its name in errors."""
        if self.type == "text":
            return None
        nested = self.json_schema
        named = nested if nested and nested.schema_ is not None else self
        if named.schema_ is not None:
            lenient, strict = named.strict is False, named.strict is True
            return StructuredOutput("json", named.schema_, field, lenient, strict)
        if self.type == "json_schema":
            raise invalid_field(field, "the schema is missing")
        return StructuredOutput("json", {"type": "object"}, field)


class OutputFormat(Schema):
    """Anthropic's way to ask for JSON that fits a schema."""

    type: Literal["json_schema"]
    schema_: JsonObject = Field(alias="schema")

    def structured_output(self, field: str) -> StructuredOutput:
        return StructuredOutput("json", self.schema_, field)


class Effort(Schema):
    """An object that sets only the reasoning effort."""

    effort: str | None = None


class OutputConfig(Effort):
    """Anthropic's `output_config`, which LiteLLM passes on to other routes too."""

    ignored = frozenset({"task_budget"})

    format: OutputFormat | None = None

    def structured_output(self) -> StructuredOutput | None:
        return self.format.structured_output("output_config.format") if self.format else None


class StructuredOutputs(Schema):
    """vLLM's `structured_outputs`."""

    ignored = frozenset({"disable_any_whitespace", "disable_additional_properties"})
    unsupported: ClassVar = {"structural_tag": (), "whitespace_pattern": ()}

    json_: SchemaOrText | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: GrammarText | None = None
    choice: ChoiceList | None = None
    grammar: GrammarText | None = None


class StructuredOutputFields(Schema):
    """The structured-output fields of OpenAI, vLLM (`guided_*`), SGLang and llama.cpp."""

    field_prefix: ClassVar[str] = ""  # where these fields stand in the body, to name them in errors

    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: SchemaOrText | None = None
    guided_regex: GrammarText | None = None
    guided_choice: ChoiceList | None = None
    guided_grammar: GrammarText | None = None
    json_schema: SchemaOrText | None = None
    regex: GrammarText | None = None
    ebnf: GrammarText | None = None
    grammar: GrammarText | None = None

    def requested_output(self, *others: StructuredOutput | None) -> StructuredOutput | None:
        """Returns the one structured output that these fields and `others` ask for, if any."""
        nested = self.structured_outputs
        any_object = {"type": "object"} if nested.json_object else None
        own = _only_one(
            self.response_format.structured_output("response_format"),
            StructuredOutput("json", any_object, "structured_outputs.json_object"),
            StructuredOutput("json", nested.json_, "structured_outputs.json"),
            StructuredOutput("regex", nested.regex, "structured_outputs.regex"),
            StructuredOutput("choice", nested.choice, "structured_outputs.choice"),
            StructuredOutput("grammar", nested.grammar, "structured_outputs.grammar"),
            StructuredOutput("json", self.guided_json, "guided_json"),
            StructuredOutput("regex", self.guided_regex, "guided_regex"),
            StructuredOutput("choice", self.guided_choice, "guided_choice"),
            StructuredOutput("grammar", self.guided_grammar, "guided_grammar"),
            StructuredOutput("json", self.json_schema, "json_schema"),
            # To SGLang and llama.cpp, an empty one asks for nothing.
            StructuredOutput("regex", self.regex or None, "regex"),
            StructuredOutput("grammar", self.ebnf or None, "ebnf"),
            StructuredOutput("grammar", self.grammar or None, "grammar"),
        )
        return _only_one(*others, own and own._replace(field=self.field_prefix + own.field))


def _only_one(*outputs: StructuredOutput | None) -> StructuredOutput | None:
    """Returns the one structured output that is asked for. Raises a 400 if there are two."""
    given = [output for output in outputs if output and output.source is not None]
    for other in given[1:]:
        if (other.kind, other.source) != (given[0].kind, given[0].source):
            raise invalid_field(other.field, f"it cannot be given together with {given[0].field}")
    return given[0] if given else None
