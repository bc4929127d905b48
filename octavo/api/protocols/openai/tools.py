"""Translates a chat request's `tools` and `tool_choice`, and the older `functions`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ModelWrapValidatorHandler, PrivateAttr, model_validator

from octavo.api.body import UNNAMED, Schema, without_nulls
from octavo.api.protocols.common import field_types
from octavo.api.protocols.common.tools import CUSTOM_INPUT, choose_tools, tool_spec
from octavo.errors import invalid_field
from octavo.tokenizer.types import Json, Tools

_CLIENT_TOOLS = "function", "custom"  # any other type is a hosted tool, such as web search


class Function(Schema):
    """The definition of a function that the model may call."""

    name: field_types.ToolName
    description: str | None = None
    parameters: field_types.JsonObject | None = None
    strict: bool | None = None


class Grammar(Schema):
    """The grammar that a custom tool's input follows."""

    syntax: Literal["lark", "regex"]
    definition: field_types.GrammarText


class InputFormat(Schema):
    """The format of a custom tool's input: any text, or text that follows a grammar."""

    type: Literal["text", "grammar"] = "text"
    grammar: Grammar | None = None

    @classmethod
    def normalized(cls, body: Json) -> Json:
        """Moves the grammar under `grammar`, as in chat. /v1/responses has it beside the type."""
        if "grammar" in body or not (body.get("type") == "grammar" or "definition" in body):
            return body
        grammar = {"syntax": body.get("syntax", "lark"), "definition": body.get("definition")}
        return {"type": "grammar", "grammar": grammar}


class CustomTool(Schema):
    """A tool that takes free text. The model sees a function with one string parameter."""

    name: field_types.ToolName
    description: str | None = None
    format: InputFormat = InputFormat()

    @property
    def parameters(self) -> Json:
        """The JSON schema of that function's parameters."""
        text: Json = {"type": "string"}
        if (grammar := self.format.grammar) and grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
        elif grammar:
            text["description"] = f"Text that follows this Lark grammar:\n{grammar.definition}"
        return {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}


class Tool(Schema):
    """An entry of `tools`. A hosted tool, such as web search, is accepted and left out."""

    ignored = frozenset({"cache_control", "defer_loading"})

    type: str = "function"
    function: Function | None = None
    custom: CustomTool | None = None
    _spec: Json | None = PrivateAttr(None)  # None for a hosted tool, which is left out

    @classmethod
    def normalized(cls, body: Json) -> Json:
        kind = body.get("type", "function")
        if kind in _CLIENT_TOOLS:
            # A missing definition is made invalid, so that the error names it.
            return {kind: [], **body}
        return body if "function" in body else {"type": kind}

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_written(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """Keeps the definition with the client's own keys and their order, for the template."""
        if isinstance(value, dict) and isinstance(value.get("function"), dict):
            value = _with_fields_moved_in(value)
        tool = handler(value)
        if custom := tool.custom:
            tool._spec = tool_spec(custom.name, custom.description, custom.parameters, None)
        elif tool.function:
            tool._spec = ({} if value.get("type") else {"type": "function"}) | value
            tool._spec |= {"type": "function", "function": without_nulls(value["function"])}
        return tool


def _with_fields_moved_in(tool: Json) -> Json:
    """Moves `strict` and other fields into the function. Some clients put them beside it."""
    function = tool["function"]
    moved = {k: v for k, v in tool.items() if k in Function.accepted and function.get(k) is None}
    return {k: v for k, v in tool.items() if k not in moved} | {"function": function | moved}


class Name(Schema):
    """An object that holds only a tool's name."""

    name: str


class NamedTool(Schema):
    """A reference to a tool.

    Chat has the name under `function` or `custom`, and /v1/responses beside the type.
    """

    type: str = "function"
    function: Name | None = None
    custom: Name | None = None
    name: str = ""

    @property
    def tool(self) -> str:
        """The tool's name, wherever it stands."""
        return (self.function or self.custom or self).name


class AllowedTools(Schema):
    """Whether a call is forbidden, allowed or required, and of which tools."""

    mode: field_types.ToolMode = "auto"
    tools: Annotated[field_types.ToolList[NamedTool], Field(min_length=1)] | None = None


class ToolChoice(AllowedTools, NamedTool):
    """A `tool_choice` object: one tool that must be called, or a set of allowed tools."""

    allowed_tools: AllowedTools | None = None

    def resolve(self, specs: list[Json], parallel: bool) -> Tools | None:
        """Returns those of `specs` that the model may call, or None."""
        if self.type in _CLIENT_TOOLS:
            return choose_tools(specs, "required", [self.tool], parallel=False)
        if self.type != "allowed_tools":
            raise invalid_field("tool_choice", f"this server cannot run a {self.type[:32]!r} tool")
        allowed = self.allowed_tools or self
        names = [each.tool for each in allowed.tools or () if each.type in _CLIENT_TOOLS]
        only_hosted = allowed.tools and not names
        return choose_tools([] if only_hosted else specs, allowed.mode, names or None, parallel)


def or_mode(choice: type[Schema]) -> BeforeValidator:
    """Lets a `tool_choice` such as "auto" stand for the equivalent object."""
    accepted = field_types.ToolMode | choice
    return field_types.from_string(lambda mode: {"type": "allowed_tools", "mode": mode}, accepted)


class ToolFields(Schema):
    """The fields of a chat request that are about tools."""

    tools: field_types.ToolList[Tool] = []
    tool_choice: Annotated[ToolChoice, or_mode(ToolChoice)] = ToolChoice(type="allowed_tools")
    parallel_tool_calls: bool = True
    # OpenAI's older spelling of the first two. The answer then has one `function_call`.
    functions: field_types.ToolList[Function] = []
    function_call: Annotated[Name, UNNAMED] | Literal["none", "auto"] = "auto"

    def resolve_tools(self) -> Tools | None:
        """Returns the tools that the model may call, or None."""
        if self.tools and (self.functions or self.function_call != "auto"):
            field = "functions" if self.functions else "function_call"
            raise invalid_field(field, "it cannot be given together with tools")
        if not (self.functions or isinstance(self.function_call, Name)):
            specs = [tool._spec for tool in self.tools if tool._spec]
            return self.tool_choice.resolve(specs, self.parallel_tool_calls)
        specs = [tool_spec(f.name, f.description, f.parameters, f.strict) for f in self.functions]
        if self.function_call == "auto":
            return self.tool_choice.resolve(specs, parallel=False)
        if self.function_call == "none":
            return None
        if all(function.name != self.function_call.name for function in self.functions):
            raise invalid_field("function_call", "there is no function of that name")
        return choose_tools(specs, "required", [self.function_call.name], parallel=False)
