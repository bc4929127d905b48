"""Translates the input items of /v1/responses into the chat template's messages."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from octavo.api.body import UNNAMED, Schema, without_nulls
from octavo.api.protocols.common import placeholders
from octavo.api.protocols.common.field_types import FailFastList, JsonObject, ToolList
from octavo.api.protocols.common.images import Images
from octavo.api.protocols.common.placeholders import Unknown, result_text
from octavo.api.protocols.common.structured_output import ResponseFormat
from octavo.api.protocols.common.thinking import ReasoningObject
from octavo.api.protocols.common.tools import CUSTOM_INPUT, read_arguments, tool_call
from octavo.api.protocols.openai.messages import ChatFields
from octavo.api.protocols.responses.tools import Definition, ToolSet, ToolUpdate, full_name
from octavo.errors import invalid_field
from octavo.tokenizer.types import Json


class TextPart(Schema):
    """A part of an item's content that is text, of any of the API's text types."""

    ignored = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})

    type: Literal["text", "input_text", "output_text", "summary_text", "reasoning_text"] = "text"
    text: str


class RefusalPart(Schema):
    """A past refusal, which the model reads as text."""

    type: Literal["refusal"]
    text: str = Field(alias="refusal")


def _as_parts(content: object) -> object:
    """Reads a string, or a single part, as a list of parts."""
    if isinstance(content, str):
        return [{"text": content}]
    return [content] if isinstance(content, dict) else content


_Part = TextPart | RefusalPart | Unknown
_PartList = FailFastList[Annotated[_Part, placeholders.by_type(default="text")]]
Parts = Annotated[_PartList, BeforeValidator(_as_parts, str | _PartList)]


class TextFormat(ResponseFormat):
    """The `text.format` field, which asks for plain text or for JSON."""

    name: str = "response"
    description: str | None = None


class TextOptions(Schema):
    """The `text` field."""

    ignored = frozenset({"verbosity"})

    format: TextFormat = TextFormat(type="text")


class Item(Schema):
    """The base of the input items. It ignores the ids and statuses that clients send back."""

    ignored = frozenset(
        {"id", "status", "phase", "encrypted_content", "caller", "created_by", "execution"}
        | {"parsed_arguments", "internal_chat_message_metadata_passthrough"}
    )


class InputMessage(Item, ChatFields):
    """A message of any role."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts = []


class CallItem(Item):
    """The base of the items that are a tool call or its output."""

    call_id: str = ""  # pairs a call with its output


class FunctionCall(CallItem):
    """A past call of a function."""

    type: Literal["function_call"]
    name: str
    namespace: str | None = None
    arguments: Annotated[str, UNNAMED] | JsonObject = ""


class CustomCall(CallItem):
    """A past call of a custom tool, with its free-text input."""

    type: Literal["custom_tool_call"]
    name: str
    namespace: str | None = None
    input: str = ""


class SearchCall(CallItem):
    """A past call of the tool search."""

    type: Literal["tool_search_call"]
    arguments: Annotated[str, UNNAMED] | JsonObject = ""


class CallOutput(CallItem):
    """The result of a call of a function or a custom tool."""

    ignored = frozenset({"name", "namespace"})

    type: Literal["function_call_output", "custom_tool_call_output"]
    output: Any = None  # a string, parts, or any JSON


class SearchOutput(CallItem):
    """The tools that a tool search found, which the model may call from then on."""

    type: Literal["tool_search_output"]
    tools: ToolList[Definition] = []


class AdditionalTools(Item):
    """Tools that are added in mid-conversation."""

    ignored = frozenset({"role"})

    type: Literal["additional_tools"]
    tools: ToolList[Definition]


class ConfigurationUpdate(Item):
    """A change of the reasoning effort, the text format or the tools in mid-conversation."""

    type: Literal["configuration_update"]
    reasoning: ReasoningObject = ReasoningObject()
    text: TextOptions | None = None
    tools: ToolUpdate = ToolUpdate()


class Reasoning(Item):
    """The model's past reasoning, or its summary."""

    type: Literal["reasoning"]
    content: Parts = []
    summary: Parts = []


class ItemReference(Schema):
    """The id of a stored item. Nothing is stored here, so it is refused unless it is reasoning."""

    type: Literal["item_reference"] = "item_reference"
    id: str


