"""OpenAI's /v1/responses, which is stateless here: the client sends the whole history."""

from functools import cached_property
from typing import Annotated, ClassVar, NamedTuple

from pydantic import BeforeValidator

from octavo.api.protocols.common.field_types import (
    Alternatives,
    Amount,
    Count,
    Messages,
    Object,
    ToolList,
)
from octavo.api.protocols.common.fields import Asking, Sampling
from octavo.api.protocols.responses.input_items import (
    ConfigurationUpdate,
    InputItem,
    TextFormat,
    TextOptions,
    to_messages,
)
from octavo.api.protocols.responses.tools import ChoiceOfTool, Definition, ToolChoice, ToolSet
from octavo.errors import invalid_field
from octavo.frontend.types import GenerationRequest
from octavo.tokenizer.types import Conversation, Json, Tools


def _items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class Resolved(NamedTuple):
    """A request after the changes that its input items make to it."""

    messages: list[Json]
    tools: ToolSet
    offered: Tools | None
    effort: str | None
    format: TextFormat


class ResponsesBody(Asking, Sampling):
    ignored = frozenset({"client_metadata"})
    unsupported: ClassVar = {
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "truncation": ("disabled",),
        "context_management": ([],),
    }

    model: str | None = None
    input: Annotated[Messages[InputItem], BeforeValidator(_items, str | Messages[InputItem])]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: ToolList[Definition] = []
    tool_choice: ChoiceOfTool = ToolChoice(type="allowed_tools")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    include: list[str] = []
    top_logprobs: Alternatives = 0
    stream: bool = False
    # These are only repeated in the answer.
    metadata: Object = {}
    max_tool_calls: Amount | None = None  # of hosted tools
    prompt_cache_key: str = ""
    safety_identifier: str = ""

    @cached_property
    def resolved(self) -> Resolved:
        tools = ToolSet(self.tools)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (messages := system + to_messages(self.input, tools)):
            raise invalid_field("input", "it has no message")
        effort, text = self.reasoning_object.effort or self.reasoning_effort, self.text
        for item in self.input:
            if isinstance(item, ConfigurationUpdate):
                effort, text = item.reasoning.effort or effort, item.text or text
        offered = tools.offer(self.tool_choice, self.parallel_tool_calls)
        return Resolved(messages, tools, offered, effort, text.format)

    def translate(self) -> list[GenerationRequest]:
        resolved = self.resolved
        updated = self
        if resolved.effort != (self.reasoning_object.effort or self.reasoning_effort):
            reasoning = self.reasoning_object.model_copy(update={"effort": resolved.effort})
            updated = self.model_copy(
                update={"reasoning_object": reasoning, "reasoning_effort": None}
            )
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        request = updated.request(
            Conversation(resolved.messages, resolved.offered),
            max_tokens=self.max_output_tokens,
            top_logprobs=self.top_logprobs if scored else None,
            shape=resolved.format.shape_if_any("text.format"),
        )
        return [request]
