"""Anthropic's /v1/messages."""

import re
from collections.abc import Iterator
from typing import ClassVar, Literal

from pydantic import Field

from octavo.api.body import Schema, refusal
from octavo.api.dialects import anthropic_tools, fields
from octavo.api.dialects.anthropic_blocks import (
    Compaction,
    Content,
    Texts,
    ThinkingBlock,
    ToolResult,
    ToolUse,
    text_of,
    unreadable_types,
)
from octavo.api.dialects.anthropic_tools import Definition, ToolChange, ToolMode
from octavo.api.dialects.field_types import Count, Messages, Object, Stops, ToolList, unreadable
from octavo.api.dialects.fields import Asking, Sampling
from octavo.api.dialects.thinking import ThinkingFields
from octavo.api.generation import GenerationRequest
from octavo.text.prompts import Conversation, EncodeJob, Json, Shape

# Claude Code's first system block is meant for Anthropic's billing. It differs in every
# conversation, so in a prompt it would keep all that follows from being found in the cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# On these words Claude Code takes the block out of its history. Otherwise it would send the block
# again as part of the user's next turn, which would be refused in the same way.
_REMOVAL_CUES = {"image": "Could not process image: ", "document": "Could not process PDF: "}


class OutputFormat(Schema):
    type: Literal["json_schema"]
    schema_: Object = Field(alias="schema")


class Effort(Schema):
    effort: str | None = None


class OutputConfig(Effort):
    ignored = frozenset({"task_budget"})

    format: OutputFormat | None = None


class Turn(Schema):
    role: Literal["user", "assistant", "system"]
    content: Content
    # Of a system message.
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: Effort = Effort()

    @classmethod
    def normalized(cls, body: Json) -> Json:
        """A system message may do no more than set the effort."""
        return {"content": []} | body if body.get("role") == "system" else body

    def translate(self) -> list[Json]:
        """To a template, each tool result is a message of its own."""
        messages: list[Json] = []
        own: Json = {}
        texts, thoughts = [], []
        for block in self.content:
            match block:
                case ThinkingBlock():
                    thoughts.append(block.thinking)
                case ToolUse():
                    call = fields.tool_call(block.id, block.name, block.input)
                    own.setdefault("tool_calls", []).append(call)
                case ToolResult():
                    result = {"content": text_of(block), "tool_call_id": block.tool_use_id}
                    messages.append({"role": "tool"} | result)
                case _:
                    texts.append(text_of(block))
        if any(thoughts):
            own["reasoning_content"] = "\n".join(filter(None, thoughts))
        if texts or own or not (messages or self.role == "system"):
            messages.append({"role": self.role, "content": "\n".join(texts)} | own)
        return messages

    def tool_changes(self) -> Iterator[ToolChange]:
        for block in self.content:
            if isinstance(block, ToolChange):
                yield block
            elif isinstance(block, Compaction):
                yield from block.tool_changes


class CountBody(ThinkingFields):
    ignored = frozenset(
        {"metadata", "service_tier", "cache_control", "context_management", "inference_geo"}
        | {"speed", "diagnostics", "fallbacks", "billing_policy", "server_timeout_minutes"}
    )
    unsupported: ClassVar = {
        "mcp_servers": ([],),
        "container": (),
        "compaction": (),
        "thread": ({"type": "create"},),
        "resumption": ({"type": "disabled"},),
    }

    model: str | None = None
    messages: Messages[Turn]
    system: Texts = []
    tools: ToolList[Definition] = []
    tool_choice: ToolMode = ToolMode()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None

    def job(self) -> EncodeJob:
        return EncodeJob(self._conversation(), answered=False)

    def _conversation(self) -> Conversation:
        messages = self._messages()
        last = messages[-1]
        prefilled = last["role"] == "assistant" and "tool_calls" not in last
        if prefilled and not last["content"] and len(messages) > 1:
            messages, prefilled = messages[:-1], False
        changes = (change for turn in self.messages for change in turn.tool_changes())
        return Conversation(
            messages,
            anthropic_tools.offer(self.tools, changes, self.tool_choice),
            "continued" if prefilled else "new turn",
            self._variables(),
        )

    def _messages(self) -> list[Json]:
        texts = (_BILLING_HEADER.sub("", block.text) for block in self.system)
        system = "\n".join(filter(None, texts))
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        users = [place for place, turn in enumerate(self.messages) if turn.role == "user"]
        if users:
            self._check_new_input(users[-1])
        for place, turn in enumerate(self.messages):
            if turn.clear_at == "never" or not users or place >= users[-1]:
                messages += turn.translate()
        if not messages:
            raise refusal("messages", "none has any content")
        return messages

    def _check_new_input(self, place: int) -> None:
        """Refuses what the user is asking about right now, if the model cannot read it."""
        content = self.messages[place].content
        if any(isinstance(block, ToolResult) for block in content):
            return  # Claude Code puts a file that a tool has read beside the tool's result
        for block in content:
            for kind in unreadable_types(block):
                reason = _REMOVAL_CUES.get(kind, "") + unreadable(kind)
                raise refusal(f"messages[{place}].content", reason)

    def _variables(self) -> Json:
        variables: Json = {"enable_thinking": False}  # unless the request turns it on
        for config in (self.output_config, *(turn.output_config for turn in self.messages)):
            if config.effort:
                variables["reasoning_effort"] = config.effort
        return variables | self.template_variables()


class MessagesBody(CountBody, Asking, Sampling):
    max_tokens: Count | None = None
    stop_sequences: Stops = ()
    stream: bool = False

    def translate(self) -> list[GenerationRequest]:
        form = self.output_config.format or self.output_format
        request = self.request(
            self._conversation(),
            max_tokens=self.max_tokens,
            shape=Shape("json", form.schema_, "output_config.format") if form else None,
            stops=self.stop_sequences or self.stop,
        )
        return [request]
