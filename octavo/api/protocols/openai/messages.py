"""Translates a chat history, in the forms that clients replay, into the chat template's messages.

A client sends its whole history on every turn, so refusing an old message would end the
conversation. What the model cannot read is refused only in the turn that is being answered.
"""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, TypeAdapter, WithJsonSchema

from octavo.api.body import Schema
from octavo.api.protocols.common import placeholders
from octavo.api.protocols.common.field_types import FailFastList
from octavo.api.protocols.common.images import IMAGE_TYPES, Images
from octavo.api.protocols.common.tools import CUSTOM_INPUT, read_arguments, tool_call, tool_result
from octavo.errors import invalid_field
from octavo.tokenizer.types import Json

_ROLES = {"developer": "system", "function": "tool"}
_REASONING_TYPES = {"reasoning", "reasoning_text", "reasoning_content"}
_REASONING_TYPES |= {"thinking", "redacted_thinking"}  # Anthropic's
_REASONING_KEYS = "thinking", "reasoning", "text", "content", "summary"
_CALL_TYPES = "tool_use", "tool_call", "function_call"
_DOCUMENT_TYPES = "file", "document"  # which may come as their text
_BAD_CONTENT = "Input should be a string, or a list of parts that each have a type"
_CONTENT_SCHEMA = TypeAdapter(str | list[Json]).json_schema()  # the usual forms, for OpenAPI


@dataclass
class SortedContent:
    """A message's content, sorted by kind."""

    images: Images  # of the whole conversation
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    results: list[Json] = field(default_factory=list)  # messages of the role `tool`
    unreadable: list[str] = field(default_factory=list)  # the types of parts that became notes

    def add(self, content: Any) -> None:
        """Adds a string, a part or a list of those."""
        for part in placeholders.parts_of(content):
            if isinstance(part, str):
                self.texts.append(part)
            elif isinstance(part, dict) and (kind := placeholders.type_of(part)):
                self._add_part(kind, part)
            else:
                raise ValueError(_BAD_CONTENT)

    def add_note(self, part: Json) -> None:
        """Adds a placeholder for a part that the model cannot read."""
        self.unreadable.append(part["type"])
        self.texts.append(placeholders.Unknown.model_validate(part).note(self.images))

    def _add_part(self, kind: str, part: Json) -> None:
        key = placeholders.TEXT_KEYS.get(kind, "text")
        is_readable_document = kind in _DOCUMENT_TYPES and part.get("text")
        if kind in _REASONING_TYPES:
            self.reasoning.append(_reasoning_text(part))
        elif kind in _CALL_TYPES:
            call_id = part.get("call_id") or part.get("id") or ""
            arguments = _arguments(part.get("input") or part.get("args") or part.get("arguments"))
            self.calls.append(tool_call(str(call_id), str(part.get("name", "")), arguments))
        elif kind == "tool_result":
            text = placeholders.result_text(part.get("content"), self.images)
            text = self.images.after("Error: ", text) if part.get("is_error") else text
            self.results.append(tool_result(str(part.get("tool_use_id", "")), text))
        elif kind in IMAGE_TYPES:
            self.texts.append(self.images.add(part))
        elif kind in placeholders.MEDIA_TYPES and not is_readable_document:
            self.add_note({"type": kind})
        elif isinstance(own := part.get(key, placeholders.resource_text(part)), str):
            self.texts.append(own)
        elif kind not in placeholders.TEXT_KEYS:
            self.add_note(part)
        elif part.get(key) is not None or part.keys() - {"type", key}:
            raise ValueError(f'a part of type "{kind}" should have a string under "{key}"')


class CalledFunction(Schema):
    """The function of a tool call in the history."""

    ignored = frozenset({"parsed_arguments"})

    name: str = ""
    arguments: Any = ""  # JSON text, or the object itself


class CalledCustomTool(Schema):
    """The custom tool of a tool call in the history, with its free-text input."""

    name: str
    input: str = ""


class ToolCall(Schema):
    """An entry of an assistant message's `tool_calls`."""

    ignored = frozenset({"index", "type", "extra_content"})

    id: Annotated[str, Field(coerce_numbers_to_str=True)] = ""
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None

    @classmethod
    def normalized(cls, body: Json) -> Json:
        """Moves a name and arguments that a client has put beside the id under `function`."""
        if "name" in body and not body.keys() & {"function", "custom"}:
            arguments = body.get("arguments", body.get("args"))
            function = {"name": body["name"], "arguments": arguments}
            return {"id": body.get("id", ""), "function": function}
        # A missing `function` is made invalid, so that the error names it.
        return body if "custom" in body else {"function": [], **body}

    def translate(self) -> Json:
        """Returns the call in the chat template's form."""
        if self.custom:
            return tool_call(self.id, self.custom.name, {CUSTOM_INPUT: self.custom.input})
        assert self.function
        return tool_call(self.id, self.function.name, _arguments(self.function.arguments))