def _mark_reference(item: Any) -> Any:
    """Gives its type to an item that has only an id, which makes it a reference."""
    only_an_id = isinstance(item, dict) and without_nulls(item).keys() == {"id"}
    return item | {"type": "item_reference"} if only_an_id else item


_Call = FunctionCall | CustomCall | SearchCall
_Change = SearchOutput | AdditionalTools | ConfigurationUpdate  # to the tools or the settings
_Item = InputMessage | _Call | CallOutput | _Change | Reasoning | ItemReference | Unknown
InputItem = Annotated[
    _Item, placeholders.by_type(default="message"), BeforeValidator(_mark_reference)
]


def to_template_messages(items: list[InputItem], tools: ToolSet, images: Images) -> list[Json]:
    """Returns the chat template's messages, and applies the items' changes to `tools`.

    An assistant's reasoning, text and calls are separate items here, and one message to a template.
    """
    question = _check_new_input(items)
    messages: list[Json] = []  # each `content` is a list of texts, until the end

    def add(role: str, text: str, **fields: Any) -> None:
        messages.append({"role": role, "content": [text], **fields})

    def assistant() -> Json:
        """Returns the assistant's message that is being gathered, or else begins one."""
        if not messages or messages[-1]["role"] != "assistant":
            add("assistant", "")
        return messages[-1]

    def add_call(call: Json) -> None:
        assistant().setdefault("tool_calls", []).append(call)

    for index, item in enumerate(items):
        field = f"input[{index}]"
        match item:
            case InputMessage(role="assistant"):
                if item.reasoning_content:
                    add("assistant", "", reasoning_content=item.reasoning_content)
                assistant()["content"].append(_text(item.content, images))
                for call in item.tool_calls:
                    add_call(call.translate())
            case InputMessage():
                text = _text(item.content, images)
                add("user" if item.role == "user" else "system", text)
                if index == question:
                    images.require(text, f"{field}.content")
            case FunctionCall() | CustomCall() | SearchCall():
                add_call(_translate_call(item))
            case CallOutput():
                add("tool", result_text(item.output, images), tool_call_id=item.call_id)
            case SearchOutput():
                found = tools.define(item.tools, f"{field}.tools")
                add("tool", f"Tools found: {', '.join(found) or 'none'}", tool_call_id=item.call_id)
            case AdditionalTools():
                tools.define(item.tools, f"{field}.tools")
            case ConfigurationUpdate():
                tools.update(item.tools, f"{field}.tools")
            case Reasoning() if reasoning := _text(item.content or item.summary, images):
                add("assistant", "", reasoning_content=reasoning)  # reasoning begins a new message
            case ItemReference() if not item.id.startswith("rs_"):  # past reasoning can be left out
                reason = "nothing is stored, so send the item, not an item_reference"
                raise invalid_field(field, reason)
            case Unknown() if item.type.endswith("_call"):
                assistant()["content"].append(item.note(images))
            case Unknown():
                add("user", item.note(images))
    return [m | {"content": "\n".join(filter(None, m["content"]))} for m in messages]


def _translate_call(call: _Call) -> Json:
    """Returns any kind of call as the call of a function."""
    name = "tool_search" if isinstance(call, SearchCall) else full_name(call.namespace, call.name)
    given = {CUSTOM_INPUT: call.input} if isinstance(call, CustomCall) else call.arguments
    return tool_call(call.call_id, name, read_arguments(given) if isinstance(given, str) else given)


def _text(parts: Parts, images: Images) -> str:
    return "\n".join(p.note(images) if isinstance(p, Unknown) else p.text for p in parts)


def _check_new_input(items: list[InputItem]) -> int | None:
    """Returns the index of the user's newest message. Refuses it if no model can read a part."""
    question: tuple[int, Parts] | None = None
    for index in reversed(range(len(items))):
        item = items[index]
        match item:
            case Unknown(type="compaction_trigger") if not question:
                raise invalid_field(f"input[{index}]", "compaction_trigger is not supported")
            case InputMessage(role="user"):
                question = question or (index, item.content)
            case CallOutput() | SearchOutput():
                return None  # agents pass a tool's image in a user message after the tool's output
            case InputMessage(role="assistant"):
                break
    if question:
        index, parts = question
        for part in parts:
            if isinstance(part, Unknown) and not part.is_image:
                reason = placeholders.unreadable_reason(part.type)
                raise invalid_field(f"input[{index}].content", reason)
    return question[0] if question else None
