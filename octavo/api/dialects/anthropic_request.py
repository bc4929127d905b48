"""Anthropic's /v1/messages."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from octavo.api.body import Schema
from octavo.api.dialects import fields
from octavo.api.dialects.fields import (
    Asking,
    Count,
    Messages,
    Object,
    Priority,
    Sampling,
    Stops,
    Text,
    ToolList,
    ToolName,
)
from octavo.api.generation import GenerationRequest
from octavo.text.prompts import Conversation, EncodeJob, Json, Shape

_MODES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


class Cacheable(Schema):
    # Every prefix is cached anyway.
    ignored = frozenset({"cache_control", "citations", "signature", "data", "caller"})


class TextBlock(Cacheable):
    ignored = Cacheable.ignored | {"parsed_output"}

    type: Literal["text"]
    text: str


class ThinkingBlock(Cacheable):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}


class ToolResult(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Text = ""
    is_error: bool = False


def _blocks(content: object) -> object:
    for block in content if isinstance(content, list) else ():
        if isinstance(block, dict) and block.get("type") in ("image", "document"):
            raise ValueError(fields.unreadable(block["type"]))
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Content = Annotated[
    list[Annotated[TextBlock | ThinkingBlock | ToolUse | ToolResult, Field(discriminator="type")]],
    Field(fail_fast=True),
]


class Turn(Schema):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Content, BeforeValidator(_blocks, str | Content)]

    def translate(self) -> list[Json]:
        """To a template, each tool result is a message of its own."""
        messages: list[Json] = []
        own: Json = {}
        texts, thoughts = [], []
        for block in self.content:
            match block:
                case TextBlock():
                    texts.append(block.text)
                case ThinkingBlock():
                    thoughts.append(block.thinking)
                case ToolUse():
                    call = fields.tool_call(block.id, block.name, block.input)
                    own.setdefault("tool_calls", []).append(call)
                case ToolResult():
                    text = f"Error: {block.content}" if block.is_error else block.content
                    result = {"content": text, "tool_call_id": block.tool_use_id}
                    messages.append({"role": "tool"} | result)
        if any(thoughts):
            own["reasoning_content"] = "\n".join(thoughts)
        if texts or own or not messages:
            messages.append({"role": self.role, "content": "\n".join(texts)} | own)
        return messages


class CustomTool(Cacheable):
    ignored = Cacheable.ignored | {"eager_input_streaming", "input_examples", "defer_loading"}

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Object
    strict: bool | None = None


class ToolMode(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Schema):
    ignored = frozenset({"budget_tokens", "display"})

    type: str = "disabled"


class OutputFormat(Schema):
    type: Literal["json_schema"]
    schema_: Object = Field(alias="schema")


class OutputConfig(Schema):
    ignored = frozenset({"effort"})

    format: OutputFormat | None = None


class CountBody(Schema):
    ignored = frozenset(
        {"metadata", "service_tier", "cache_control", "context_management", "inference_geo"}
    )
    unsupported: ClassVar = {"mcp_servers": ([],), "container": ()}

    model: str | None = None
    messages: Messages[Turn]
    system: Text = ""
    tools: ToolList[CustomTool] = []
    tool_choice: ToolMode = ToolMode()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    chat_template_kwargs: Object = {}

    def job(self) -> EncodeJob:
        return EncodeJob(self._conversation(), answered=False)

    def _conversation(self) -> Conversation:
        messages: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        messages += (message for turn in self.messages for message in turn.translate())
        specs = [
            fields.tool_spec(t.name, t.description, t.input_schema, t.strict) for t in self.tools
        ]
        choice, last = self.tool_choice, messages[-1]
        names = [choice.name] if choice.type == "tool" else None
        parallel = not (names or choice.disable_parallel_tool_use)
        prefilled = last["role"] == "assistant" and "tool_calls" not in last
        if prefilled and not last["content"] and len(messages) > 1:
            messages, prefilled = messages[:-1], False
        return Conversation(
            messages,
            fields.offer(specs, _MODES[choice.type], names, parallel),
            "continued" if prefilled else "new turn",
            {"enable_thinking": self.thinking.type != "disabled"} | self.chat_template_kwargs,
        )


class MessagesBody(CountBody, Asking, Sampling):
    max_tokens: Count | None = None
    stop_sequences: Stops = ()
    priority: Priority = 0
    stream: bool = False

    def translate(self) -> list[GenerationRequest]:
        form = self.output_config.format or self.output_format
        request = self.request(
            self._conversation(),
            max_tokens=self.max_tokens,
            shape=Shape("json", form.schema_, "output_config.format") if form else None,
            priority=self.priority,
            stops=self.stop_sequences or self.stop,
        )
        return [request]