class ChatFields(Schema):
    """Fields of a chat message that also reach other routes, in histories converted from chat."""

    unsupported: ClassVar = {"function_call": (), "images": ([],), "audio": ()}

    tool_calls: FailFastList[ToolCall] = []
    reasoning_content: str = ""


class Message(Schema):
    """One message of a chat, with the extra fields that clients and other servers add."""

    ignored = frozenset({"annotations", "parsed", "provider_specific_fields", "cache_control"})
    unsupported: ClassVar = {"tools": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[Any, WithJsonSchema(_CONTENT_SCHEMA)] = None
    refusal: str = ""
    name: str | None = None
    tool_call_id: Annotated[str, Field(coerce_numbers_to_str=True)] = ""
    tool_calls: FailFastList[ToolCall] = []
    function_call: CalledFunction | None = None
    audio: Any = None
    images: Any = None
    # The same reasoning, as vLLM, Ollama, OpenRouter and LiteLLM spell it.
    reasoning_content: Any = None
    reasoning: Any = None
    thinking: Any = None
    reasoning_details: Any = None
    thinking_blocks: Any = None
    # Ask to continue this message, as with DeepSeek and Kimi.
    prefix: bool = False
    partial: bool = False

    @property
    def is_prefix(self) -> bool:
        """Whether the client asks for this message to be continued."""
        return self.role == "assistant" and (self.prefix or self.partial)

    def read(self, images: Images) -> SortedContent:
        """Returns everything that the message says, in `content` or in a field beside it."""
        content = SortedContent(images)
        if self.role in ("tool", "function"):
            content.texts.append(placeholders.result_text(self.content, images))
        elif self.content is not None:
            content.add(self.content)
        if self.refusal and self.refusal not in content.texts:
            content.texts = [*filter(None, content.texts), self.refusal]
        for image in placeholders.parts_of(self.images or []):  # as Ollama and OpenRouter have them
            content.texts.append(images.add(image if isinstance(image, dict) else {"data": image}))
        if self.audio:
            content.add_note({"type": "audio"})
        beside = self.reasoning_content, self.reasoning, self.thinking
        texts = map(_reasoning_text, (*beside, self.reasoning_details, self.thinking_blocks))
        reasoning = next(filter(None, texts), None)
        if reasoning and reasoning not in content.reasoning:
            content.reasoning.insert(0, reasoning)
        if self.role != "assistant":  # templates show only the assistant's reasoning
            content.texts[:0] = filter(None, content.reasoning)
            content.reasoning = []
        calls = [call.translate() for call in self.tool_calls]
        listed = {call["id"] for call in calls}  # LangChain repeats them as parts
        content.calls = calls + [call for call in content.calls if call["id"] not in listed]
        return content


def to_template_messages(messages: list[Message], images: Images) -> list[Json]:
    """Returns the chat template's messages. Each tool result becomes a message of its own."""
    translated: list[Json] = []
    question, function_call_id = _new_user_message(messages), ""
    for index, message in enumerate(messages):
        try:
            content = message.read(images)
        except ValueError as error:
            raise invalid_field(f"messages[{index}].content", str(error)) from None
        if index == question and not content.results:
            images.require("\n".join(content.texts), f"messages[{index}].content")
            if content.unreadable:
                reason = placeholders.unreadable_reason(content.unreadable[0])
                raise invalid_field(f"messages[{index}].content", reason)
        called = message.function_call
        if called and called.name and not content.calls:
            function_call_id = f"call_{index}"  # this older form has no ids
            arguments = _arguments(called.arguments)
            content.calls.append(tool_call(function_call_id, called.name, arguments))
        answered_id = function_call_id if message.role == "function" else ""
        optional = {
            "name": message.name,
            "tool_call_id": message.tool_call_id or answered_id,
            "reasoning_content": "\n".join(filter(None, content.reasoning)),
            "tool_calls": content.calls,
        }
        own = {"role": _ROLES.get(message.role, message.role), "content": "\n".join(content.texts)}
        translated += content.results
        if content.texts or content.calls or not content.results:
            translated.append(own | {key: value for key, value in optional.items() if value})
    return translated


def _new_user_message(messages: list[Message]) -> int | None:
    """Returns the last user message's index, or None if tool results follow or just precede it.

    A tool's message cannot hold an image, so agents pass one on in a user message.
    """
    question = None
    for index in reversed(range(len(messages))):
        role = messages[index].role
        if role in ("tool", "function"):
            return None
        if question is None and role == "user":
            question = index
        elif question is not None and role == "assistant":
            break
    return question


def _reasoning_text(value: Any) -> str:
    """Returns the readable text of a reasoning field or part. An encrypted one has none."""
    if isinstance(value, dict):
        return next(filter(None, (_reasoning_text(value.get(key)) for key in _REASONING_KEYS)), "")
    if isinstance(value, list):
        return "\n".join(filter(None, map(_reasoning_text, value)))
    return value if isinstance(value, str) else ""


def _arguments(given: Any) -> Json:
    """Returns a call's arguments as an object, whether they came as JSON text or as JSON."""
    return read_arguments(given if isinstance(given, str) else json.dumps(given))
