"""OpenAI's /v1/responses, which is stateless here: the client sends the whole history."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from octavo.api.body import Schema
from octavo.api.dialects import fields
from octavo.api.dialects.fields import (
    Alternatives,
    Asking,
    Count,
    Messages,
    Object,
    Priority,
    Sampling,
    Text,
    ToolList,
)
from octavo.api.dialects.openai_request import (
    ANY_TOOL,
    BOOKKEEPING,
    PLAIN_TEXT,
    ChoiceOfTool,
    Function,
    ResponseFormat,
)
from octavo.api.generation import GenerationRequest
from octavo.text.prompts import Conversation, Json


class Item(Schema):
    ignored = frozenset({"id", "status", "phase", "encrypted_content"})


class InputMessage(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Text = ""


class FunctionCall(Item):
    ignored = Item.ignored | {"parsed_arguments"}

    type: Literal["function_call"]
    call_id: str = ""
    name: str
    arguments: str = ""


class FunctionOutput(Item):
    type: Literal["function_call_output"]
    call_id: str = ""
    output: Text = ""


class ReasoningPart(Schema):
    ignored = frozenset({"type"})

    text: str


class Reasoning(Item):
    type: Literal["reasoning"]
    content: list[ReasoningPart] = []
    summary: list[ReasoningPart] = []


def _typed(item: object) -> object:
    untyped = isinstance(item, dict) and item.get("type") is None
    return item | {"type": "message"} if isinstance(item, dict) and untyped else item


def _items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


InputItem = Annotated[
    InputMessage | FunctionCall | FunctionOutput | Reasoning,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


class FunctionTool(Function):
    type: Literal["function"]

    @model_validator(mode="before")
    @classmethod
    def _only_functions(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and (kind := tool.get("type")) not in ("function", None):
            raise ValueError(f"a tool of type {str(kind)[:32]!r} is not supported, only functions")
        return tool


class TextOptions(Schema):
    ignored = frozenset({"verbosity"})

    format: ResponseFormat = PLAIN_TEXT


class ReasoningOptions(Schema):
    ignored = frozenset({"summary", "generate_summary"})

    effort: str | None = None


class ResponsesBody(Asking, Sampling):
    ignored = BOOKKEEPING | {"stream_options", "max_tool_calls"}
    unsupported: ClassVar = {
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
    }

    model: str | None = None
    input: Annotated[Messages[InputItem], BeforeValidator(_items, str | Messages[InputItem])]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: ToolList[FunctionTool] = []
    tool_choice: ChoiceOfTool = ANY_TOOL
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = []
    top_logprobs: Alternatives = 0
    metadata: Object = {}
    chat_template_kwargs: Object = {}
    priority: Priority = 0
    stream: bool = False

    def translate(self) -> list[GenerationRequest]:
        specs = [
            fields.tool_spec(t.name, t.description, t.parameters, t.strict) for t in self.tools
        ]
        conversation = Conversation(
            self._messages(),
            self.tool_choice.offer(specs, self.parallel_tool_calls),
            variables=fields.effort_variables(self.reasoning.effort) | self.chat_template_kwargs,
        )
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        request = self.request(
            conversation,
            max_tokens=self.max_output_tokens,
            alternatives=self.top_logprobs if scored else None,
            shape=self.text.format.shape_if_any("text.format"),
            priority=self.priority,
        )
        return [request]

    def _messages(self) -> list[Json]:
        """A turn's reasoning, text and calls are items here, and one message to a template."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})

        def turn(unless_it_has: str) -> Json:
            last = messages[-1] if messages else {}
            if last.get("role") != "assistant" or last.get(unless_it_has):
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        for item in self.input:
            match item:
                case InputMessage(role="assistant"):
                    turn("content")["content"] = item.content
                case InputMessage():
                    role = "user" if item.role == "user" else "system"
                    messages.append({"role": role, "content": item.content})
                case FunctionCall():
                    arguments = fields.read_arguments(item.arguments)
                    call = fields.tool_call(item.call_id, item.name, arguments)
                    turn("").setdefault("tool_calls", []).append(call)
                case FunctionOutput():
                    result = {"content": item.output, "tool_call_id": item.call_id}
                    messages.append({"role": "tool"} | result)
                case Reasoning():
                    text = "\n".join(part.text for part in item.content or item.summary)
                    turn("role")["reasoning_content"] = text
        return messages
