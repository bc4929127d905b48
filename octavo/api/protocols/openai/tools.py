"""The tools that a chat request offers, and its choice among them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ModelWrapValidatorHandler, PrivateAttr, model_validator

from octavo.api.body import Schema
from octavo.api.protocols.common import fields
from octavo.api.protocols.common.field_types import Object, Source, ToolList, ToolName
from octavo.errors import invalid_field
from octavo.tokenizer.types import Json, Tools

CUSTOM_INPUT = "input"  # the one parameter of the function that stands for a custom tool
_CLIENT_TOOLS = "function", "custom"  # any other type is a hosted tool, such as web search


class Function(Schema):
    name: ToolName
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class Grammar(Schema):
    syntax: Literal["lark", "regex"]
    definition: Source


class InputFormat(Schema):
    type: Literal["text", "grammar"] = "text"
    grammar: Grammar | None = None

    @classmethod
    def normalized(cls, body: Json) -> Json:
        """Chat has the grammar under `grammar`, and /v1/responses beside the type."""
        if "grammar" in body or not (body.get("type") == "grammar" or "definition" in body):
            return body
        return {
            "type": "grammar",
            "grammar": {"syntax": body.get("syntax", "lark"), "definition": body.get("definition")},
        }


class CustomTool(Schema):
    # A tool that takes free text. The model sees a function with one string parameter.
    name: ToolName
    description: str | None = None
    format: InputFormat = InputFormat()

    def spec(self) -> Json:
        text: Json = {"type": "string"}
        if (grammar := self.format.grammar) and grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
        elif grammar:
            text["description"] = f"Text that follows this Lark grammar:\n{grammar.definition}"
        schema = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        return fields.tool_spec(self.name, self.description, schema, None)


class Tool(Schema):
    ignored = frozenset({"cache_control", "defer_loading"})

    type: str = "function"
    function: Function | None = None
    custom: CustomTool | None = None
    _spec: Json | None = PrivateAttr(None)  # None for a hosted tool, which is left out

    @classmethod
    def normalized(cls, body: Json) -> Json:
        kind = body.get("type", "function")
        if kind == "custom" or kind == "function":
            return {kind: [], **body}  # if the definition is missing, the error names it
        return body if "function" in body else {"type": kind}

    @model_validator(mode="wrap")
    @classmethod
    def _keep(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """A template prints a tool as the client wrote it, in the client's order of keys."""
        if isinstance(value, dict) and isinstance(value.get("function"), dict):
            value = _with_fields_moved_in(value)
        tool = handler(value)
        if tool.custom:
            tool._spec = tool.custom.spec()
        elif tool.function:
            function = {k: v for k, v in value["function"].items() if v is not None}
            tool._spec = ({} if value.get("type") else {"type": "function"}) | value
            tool._spec |= {"type": "function", "function": function}
        return tool


def _with_fields_moved_in(tool: Json) -> Json:
    """Some clients put `strict` and other fields of a function beside it."""
    function = tool["function"]
    moved = {k: v for k, v in tool.items() if k in Function.accepted and function.get(k) is None}
    return {k: v for k, v in tool.items() if k not in moved} | {"function": function | moved}


class Name(Schema):
    name: str


class Named(Schema):
    # Chat has the name under `function` or `custom`, and /v1/responses beside the type.
    type: str = "function"
    function: Name | None = None
    custom: Name | None = None
    name: str = ""

    @property
    def tool(self) -> str:
        return (self.function or self.custom or self).name


class Allowed(Schema):
    mode: Literal["none", "auto", "required"] = "auto"
    tools: Annotated[ToolList[Named], Field(min_length=1)] | None = None


class ToolChoice(Allowed, Named):
    allowed_tools: Allowed | None = None

    def offer(self, specs: list[Json], parallel: bool) -> Tools | None:
        if self.type in _CLIENT_TOOLS:
            return fields.offer(specs, "required", [self.tool], parallel=False)
        if self.type != "allowed_tools":
            raise invalid_field("tool_choice", f"this server cannot run a {self.type[:32]!r} tool")
        allowed = self.allowed_tools or self
        names = [each.tool for each in allowed.tools or () if each.type in _CLIENT_TOOLS]
        only_hosted = allowed.tools and not names
        return fields.offer([] if only_hosted else specs, allowed.mode, names or None, parallel)


def mode_as_object(choice: object) -> object:
    """Rewrites a `tool_choice` such as "auto" as the equivalent object."""
    return {"type": "allowed_tools", "mode": choice} if isinstance(choice, str) else choice


ChoiceOfTool = Annotated[
    ToolChoice, BeforeValidator(mode_as_object, Literal["none", "auto", "required"] | ToolChoice)
]
ANY_TOOL = ToolChoice(type="allowed_tools")


class ToolFields(Schema):
    tools: ToolList[Tool] = []
    tool_choice: ChoiceOfTool = ANY_TOOL
    parallel_tool_calls: bool = True
    # OpenAI's older spelling of the first two. The answer then has one `function_call`.
    functions: ToolList[Function] = []
    function_call: Name | Literal["none", "auto"] = "auto"

    @property
    def custom_tools(self) -> set[str]:
        return {tool.custom.name for tool in self.tools if tool.custom}

    def offered_tools(self) -> Tools | None:
        if self.tools and (self.functions or self.function_call != "auto"):
            field = "functions" if self.functions else "function_call"
            raise invalid_field(field, "it cannot be given together with tools")
        if not (self.functions or isinstance(self.function_call, Name)):
            specs = [tool._spec for tool in self.tools if tool._spec]
            return self.tool_choice.offer(specs, self.parallel_tool_calls)
        specs = [
            fields.tool_spec(f.name, f.description, f.parameters, f.strict) for f in self.functions
        ]
        if self.function_call == "auto":
            return self.tool_choice.offer(specs, parallel=False)
        if self.function_call == "none":
            return None
        if all(function.name != self.function_call.name for function in self.functions):
            raise invalid_field("function_call", "there is no function of that name")
        return fields.offer(specs, "required", [self.function_call.name], parallel=False)
