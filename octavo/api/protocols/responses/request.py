"""Translates the request of /v1/responses. Nothing is stored, so the client sends its history."""

from functools import cached_property
from typing import Annotated, ClassVar, NamedTuple

from octavo.api.protocols.common import field_types
from octavo.api.protocols.common.generation import GenerationBody, SamplingFields
from octavo.api.protocols.common.images import Images
from octavo.api.protocols.responses import input_items
from octavo.api.protocols.responses.input_items import InputItem, TextFormat, TextOptions
from octavo.api.protocols.responses.tools import (
    Definition,
    ResponsesToolChoice,
    ToolChoiceOrMode,
    ToolSet,
)
from octavo.errors import invalid_field
from octavo.frontend.types import GenerationRequest
from octavo.tokenizer.types import Conversation, Json, Tools

_Items = field_types.Messages[InputItem]


def _as_items(text: str) -> list[Json]:
    return [{"role": "user", "content": text}]


class ResolvedBody(NamedTuple):
    """A request after the changes that its input items make to it."""

    messages: list[Json]
    tools: ToolSet
    allowed_tools: Tools | None  # those of `tools` that `tool_choice` lets the model call
    effort: str | None
    format: TextFormat
    images: Images


class ResponsesBody(GenerationBody, SamplingFields):
    """The body of /v1/responses."""

    ignored = frozenset({"client_metadata"})
    unsupported: ClassVar = {"prompt": (), "truncation": ("disabled",), "context_management": ([],)}

    model: str | None = None
    input: Annotated[_Items, field_types.from_string(_as_items, str | _Items)]
    instructions: str | None = None
    max_output_tokens: field_types.Positive | None = None
    tools: field_types.ToolList[Definition] = []
    tool_choice: ToolChoiceOrMode = ResponsesToolChoice(type="allowed_tools")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    include: list[str] = []
    top_logprobs: field_types.TopLogprobs = 0
    stream: bool = False
    # These are only repeated in the answer.
    metadata: field_types.JsonObject = {}
    max_tool_calls: field_types.NonNegative | None = None  # of hosted tools
    prompt_cache_key: str = ""
    safety_identifier: str = ""

    @cached_property
    def resolved(self) -> ResolvedBody:
        """The messages, tools and settings that hold after the last input item."""
        tools, images = ToolSet(self.tools), Images()
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages = system + input_items.to_template_messages(self.input, tools, images)
        if not messages:
            raise invalid_field("input", "it has no message")
        effort, text = self.reasoning_object.effort or self.reasoning_effort, self.text
        for item in self.input:
            if isinstance(item, input_items.ConfigurationUpdate):
                effort, text = item.reasoning.effort or effort, item.text or text
        allowed_tools = tools.resolve(self.tool_choice, self.parallel_tool_calls)
        return ResolvedBody(messages, tools, allowed_tools, effort, text.format, images)

    def translate(self) -> list[GenerationRequest]:
        resolved, body = self.resolved, self
        if resolved.effort != (self.reasoning_object.effort or self.reasoning_effort):
            # An input item has changed the effort. Its value replaces that of both fields.
            reasoning = self.reasoning_object.model_copy(update={"effort": resolved.effort})
            body = self.model_copy(update={"reasoning_object": reasoning, "reasoning_effort": None})
        with_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        top_logprobs = self.top_logprobs if with_logprobs else None
        prompt = Conversation(resolved.messages, resolved.allowed_tools, images=resolved.images)
        output = resolved.format.structured_output("text.format")
        return [body.request(prompt, self.max_output_tokens, output, top_logprobs=top_logprobs)]
