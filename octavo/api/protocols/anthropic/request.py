"""Translates the requests of Anthropic's /v1/messages and /v1/messages/count_tokens."""

import re
from collections.abc import Iterator
from typing import ClassVar, Literal

from octavo.api.protocols.anthropic import content_blocks
from octavo.api.protocols.anthropic.content_blocks import ToolResult, ToolUse, text_of
from octavo.api.protocols.anthropic.tools import (
    Definition,
    MessagesToolChoice,
    ToolChange,
    resolve_tools,
)
from octavo.api.protocols.common.field_types import Messages, Positive, Stops, ToolList
from octavo.api.protocols.common.generation import GenerationBody, SamplingFields
from octavo.api.protocols.common.images import Images
from octavo.api.protocols.common.placeholders import unreadable_reason
from octavo.api.protocols.common.structured_output import Effort, OutputFormat
from octavo.api.protocols.common.thinking import ThinkingFields
from octavo.api.protocols.common.tools import tool_call, tool_result
from octavo.api.protocols.openai.messages import ChatFields
from octavo.errors import invalid_field
from octavo.frontend.types import GenerationRequest
from octavo.tokenizer.types import Conversation, EncodeJob, Json

# Claude Code's first system block is meant for Anthropic's billing. It differs in every
# conversation, so in a prompt it would keep all that follows from being found in the cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# On these words Claude Code takes the block out of its history. Otherwise it would send the block
# again as part of the user's next turn, which would be refused in the same way.
_REMOVAL_CUES = {"document": "Could not process PDF: "}  # api/errors.py has that for an image


class Turn(ChatFields):
    """One entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: content_blocks.Content
    # These two apply to a system message.
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: Effort = Effort()

    @classmethod
    def normalized(cls, body: Json) -> Json:
        """Makes `content` optional in a system message, and in a message that has `tool_calls`."""
        optional = body.get("role") == "system" or body.get("tool_calls")
        return {"content": []} | body if optional else body

    def translate(self, images: Images) -> list[Json]:
        """Returns the chat template's messages. Each tool result is a message of its own."""
        messages: list[Json] = []
        texts, reasoning_texts, calls = [], [], []
        for block in self.content:
            match block:
                case content_blocks.ThinkingBlock():
                    reasoning_texts.append(block.thinking)
                case ToolUse():
                    calls.append(tool_call(block.id, block.name, block.input))
                case ToolResult():
                    messages.append(tool_result(block.tool_use_id, text_of(block, images)))
                case _:
                    texts.append(text_of(block, images))
        listed = {call["id"] for call in calls}  # a history may have them in both forms
        calls += [call.translate() for call in self.tool_calls if call.id not in listed]
        own: Json = {"tool_calls": calls} if calls else {}
        if reasoning := "\n".join(filter(None, reasoning_texts)) or self.reasoning_content:
            own["reasoning_content"] = reasoning
        if texts or own or not (messages or self.role == "system"):
            messages.append({"role": self.role, "content": "\n".join(texts)} | own)
        return messages

    def tool_changes(self) -> Iterator[ToolChange]:
        """Yields the additions and removals of tools in this turn."""
        for block in self.content:
            if isinstance(block, ToolChange):
                yield block
            elif isinstance(block, content_blocks.Compaction):
                yield from block.tool_changes


class CountTokensBody(ThinkingFields):
    """The body of /v1/messages/count_tokens: the fields that decide the prompt."""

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
    system: content_blocks.Texts = []
    tools: ToolList[Definition] = []
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    parallel_tool_calls: bool = True
    output_format: OutputFormat | None = None

    def job(self) -> EncodeJob:
        """Returns the tokenizer's job, which may be longer than the context."""
        return EncodeJob(self._conversation(), for_generation=False)

    def _conversation(self) -> Conversation:
        images = Images()
        messages = self._messages(images)
        last = messages[-1]
        prefilled = last["role"] == "assistant" and "tool_calls" not in last
        # An assistant's last message is continued, unless it is empty and can be dropped.
        if prefilled and not (last["content"] or "reasoning_content" in last) and len(messages) > 1:
            messages, prefilled = messages[:-1], False
        changes = (change for turn in self.messages for change in turn.tool_changes())
        return Conversation(
            messages,
            resolve_tools(self.tools, changes, self.tool_choice, self.parallel_tool_calls),
            "continued" if prefilled else "new turn",
            self.template_variables(),
            images,
        )

    def _messages(self, images: Images) -> list[Json]:
        """Returns the chat template's messages, without the system messages that have expired."""
        texts = (_BILLING_HEADER.sub("", block.text) for block in self.system)
        system = "\n".join(filter(None, texts))
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        users = [index for index, turn in enumerate(self.messages) if turn.role == "user"]
        question = users[-1] if users and self._is_new_input(users[-1]) else None
        for index, turn in enumerate(self.messages):
            if turn.clear_at == "never" or not users or index >= users[-1]:
                messages += turn.translate(images)
            if index == question:
                self._require_readable(index)
                images.require(messages[-1]["content"], f"messages[{index}].content")
        if not messages:
            raise invalid_field("messages", "none has any content")
        return messages

    def _is_new_input(self, index: int) -> bool:
        """Whether the user wrote this turn. Claude Code puts a tool's file beside its result."""
        for turn in reversed(self.messages[: index + 1]):
            if turn.role == "assistant":
                break
            if any(isinstance(block, ToolResult) for block in turn.content):
                return False
        return True

    def _require_readable(self, index: int) -> None:
        for block in self.messages[index].content:
            for kind in content_blocks.unreadable_types(block):
                reason = _REMOVAL_CUES.get(kind, "") + unreadable_reason(kind)
                raise invalid_field(f"messages[{index}].content", reason)

    def template_defaults(self) -> tuple[bool | None, str | None]:
        """Leaves thinking off unless it has a budget, and takes the latest effort."""
        efforts = (turn.output_config.effort for turn in reversed(self.messages))
        return bool(self.requested_budget()), next(filter(None, efforts), self.output_config.effort)


class MessagesBody(CountTokensBody, GenerationBody, SamplingFields):
    """The body of /v1/messages."""

    max_tokens: Positive | None = None
    stop_sequences: Stops = ()
    stream: bool = False

    def translate(self) -> list[GenerationRequest]:
        conversation, stops = self._conversation(), self.stop_sequences or self.stop
        given = self.output_format
        output = given.structured_output("output_format") if given else None
        return [self.request(conversation, self.max_tokens, output, stops=stops)]
