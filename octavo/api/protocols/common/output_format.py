"""The fields that ask for structured output, as each API and server spells them."""

from typing import ClassVar, Literal

from pydantic import Field

from octavo.api.body import Schema
from octavo.api.protocols.common.field_types import Choices, Object, SchemaOrText, Source
from octavo.errors import invalid_field
from octavo.tokenizer.types import StructuredOutput


class NamedSchema(Schema):
    ignored = frozenset({"name", "description"})
    unsupported: ClassVar = {"properties": ()}  # a schema that is not under `schema`

    schema_: Object | None = Field(default=None, alias="schema")
    strict: bool | None = None

    def shape(self, field: str) -> StructuredOutput:
        if self.schema_ is None:
            raise invalid_field(field, "the schema is missing")
        return StructuredOutput(
            "json", self.schema_, field, self.strict is False, bool(self.strict)
        )


class ResponseFormat(NamedSchema):
    # Chat has the schema under `json_schema`, and /v1/responses beside the type.
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def shape_if_any(self, field: str) -> StructuredOutput | None:
        if self.type == "text":
            return None
        nested = self.json_schema
        named = nested if nested and nested.schema_ is not None else self
        if self.type == "json_object" and named.schema_ is None:
            return any_object(field)
        return named.shape(field)


PLAIN_TEXT = ResponseFormat(type="text")


class OutputFormat(Schema):
    type: Literal["json_schema"]
    schema_: Object = Field(alias="schema")

    def shape(self, field: str) -> StructuredOutput:
        return StructuredOutput("json", self.schema_, field)


class Effort(Schema):
    effort: str | None = None


class OutputConfig(Effort):
    # Anthropic's `output_config`, which LiteLLM passes on to other routes.
    ignored = frozenset({"task_budget"})

    format: OutputFormat | None = None

    def shape_if_any(self) -> StructuredOutput | None:
        return self.format.shape("output_config.format") if self.format else None


class StructuredOutputs(Schema):
    ignored = frozenset({"disable_any_whitespace", "disable_additional_properties"})
    unsupported: ClassVar = {"structural_tag": (), "whitespace_pattern": ()}

    json_: SchemaOrText | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Source | None = None
    choice: Choices | None = None
    grammar: Source | None = None


class OutputFormatFields(Schema):
    field_prefix: ClassVar[str] = ""  # where these fields stand in the body, to name them in errors

    response_format: ResponseFormat = PLAIN_TEXT
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: SchemaOrText | None = None
    guided_regex: Source | None = None
    guided_choice: Choices | None = None
    guided_grammar: Source | None = None
    json_schema: SchemaOrText | None = None
    regex: Source | None = None
    ebnf: Source | None = None
    grammar: Source | None = None

    def requested_shape(self) -> StructuredOutput | None:
        nested = self.structured_outputs
        shape = one_shape(
            self.response_format.shape_if_any("response_format"),
            any_object("structured_outputs.json_object") if nested.json_object else None,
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
        return shape and shape._replace(field=self.field_prefix + shape.field)


def one_shape(*shapes: StructuredOutput | None) -> StructuredOutput | None:
    """The format that these fields ask for, or a 400 if they ask for two."""
    given = [shape for shape in shapes if shape and shape.source is not None]
    for other in given[1:]:
        if (other.kind, other.source) != (given[0].kind, given[0].source):
            raise invalid_field(other.field, f"it cannot be given together with {given[0].field}")
    return given[0] if given else None


def any_object(field: str) -> StructuredOutput:
    return StructuredOutput("json", {"type": "object"}, field)
