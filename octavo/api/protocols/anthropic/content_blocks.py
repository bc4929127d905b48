"""The content blocks of /v1/messages, and the text that the model reads for each."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from octavo.api.body import Schema
from octavo.api.protocols.anthropic.tools import ToolChange
from octavo.api.protocols.common.field_types import ToolList
from octavo.api.protocols.common.placeholders import (
    Unknown,
    by_type,
    omitted,
    result_parts,
    result_text,
)
from octavo.tokenizer.types import Json


class Cacheable(Schema):
    # Every prefix is cached anyway.
    ignored = frozenset({"cache_control", "citations", "signature", "data", "caller"})


class TextBlock(Cacheable):
    ignored = frozenset({"parsed_output"})

    type: Literal["text"]
    text: str


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_TextList = Annotated[list[TextBlock], Field(fail_fast=True)]
Texts = Annotated[_TextList, BeforeValidator(_as_blocks, str | _TextList)]
_PlainList = Annotated[
    list[
        Annotated[
            Annotated[TextBlock, Tag("text")] | Annotated[Unknown, Tag("unknown")],
            Discriminator(by_type({"text"})),
        ]
    ],
    Field(fail_fast=True),
]


class DocumentSource(Schema):
    ignored = frozenset({"media_type", "url", "file_id"})

    type: str = ""
    data: str = ""
    content: Annotated[_PlainList, BeforeValidator(_as_blocks, str | _PlainList)] = []


class Document(Cacheable):
    type: Literal["document"]
    source: DocumentSource = DocumentSource()
    title: str | None = None
    context: str | None = None


class SearchResult(Cacheable):
    type: Literal["search_result"]
    source: str = ""
    title: str = ""
    content: Texts = []


class ToolReference(Cacheable):
    type: Literal["tool_reference"]
    tool_name: str


_RESULT_TYPES = {"text", "document", "search_result", "tool_reference"}
_ResultBlock = (
    Annotated[TextBlock, Tag("text")]
    | Annotated[Document, Tag("document")]
    | Annotated[SearchResult, Tag("search_result")]
    | Annotated[ToolReference, Tag("tool_reference")]
    | Annotated[Unknown, Tag("unknown")]
)
_ResultList = Annotated[
    list[Annotated[_ResultBlock, Discriminator(by_type(_RESULT_TYPES))]], Field(fail_fast=True)
]


def _as_result_blocks(content: object) -> object:
    """A tool's result may be any JSON. What is no block of a known type becomes a text block."""
    tag = by_type(_RESULT_TYPES)
    return [
        {"type": "text", "text": result_text(part)} if tag(part) == "unknown" else part
        for part in result_parts(content)
    ]


class ToolResult(Cacheable):
    ignored = frozenset({"status", "toolset_name"})

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[_ResultList, BeforeValidator(_as_result_blocks, str | _ResultList)] = []
    is_error: bool = False


class ToolUse(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}


class ThinkingBlock(Cacheable):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class Compaction(Cacheable):
    ignored = frozenset({"encrypted_content"})

    type: Literal["compaction"]
    content: str = ""
    tool_changes: ToolList[ToolChange] = []


_TYPES = _RESULT_TYPES | {"tool_result", "tool_use", "thinking", "redacted_thinking", "compaction"}
_TYPES |= {"tool_addition", "tool_removal"}
ContentBlock = Annotated[
    _ResultBlock
    | Annotated[ToolResult, Tag("tool_result")]
    | Annotated[ToolUse, Tag("tool_use")]
    | Annotated[ThinkingBlock, Tag("thinking")]
    | Annotated[ThinkingBlock, Tag("redacted_thinking")]
    | Annotated[Compaction, Tag("compaction")]
    | Annotated[ToolChange, Tag("tool_addition")]
    | Annotated[ToolChange, Tag("tool_removal")],
    Discriminator(by_type(_TYPES)),
]
_BlockList = Annotated[list[ContentBlock], Field(fail_fast=True)]
Content = Annotated[_BlockList, BeforeValidator(_as_blocks, str | _BlockList)]


def text_of(block: ContentBlock) -> str:
    """The block's own text, or a note in its place. Calls and thoughts have none."""
    match block:
        case TextBlock():
            return block.text
        case ToolResult():
            text = "\n".join(map(text_of, block.content))
            return f"Error: {text}" if block.is_error else text
        case Document(source=source):
            readable = source.data if source.type == "text" else omitted("document")
            body = map(text_of, source.content) if source.type == "content" else [readable]
            return "\n".join(filter(None, [block.title, block.context, *body]))
        case SearchResult():
            return "\n".join(
                filter(None, [block.title, block.source, *map(text_of, block.content)])
            )
        case ToolReference():
            return f"[The tool {block.tool_name} is available]"
        case ToolChange():
            state = "now" if block.type == "tool_addition" else "no longer"
            return f"[The tool {block.name} is {state} available]"
        case Compaction():
            return block.content
        case Unknown():
            return block.note()
    return ""


def unreadable_types(block: ContentBlock) -> Iterator[str]:
    """The types of what a user would be asking about in vain, in this block."""
    match block:
        case Unknown() if not block.type.endswith("_result"):
            yield block.type
        case Document(source=source) if source.type == "content":
            yield from (each.type for each in source.content if isinstance(each, Unknown))
        case Document(source=source) if source.type != "text":
            yield "document"
