"""Reads a chat history, in the forms that clients replay, into messages for the chat template.

A client sends its whole history on every turn, so refusing an old message would end the
conversation. What the model cannot read is refused only in the turn that is being answered.
"""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, TypeAdapter, WithJsonSchema

from octavo.api.body import Schema
from octavo.api.protocols.common import fields, placeholders
from octavo.api.protocols.common.field_types import unreadable
from octavo.api.protocols.openai.tools import CUSTOM_INPUT
from octavo.errors import invalid_field
from octavo.tokenizer.types import Json

_ROLES = {"developer": "system", "function": "tool"}
_THOUGHTS = "thinking", "reasoning", "reasoning_text", "reasoning_content", "redacted_thinking"
_THOUGHT_KEYS = "thinking", "reasoning", "text", "content", "summary"
_CALLS = "tool_use", "tool_call", "function_call"
_DOCUMENTS = "file", "document"  # which may come as their text
_CONTENT_SCHEMA = TypeAdapter(str | list[Json]).json_schema()  # the usual forms, for OpenAPI


@dataclass
class Content:
    """A message's content, sorted by kind."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    results: list[Json] = field(default_factory=list)  # messages of the role `tool`
    unreadable: list[str] = field(default_factory=list)  # the types of parts that became notes

    def add(self, part: Any) -> None:
        """Adds a string, a part or a list of those."""
        if isinstance(part, list) and all(isinstance(each, str | dict) for each in part):
            for each in part:
                self.add(each)
        elif isinstance(part, str):
            self.texts.append(part)
        elif isinstance(part, dict) and (kind := placeholders.type_of(part)):
            self._add_part(kind, part)
        else:
            raise ValueError("Input should be a string, or a list of parts that each have a type")

    def add_note(self, part: Json) -> None:
        self.unreadable.append(part["type"])
        self.texts.append(placeholders.Unknown.model_validate(part).note())

    def _add_part(self, kind: str, part: Json) -> None:
        key = placeholders.TEXT_KEYS.get(kind, "text")
        if kind in _THOUGHTS:
            self.thoughts.append(_thought_in(part))
        elif kind in _CALLS:
            call_id = part.get("call_id") or part.get("id") or ""
            arguments = _arguments(part.get("input") or part.get("args") or part.get("arguments"))
            self.calls.append(fields.tool_call(str(call_id), str(part.get("name", "")), arguments))
        elif kind == "tool_result":
            text = "Error: " if part.get("is_error") else ""
            text += placeholders.result_text(part.get("content"))
            call_id = str(part.get("tool_use_id", ""))
            self.results.append({"role": "tool", "content": text, "tool_call_id": call_id})
        elif kind in placeholders.MEDIA_TYPES and not (kind in _DOCUMENTS and part.get("text")):
            self.add_note({"type": kind})
        elif isinstance(own := part.get(key, placeholders.resource_text(part)), str):
            self.texts.append(own)
        elif kind not in placeholders.TEXT_KEYS:
            self.add_note(part)
        elif part.get(key) is not None or part.keys() - {"type", key}:
            raise ValueError(f'a part of type "{kind}" should have a string under "{key}"')


class CalledFunction(Schema):
    ignored = frozenset({"parsed_arguments"})

    name: str = ""
    arguments: Any = ""  # JSON text, or the object itself


class CalledCustomTool(Schema):
    name: str
    input: str = ""


class ToolCall(Schema):
    ignored = frozenset({"index", "type", "extra_content"})

    id: Annotated[str, Field(coerce_numbers_to_str=True)] = ""
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None

    @classmethod
    def normalized(cls, body: Json) -> Json:
        """Some clients put the name and the arguments beside the id."""
        if "name" in body and not body.keys() & {"function", "custom"}:
            arguments = body.get("arguments", body.get("args"))
            return {
                "id": body.get("id", ""),
                "function": {"name": body["name"], "arguments": arguments},
            }
        return body if "custom" in body else {"function": [], **body}  # the error names it

    def translate(self) -> Json:
        if self.custom:
            return fields.tool_call(self.id, self.custom.name, {CUSTOM_INPUT: self.custom.input})
        assert self.function
        return fields.tool_call(self.id, self.function.name, _arguments(self.function.arguments))


class ChatFields(Schema):
    # What stands beside a chat message's content. Converted histories bring it to other routes.
    unsupported: ClassVar = {"function_call": (), "images": ([],), "audio": ()}

    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    reasoning_content: str = ""


class Message(Schema):
    ignored = frozenset({"annotations", "parsed", "provider_specific_fields", "cache_control"})
    unsupported: ClassVar = {"tools": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[Any, WithJsonSchema(_CONTENT_SCHEMA)] = None
    refusal: str = ""
    name: str | None = None
    tool_call_id: Annotated[str, Field(coerce_numbers_to_str=True)] = ""
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    function_call: CalledFunction | None = None
    audio: Any = None
    images: Any = None
    # The same thought, as vLLM, Ollama, OpenRouter and LiteLLM spell it.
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
        return self.role == "assistant" and (self.prefix or self.partial)

    def read(self) -> Content:
        """Everything that it says, whether in `content` or in a field beside it."""
        content = Content()
        if self.role in ("tool", "function"):
            content.texts.append(placeholders.result_text(self.content))
        elif self.content is not None:
            content.add(self.content)
        if self.refusal and self.refusal not in content.texts:
            content.texts = [*filter(None, content.texts), self.refusal]
        if self.images:
            content.add_note({"type": "image"})
        if self.audio:
            content.add_note({"type": "audio"})
        beside = self.reasoning_content, self.reasoning, self.thinking
        thoughts = map(_thought_in, (*beside, self.reasoning_details, self.thinking_blocks))
        if (thought := next(filter(None, thoughts), None)) and thought not in content.thoughts:
            content.thoughts.insert(0, thought)
        if self.role != "assistant":  # templates show only the assistant's thoughts
            content.texts, content.thoughts = [*filter(None, content.thoughts), *content.texts], []
        calls = [call.translate() for call in self.tool_calls]
        listed = {call["id"] for call in calls}  # LangChain repeats them as parts
        content.calls = calls + [call for call in content.calls if call["id"] not in listed]
        return content


def translate(messages: list[Message]) -> list[Json]:
    translated: list[Json] = []
    question, function_call_id = _open_question(messages), ""
    for place, message in enumerate(messages):
        try:
            content = message.read()
        except ValueError as error:
            raise invalid_field(f"messages[{place}].content", str(error)) from None
        if place == question and content.unreadable and not content.results:
            raise invalid_field(f"messages[{place}].content", unreadable(content.unreadable[0]))
        if (called := message.function_call) and called.name and not content.calls:
            function_call_id = f"call_{place}"  # this older form has no ids
            arguments = _arguments(called.arguments)
            content.calls.append(fields.tool_call(function_call_id, called.name, arguments))
        answers = function_call_id if message.role == "function" else ""
        optional = {
            "name": message.name,
            "tool_call_id": message.tool_call_id or answers,
            "reasoning_content": "\n".join(filter(None, content.thoughts)),
            "tool_calls": content.calls,
        }
        own = {"role": _ROLES.get(message.role, message.role), "content": "\n".join(content.texts)}
        translated += content.results
        if content.texts or content.calls or not content.results:
            translated.append(own | {key: value for key, value in optional.items() if value})
    return translated


def _open_question(messages: list[Message]) -> int | None:
    """The place of the last user message, unless tool results follow it or come just before it.

    A tool's message cannot hold an image, so agents pass that on in a user message.
    """
    question = None
    for place in reversed(range(len(messages))):
        role = messages[place].role
        if role in ("tool", "function"):
            return None
        if question is None and role == "user":
            question = place
        elif question is not None and role == "assistant":
            break
    return question


def _thought_in(value: Any) -> str:
    """The readable text of a thought. An encrypted one has none."""
    if isinstance(value, dict):
        return next(filter(None, (_thought_in(value.get(key)) for key in _THOUGHT_KEYS)), "")
    if isinstance(value, list):
        return "\n".join(filter(None, map(_thought_in, value)))
    return value if isinstance(value, str) else ""


def _arguments(given: Any) -> Json:
    return fields.read_arguments(given if isinstance(given, str) else json.dumps(given))
