"""OpenAI's chat and text completions, with vLLM's further fields."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ModelWrapValidatorHandler, PrivateAttr, model_validator

from octavo.api.body import Schema, refusal
from octavo.api.dialects import fields
from octavo.api.dialects.fields import (
    Alternatives,
    Amount,
    Asking,
    Choices,
    Messages,
    Object,
    Priority,
    Prompts,
    Sampling,
    SchemaOrText,
    Siblings,
    Source,
    Text,
    ToolList,
    ToolName,
)
from octavo.api.generation import GenerationRequest
from octavo.errors import RequestError
from octavo.text.prompts import Conversation, Json, Prompt, Shape, Tools

BOOKKEEPING = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
    | {"prompt_cache_retention", "prompt_cache_options"}
)


class StreamOptions(Schema):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Schema):
    ignored = frozenset({"name", "description"})

    schema_: Object | None = Field(default=None, alias="schema")
    strict: bool | None = None

    def shape(self, field: str) -> Shape:
        if self.schema_ is None:
            raise refusal(field, "the schema is missing")
        return Shape("json", self.schema_, field, self.strict is False, bool(self.strict))


class ResponseFormat(NamedSchema):
    # Chat has the schema under `json_schema`, and /v1/responses beside the type.
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def shape_if_any(self, field: str) -> Shape | None:
        if self.type == "text":
            return None
        if self.type == "json_object" and self.schema_ is None:
            return fields.any_object(field)
        return (self.json_schema or self).shape(field)


PLAIN_TEXT = ResponseFormat(type="text")


class StructuredOutputs(Schema):
    ignored = frozenset({"disable_any_whitespace", "disable_additional_properties"})
    unsupported: ClassVar = {"structural_tag": (), "whitespace_pattern": ()}

    json_: SchemaOrText | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Source | None = None
    choice: Choices | None = None
    grammar: Source | None = None


def _switch(value: object) -> object:
    return (0 if value else None) if isinstance(value, bool) else value


class Completion(Asking, Sampling):
    # What chat and text completions have in common.
    ignored = BOOKKEEPING | {"parallel_tool_calls", "prediction", "guided_decoding_backend"}
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "use_beam_search": (False,),
        "suffix": ("",),
        "prompt_logprobs": (),
        "truncate_prompt_tokens": (),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "chat_template": (),
        "chat_template_kwargs": ({},),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
    }

    model: str | None = None
    n: Siblings = 1
    best_of: Siblings = 1
    max_tokens: Amount | None = None
    min_tokens: Amount = 0
    logprobs: Annotated[Alternatives | None, BeforeValidator(_switch, bool | Alternatives)] = None
    top_logprobs: Alternatives = 0
    echo: bool = False
    include_stop_str_in_output: bool = False
    add_special_tokens: bool | None = None
    priority: Priority = 0
    response_format: ResponseFormat = PLAIN_TEXT
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: SchemaOrText | None = None
    guided_regex: Source | None = None
    guided_choice: Choices | None = None
    guided_grammar: Source | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def _requests(
        self, prompts: list[Prompt], most: int | None, default: int | None
    ) -> list[GenerationRequest]:
        if most is not None and self.min_tokens > most:
            raise refusal("min_tokens", f"it is above max_tokens ({most})")
        if self.best_of > self.n:
            raise RequestError(
                "best_of above n is not supported", "best_of", "unsupported_parameter"
            )
        options = {
            "n": self.n,
            "max_tokens": most,
            "default_max_tokens": default,
            "min_tokens": self.min_tokens,
            "alternatives": self.top_logprobs or self.logprobs,
            "echo": self.echo,
            "keep_stop": self.include_stop_str_in_output,
            "add_special_tokens": self.add_special_tokens,
            "priority": self.priority,
            "shape": self._shape(),
        }
        return fields.within_limit([self.request(prompt, **options) for prompt in prompts])

    def _shape(self) -> Shape | None:
        nested = self.structured_outputs
        return fields.one_shape(
            self.response_format.shape_if_any("response_format"),
            fields.any_object("structured_outputs.json_object") if nested.json_object else None,
            Shape("json", nested.json_, "structured_outputs.json"),
            Shape("regex", nested.regex, "structured_outputs.regex"),
            Shape("choice", nested.choice, "structured_outputs.choice"),
            Shape("grammar", nested.grammar, "structured_outputs.grammar"),
            Shape("json", self.guided_json, "guided_json"),
            Shape("regex", self.guided_regex, "guided_regex"),
            Shape("choice", self.guided_choice, "guided_choice"),
            Shape("grammar", self.guided_grammar, "guided_grammar"),
        )


class CompletionBody(Completion):
    prompt: Prompts

    def translate(self) -> list[GenerationRequest]:
        return self._requests([*self.prompt], self.max_tokens, default=16)


class CalledFunction(Schema):
    ignored = frozenset({"parsed_arguments"})

    name: str
    arguments: str | Object = ""


class ToolCall(Schema):
    ignored = frozenset({"index"})

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    def translate(self) -> Json:
        given = self.function.arguments
        arguments = fields.read_arguments(given) if isinstance(given, str) else given
        return fields.tool_call(self.id, self.function.name, arguments)


class Message(Schema):
    ignored = frozenset({"refusal", "annotations", "parsed", "provider_specific_fields"})
    unsupported: ClassVar = {"function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    reasoning_content: Any = None
    reasoning: Any = None

    def translate(self) -> Json:
        thoughts = self.reasoning_content, self.reasoning  # some clients put objects here
        optional = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": next((t for t in thoughts if t and isinstance(t, str)), None),
            "tool_calls": [call.translate() for call in self.tool_calls or ()],
        }
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | {k: v for k, v in optional.items() if v}


class Function(Schema):
    name: ToolName
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function
    _spec: Json = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """A template prints a tool as the client wrote it, in the client's order of keys."""
        tool = handler(value)
        function = {k: v for k, v in value["function"].items() if v is not None}
        tool._spec = ({} if value.get("type") else {"type": "function"}) | value
        tool._spec |= {"type": "function", "function": function}
        return tool


