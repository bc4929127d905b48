"""The tools of /v1/messages."""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Discriminator, Field, Tag

from octavo.api.body import Schema
from octavo.api.protocols.common import fields
from octavo.api.protocols.common.field_types import MAX_TOOLS, Object, ToolName
from octavo.api.protocols.common.placeholders import Unknown, by_type
from octavo.errors import invalid_field
from octavo.tokenizer.types import Json, Tools

_MODES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
# Anthropic's own tools have a version, such as web_search_20250305.
_ANTHROPICS = re.compile(r"\w+_\d{8}|tool_search_tool_\w+|mcp_toolset")
# The client runs these, but their schemas are known only to Anthropic's models.
_BUILT_IN = "bash_", "text_editor_", "computer_", "browser_", "memory_", "wait_"


class ClientTool(Schema):
    ignored = frozenset(
        {"cache_control", "eager_input_streaming", "defer_loading", "allowed_callers"}
    )

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Object
    input_examples: Annotated[list[Json], Field(fail_fast=True)] = []
    strict: bool | None = None

    def spec(self) -> Json:
        about = self.description
        if self.input_examples:
            lines = (json.dumps(example, ensure_ascii=False) for example in self.input_examples)
            about = "\n".join([about or "", "Examples of its input:", *lines]).lstrip("\n")
        return fields.tool_spec(self.name, about, self.input_schema, self.strict)


Definition = Annotated[
    Annotated[ClientTool, Tag("custom")] | Annotated[Unknown, Tag("unknown")],
    Discriminator(by_type({"custom"}, default="custom")),
]


class ChangedTool(Schema):
    ignored = frozenset({"server_name"})

    type: str
    name: str = ""
    definition: Definition | None = None


class ToolChange(Schema):
    # A block that offers or withdraws a tool in mid-conversation.
    ignored = frozenset({"cache_control"})

    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool

    @property
    def name(self) -> str:
        return _name(self.tool.definition) if self.tool.definition else self.tool.name


class ToolMode(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


def offer(
    definitions: list[Definition], changes: Iterable[ToolChange], choice: ToolMode, parallel: bool
) -> Tools | None:
    """What the model may call. Server tools are left out, so a call of one cannot be forced."""
    added: dict[str, Definition] = {}
    removed: set[str] = set()
    for change in changes:
        if change.type == "tool_removal":
            removed.add(change.name)
            continue
        removed.discard(change.name)
        if change.tool.definition:
            added[change.name] = change.tool.definition
    tools = [tool for tool in definitions if _name(tool) not in added] + list(added.values())
    tools = [tool for tool in tools if _name(tool) not in removed]
    if len(tools) > MAX_TOOLS:
        raise invalid_field("tools", f"a request may have {MAX_TOOLS} tools at most")
    specs = [tool.spec() for tool in tools if isinstance(tool, ClientTool)]
    names = [choice.name] if choice.type == "tool" else None
    for tool in tools:
        if isinstance(tool, Unknown):
            forced = names == [_name(tool)] or (choice.type == "any" and not specs)
            _check_left_out(tool, forced)
    parallel = parallel and not (names or choice.disable_parallel_tool_use)
    return fields.offer(specs, _MODES[choice.type], names, parallel)


def _check_left_out(tool: Unknown, forced: bool) -> None:
    kind = tool.type[:64]
    if kind.startswith(_BUILT_IN) or not _ANTHROPICS.fullmatch(kind):
        reason = f"a tool of type {kind!r} is not supported"
        raise invalid_field("tools", f"{reason}: declare it with an input_schema and no type")
    if forced:
        raise invalid_field(
            "tool_choice", f"a call of {kind!r} is required, but this server cannot run it"
        )


def _name(tool: Definition) -> str:
    return tool.name if isinstance(tool, ClientTool) else str(tool.field("name") or tool.type)
