"""Anthropic's /v1/messages."""

import re
from collections.abc import Iterator
from typing import ClassVar, Literal

from octavo.api.protocols.anthropic import tools as anthropic_tools
from octavo.api.protocols.anthropic.content_blocks import (
    Compaction,
    Content,
    Texts,
    ThinkingBlock,
    ToolResult,
    ToolUse,
    text_of,
    unreadable_types,
)
from octavo.api.protocols.anthropic.tools import Definition, ToolChange, ToolMode
from octavo.api.protocols.common import fields
from octavo.api.protocols.common.field_types import Count, Messages, Stops, ToolList, unreadable
from octavo.api.protocols.common.fields import Asking, Sampling
from octavo.api.protocols.common.output_format import Effort, OutputFormat
from octavo.api.protocols.common.thinking import ThinkingFields
from octavo.api.protocols.openai.messages import ChatFields
from octavo.errors import invalid_field
from octavo.frontend.types import GenerationRequest
from octavo.tokenizer.types import Conversation, EncodeJob, Json

# Claude Code's first system block is meant for Anthropic's billing. It differs in every
# conversation, so in a prompt it would keep all that follows from being found in the cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# On these words Claude Code takes the block out of its history. Otherwise it would send the block
# again as part of the user's next turn, which would be refused in the same way.
_REMOVAL_CUES = {"image": "Could not process image: ", "document": "Could not process PDF: "}


class Turn(ChatFields):
    role: Literal["user", "assistant", "system"]
    content: Content
    # Of a system message.
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: Effort = Effort()

    @classmethod
    def normalized(cls, body: Json) -> Json:
        """A system message may do no more than set the effort, and an assistant's only call."""
        optional = body.get("role") == "system" or body.get("tool_calls")
        return {"content": []} | body if optional else body

    def translate(self) -> list[Json]:
        """To a template, each tool result is a message of its own."""
        messages: list[Json] = []
        texts, thoughts, calls = [], [], []
        for block in self.content:
            match block:
                case ThinkingBlock():
                    thoughts.append(block.thinking)
                case ToolUse():
                    calls.append(fields.tool_call(block.id, block.name, block.input))
                case ToolResult():
                    result = {"content": text_of(block), "tool_call_id": block.tool_use_id}
                    messages.append({"role": "tool"} | result)
                case _:
                    texts.append(text_of(block))
        listed = {call["id"] for call in calls}  # a history may have them in both forms
        calls += [call.translate() for call in self.tool_calls if call.id not in listed]
        own: Json = {"tool_calls": calls} if calls else {}
        if thought := "\n".join(filter(None, thoughts)) or self.reasoning_content:
            own["reasoning_content"] = thought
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
    parallel_tool_calls: bool = True
    output_format: OutputFormat | None = None

    def job(self) -> EncodeJob:
        return EncodeJob(self._conversation(), answered=False)

    def _conversation(self) -> Conversation:
        messages = self._messages()
        last = messages[-1]
        prefilled = last["role"] == "assistant" and "tool_calls" not in last
        if prefilled and not (last["content"] or "reasoning_content" in last) and len(messages) > 1:
            messages, prefilled = messages[:-1], False
        changes = (change for turn in self.messages for change in turn.tool_changes())
        return Conversation(
            messages,
            anthropic_tools.offer(self.tools, changes, self.tool_choice, self.parallel_tool_calls),
            "continued" if prefilled else "new turn",
            self.template_variables(),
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
            raise invalid_field("messages", "none has any content")
        return messages

    def _check_new_input(self, place: int) -> None:
        """Refuses what the user is asking about right now, if the model cannot read it."""
        for turn in reversed(self.messages[: place + 1]):
            if turn.role == "assistant":
                break
            if any(isinstance(block, ToolResult) for block in turn.content):
                return  # Claude Code puts a file that a tool has read beside the tool's result
        for block in self.messages[place].content:
            for kind in unreadable_types(block):
                reason = _REMOVAL_CUES.get(kind, "") + unreadable(kind)
                raise invalid_field(f"messages[{place}].content", reason)

    def template_defaults(self) -> tuple[bool | None, str | None]:
        """Thinking is off unless it has a budget, and the latest effort holds."""
        efforts = (turn.output_config.effort for turn in reversed(self.messages))
        return bool(self.requested_budget()), next(filter(None, efforts), self.output_config.effort)


class MessagesBody(CountBody, Asking, Sampling):
    max_tokens: Count | None = None
    stop_sequences: Stops = ()
    stream: bool = False

    def translate(self) -> list[GenerationRequest]:
        request = self.request(
            self._conversation(),
            max_tokens=self.max_tokens,
            shape=self.output_format.shape("output_format") if self.output_format else None,
            stops=self.stop_sequences or self.stop,
        )
        return [request]