class Name(Schema):
    name: str


class Named(Schema):
    # Chat has the name under `function`, and /v1/responses beside the type.
    type: Literal["function"] = "function"
    function: Name | None = None
    name: str = ""

    @property
    def tool(self) -> str:
        return self.function.name if self.function else self.name


class Allowed(Schema):
    mode: Literal["none", "auto", "required"] = "auto"
    tools: Annotated[ToolList[Named], Field(min_length=1)] | None = None


class ToolChoice(Allowed, Named):
    type: Literal["function", "allowed_tools"] = "function"  # type: ignore[assignment]
    allowed_tools: Allowed | None = None

    def offer(self, specs: list[Json], parallel: bool) -> Tools | None:
        if self.type == "function":
            return fields.offer(specs, "required", [self.tool], parallel=False)
        allowed = self.allowed_tools or self
        names = [each.tool for each in allowed.tools or ()]
        return fields.offer(specs, allowed.mode, names or None, parallel)


def _spelt_out(choice: object) -> object:
    return {"type": "allowed_tools", "mode": choice} if isinstance(choice, str) else choice


ChoiceOfTool = Annotated[
    ToolChoice, BeforeValidator(_spelt_out, Literal["none", "auto", "required"] | ToolChoice)
]
ANY_TOOL = ToolChoice(type="allowed_tools")


class Talk(Schema):
    # What decides a conversation's prompt.
    tools: ToolList[Tool] = []
    tool_choice: ChoiceOfTool = ANY_TOOL
    parallel_tool_calls: bool = True
    chat_template_kwargs: Object = {}
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def conversation(self, messages: list[Message]) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            raise refusal("continue_final_message", "add_generation_prompt must then be false")
        closed = self.add_generation_prompt is False
        return Conversation(
            [message.translate() for message in messages],
            self.tool_choice.offer([tool._spec for tool in self.tools], self.parallel_tool_calls),
            "continued" if self.continue_final_message else "closed" if closed else "new turn",
            fields.effort_variables(self.reasoning_effort) | self.chat_template_kwargs,
        )


class ChatBody(Completion, Talk):
    messages: Messages[Message]
    max_completion_tokens: Amount | None = None

    def translate(self) -> list[GenerationRequest]:
        name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        if (most := getattr(self, name)) == 0 and not self.echo:
            raise refusal(name, "0 asks for nothing, unless echo is set")
        return self._requests([self.conversation(self.messages)], most, None)
