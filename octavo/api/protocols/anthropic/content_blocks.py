"""The content blocks of /v1/messages, and the text that the model reads for each."""

import functools
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator

from octavo.api.body import Schema
from octavo.api.protocols.anthropic.tools import ToolChange
from octavo.api.protocols.common import placeholders
from octavo.api.protocols.common.field_types import FailFastList, ToolList, from_string
from octavo.api.protocols.common.images import Images
from octavo.api.protocols.common.placeholders import Unknown, result_text, type_tag
from octavo.tokenizer.types import Json


class BaseBlock(Schema):
    """The base of the content blocks. It ignores `cache_control`: every prefix is cached anyway."""

    ignored = frozenset({"cache_control", "citations", "signature", "data", "caller"})


class TextBlock(BaseBlock):
    """A block of text."""

    ignored = frozenset({"parsed_output"})

    type: Literal["text"]
    text: str


def _as_blocks(text: str) -> list[Json]:
    return [{"type": "text", "text": text}]


_TextList = FailFastList[TextBlock]
Texts = Annotated[_TextList, from_string(_as_blocks, str | _TextList)]
_PlainList = FailFastList[Annotated[TextBlock | Unknown, placeholders.by_type()]]


class DocumentSource(Schema):
    """Where a document's content is. Only the types `text` and `content` can be read."""

    ignored = frozenset({"media_type", "url", "file_id"})

    type: str = ""
    data: str = ""
    content: Annotated[_PlainList, from_string(_as_blocks, str | _PlainList)] = []


class Document(BaseBlock):
    """A document, with its title and context."""

    type: Literal["document"]
    source: DocumentSource = DocumentSource()
    title: str | None = None
    context: str | None = None


class SearchResult(BaseBlock):
    """One result of a search that the client ran."""

    type: Literal["search_result"]
    source: str = ""
    title: str = ""
    content: Texts = []


class ToolReference(BaseBlock):
    """The name of a tool that a tool search found."""

    type: Literal["tool_reference"]
    tool_name: str


_RESULT_TYPES = {"text", "document", "search_result", "tool_reference"}
_ResultBlock = TextBlock | Document | SearchResult | ToolReference | Unknown
_ResultList = FailFastList[Annotated[_ResultBlock, placeholders.by_type()]]


def _as_result_blocks(content: object) -> object:
    """Reads a tool's result, which may be any JSON. A part of no known type becomes text."""
    blocks: list[object] = []
    for part in placeholders.parts_of(content):
        if placeholders.holds_image(part):
            blocks.append(part | {"type": "image"})
        elif type_tag(part, _RESULT_TYPES):
            blocks.append(part)
        else:
            blocks += _as_blocks(result_text(part, Images()))
    return blocks


class ToolResult(BaseBlock):
    """The result of a tool call."""

    ignored = frozenset({"status", "toolset_name"})

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[_ResultList, BeforeValidator(_as_result_blocks, str | _ResultList)] = []
    is_error: bool = False


class ToolUse(BaseBlock):
    """A past tool call."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}


class ThinkingBlock(BaseBlock):
    """The model's past reasoning. A redacted block has no text."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class Compaction(BaseBlock):
    """A summary that replaces earlier turns, with the changes that those made to the tools."""

    ignored = frozenset({"encrypted_content"})

    type: Literal["compaction"]
    content: str = ""
    tool_changes: ToolList[ToolChange] = []


_Block = _ResultBlock | ToolResult | ToolUse | ThinkingBlock | Compaction | ToolChange
ContentBlock = Annotated[_Block, placeholders.by_type()]
_BlockList = FailFastList[ContentBlock]
Content = Annotated[_BlockList, from_string(_as_blocks, str | _BlockList)]


def text_of(block: ContentBlock, images: Images) -> str:
    """Returns the block's text, or a placeholder. Tool calls and reasoning have none."""
    inner = functools.partial(text_of, images=images)
    match block:
        case TextBlock():
            return block.text
        case ToolResult():
            text = "\n".join(map(inner, block.content))
            return images.after("Error: ", text) if block.is_error else text
        case Document(source=source):
            readable = source.data if source.type == "text" else placeholders.omitted("document")
            body = map(inner, source.content) if source.type == "content" else [readable]
            return "\n".join(filter(None, [block.title, block.context, *body]))
        case SearchResult():
            body = map(inner, block.content)
            return "\n".join(filter(None, [block.title, block.source, *body]))
        case ToolReference():
            return f"[The tool {block.tool_name} is available]"
        case ToolChange():
            state = "now" if block.type == "tool_addition" else "no longer"
            return f"[The tool {block.name} is {state} available]"
        case Compaction():
            return block.content
        case Unknown():
            return block.note(images)
    return ""


def unreadable_types(block: ContentBlock) -> Iterator[str]:
    """Yields the type of each thing in this block that the model cannot read."""
    match block:
        case Unknown() if not (block.is_image or block.type.endswith("_result")):
            yield block.type
        case Document(source=source) if source.type == "content":
            yield from (kind for each in source.content for kind in unreadable_types(each))
        case Document(source=source) if source.type != "text":
            yield "document"
