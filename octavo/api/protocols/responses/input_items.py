"""The input items of /v1/responses, and the chat messages that they become."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from octavo.api.body import Schema
from octavo.api.protocols.common import fields
from octavo.api.protocols.common.field_types import Object, ToolList, unreadable
from octavo.api.protocols.common.output_format import ResponseFormat
from octavo.api.protocols.common.placeholders import Unknown, by_type, result_text
from octavo.api.protocols.common.thinking import ReasoningObject
from octavo.api.protocols.openai.messages import ChatFields
from octavo.api.protocols.openai.tools import CUSTOM_INPUT
from octavo.api.protocols.responses.tools import (
    TOOL_SEARCH,
    Definition,
    ToolSet,
    ToolUpdate,
    full_name,
)
from octavo.errors import invalid_field
from octavo.tokenizer.types import Json

_TEXTS = {"text", "input_text", "output_text", "summary_text", "reasoning_text"}


class TextPart(Schema):
    ignored = frozenset({"type", "annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})

    text: str


class RefusalPart(Schema):
    ignored = frozenset({"type"})

    text: str = Field(alias="refusal")


def _part_tag(part: Any) -> str:
    tag = by_type(_TEXTS | {"refusal"}, default="text")(part)
    return "text" if tag in _TEXTS else tag


def _as_parts(content: object) -> object:
    if isinstance(content, str):
        return [{"text": content}]
    return [content] if isinstance(content, dict) else content


_PartList = Annotated[
    list[
        Annotated[
            Annotated[TextPart, Tag("text")]
            | Annotated[RefusalPart, Tag("refusal")]
            | Annotated[Unknown, Tag("unknown")],
            Discriminator(_part_tag),
        ]
    ],
    Field(fail_fast=True),
]
Parts = Annotated[_PartList, BeforeValidator(_as_parts, str | _PartList)]


class TextFormat(ResponseFormat):
    name: str = "response"
    description: str | None = None


class TextOptions(Schema):
    ignored = frozenset({"verbosity"})

    format: TextFormat = TextFormat(type="text")


class Item(Schema):
    ignored = frozenset(
        {"id", "status", "phase", "encrypted_content", "caller", "created_by", "execution"}
        | {"parsed_arguments", "internal_chat_message_metadata_passthrough"}
    )


class InputMessage(Item, ChatFields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts = []


class FunctionCall(Item):
    type: Literal["function_call"]
    call_id: str = ""
    name: str
    namespace: str | None = None
    arguments: str | Object = ""


class CustomCall(Item):
    type: Literal["custom_tool_call"]
    call_id: str = ""
    name: str
    namespace: str | None = None
    input: str = ""


class SearchCall(Item):
    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: str | Object = ""


class CallOutput(Item):
    ignored = frozenset({"name", "namespace"})

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Any = None  # a string, parts, or any JSON


class SearchOutput(Item):
    type: Literal["tool_search_output"]
    call_id: str = ""
    tools: ToolList[Definition] = []


class AdditionalTools(Item):
    ignored = frozenset({"role"})

    type: Literal["additional_tools"]
    tools: ToolList[Definition]


class ConfigurationUpdate(Item):
    type: Literal["configuration_update"]
    reasoning: ReasoningObject = ReasoningObject()
    text: TextOptions | None = None
    tools: ToolUpdate = ToolUpdate()


class Reasoning(Item):
    type: Literal["reasoning"]
    content: Parts = []
    summary: Parts = []


class ItemReference(Schema):
    type: Literal["item_reference"] = "item_reference"
    id: str


_tag_of_type = by_type(
    {"message", "function_call", "custom_tool_call", "tool_search_call", "function_call_output"}
    | {"custom_tool_call_output", "tool_search_output", "additional_tools", "reasoning"}
    | {"configuration_update", "item_reference"},
    default="message",
)


def _item_tag(item: Any) -> str:
    only_an_id = isinstance(item, dict) and [k for k, v in item.items() if v is not None] == ["id"]
    return "item_reference" if only_an_id else _tag_of_type(item)


InputItem = Annotated[
    Annotated[InputMessage, Tag("message")]
    | Annotated[FunctionCall, Tag("function_call")]
    | Annotated[CustomCall, Tag("custom_tool_call")]
    | Annotated[SearchCall, Tag("tool_search_call")]
    | Annotated[CallOutput, Tag("function_call_output")]
    | Annotated[CallOutput, Tag("custom_tool_call_output")]
    | Annotated[SearchOutput, Tag("tool_search_output")]
    | Annotated[AdditionalTools, Tag("additional_tools")]
    | Annotated[ConfigurationUpdate, Tag("configuration_update")]
    | Annotated[Reasoning, Tag("reasoning")]
    | Annotated[ItemReference, Tag("item_reference")]
    | Annotated[Unknown, Tag("unknown")],
    Discriminator(_item_tag),
]


def to_messages(items: list[InputItem], tools: ToolSet) -> list[Json]:
    """Translates the items, and applies to `tools` the changes that they make.

    An assistant's reasoning, text and calls are items here, and one message to a template.
    """
    _check_new_input(items)
    messages: list[Json] = []  # each `content` is a list of texts, until the end

    def turn(unless_it_has: str = "") -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or last.get(unless_it_has):
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    def call(call_id: str, name: str, arguments: str | Json) -> None:
        arguments = fields.read_arguments(arguments) if isinstance(arguments, str) else arguments
        turn().setdefault("tool_calls", []).append(fields.tool_call(call_id, name, arguments))

    def result(call_id: str, text: str) -> None:
        messages.append({"role": "tool", "content": [text], "tool_call_id": call_id})

    for place, item in enumerate(items):
        field = f"input[{place}]"
        match item:
            case InputMessage(role="assistant"):
                if item.reasoning_content:
                    turn(unless_it_has="role")["reasoning_content"] = item.reasoning_content
                turn()["content"].append(_text(item.content))
                for each in item.tool_calls:
                    turn().setdefault("tool_calls", []).append(each.translate())
            case InputMessage():
                role = "user" if item.role == "user" else "system"
                messages.append({"role": role, "content": [_text(item.content)]})
            case FunctionCall():
                call(item.call_id, full_name(item.namespace, item.name), item.arguments)
            case CustomCall():
                call(item.call_id, full_name(item.namespace, item.name), {CUSTOM_INPUT: item.input})
            case SearchCall():
                call(item.call_id, TOOL_SEARCH, item.arguments)
            case CallOutput():
                result(item.call_id, result_text(item.output))
            case SearchOutput():
                found = tools.define(item.tools, f"{field}.tools")
                result(item.call_id, f"Tools found: {', '.join(found) or 'none'}")
            case AdditionalTools():
                tools.define(item.tools, f"{field}.tools")
            case ConfigurationUpdate():
                tools.update(item.tools, f"{field}.tools")
            case Reasoning() if thought := _text(item.content or item.summary):
                turn(unless_it_has="role")["reasoning_content"] = thought
            case ItemReference() if not item.id.startswith("rs_"):  # a past thought can be spared
                raise invalid_field(
                    field, "nothing is stored, so send the item, not an item_reference"
                )
            case Unknown() if item.type.endswith("_call"):
                turn()["content"].append(item.note())
            case Unknown():
                messages.append({"role": "user", "content": [item.note()]})
    return [m | {"content": "\n".join(filter(None, m["content"]))} for m in messages]


def _text(parts: Parts) -> str:
    return "\n".join(p.note() if isinstance(p, Unknown) else p.text for p in parts)


def _check_new_input(items: list[InputItem]) -> None:
    """Refuses what the user is asking about right now, if the model cannot read it."""
    question: tuple[int, Parts] | None = None
    for place in reversed(range(len(items))):
        match item := items[place]:
            case Unknown(type="compaction_trigger") if not question:
                raise invalid_field(f"input[{place}]", "compaction_trigger is not supported")
            case InputMessage(role="user"):
                question = question or (place, item.content)
            case CallOutput() | SearchOutput():
                return  # agents pass a tool's image in a user message after the tool's output
            case InputMessage(role="assistant"):
                break
    if question:
        place, parts = question
        for part in parts:
            if isinstance(part, Unknown):
                raise invalid_field(f"input[{place}].content", unreadable(part.type))
