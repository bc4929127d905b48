"""Translates the `tools` and the `tool_choice` of /v1/messages."""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Literal

from octavo.api.body import Schema
from octavo.api.protocols.common.field_types import FailFastList, JsonObject, ToolName
from octavo.api.protocols.common.placeholders import Unknown, by_type
from octavo.api.protocols.common.tools import (
    check_tool_count,
    choose_tools,
    hosted_tool_required,
    tool_spec,
)
from octavo.errors import invalid_field
from octavo.tokenizer.types import Json, Tools

_MODES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
# Anthropic's own tools have a version, such as web_search_20250305.
_ANTHROPIC_TOOL_TYPE = re.compile(r"\w+_\d{8}|tool_search_tool_\w+|mcp_toolset")
# The client runs these, but their schemas are known only to Anthropic's models.
_BUILT_IN = "bash_", "text_editor_", "computer_", "browser_", "memory_", "wait_"


class ClientTool(Schema):
    """A tool that the client runs."""

    ignored = frozenset(
        {"cache_control", "eager_input_streaming", "defer_loading", "allowed_callers"}
    )

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: JsonObject
    input_examples: FailFastList[Json] = []
    strict: bool | None = None

    def spec(self) -> Json:
        """Returns it in the chat template's form, with its examples in the description."""
        about = self.description
        if self.input_examples:
            lines = (json.dumps(example, ensure_ascii=False) for example in self.input_examples)
            about = "\n".join([about or "", "Examples of its input:", *lines]).lstrip("\n")
        return tool_spec(self.name, about, self.input_schema, self.strict)


Definition = Annotated[ClientTool | Unknown, by_type(default="custom")]


class ChangedTool(Schema):
    """The tool that a change is about: its name, or its definition."""

    ignored = frozenset({"server_name"})

    type: str
    name: str = ""
    definition: Definition | None = None


class ToolChange(Schema):
    """A content block that adds or removes a tool in mid-conversation."""

    ignored = frozenset({"cache_control"})

    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool

    @property
    def name(self) -> str:
        return _name(self.tool.definition) if self.tool.definition else self.tool.name


class MessagesToolChoice(Schema):
    """The `tool_choice` field."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


def resolve_tools(
    definitions: list[Definition],
    changes: Iterable[ToolChange],
    choice: MessagesToolChoice,
    parallel: bool,
) -> Tools | None:
    """Returns what the model may call. Server tools are left out, so none can be forced."""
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
    check_tool_count(len(tools), "tools")
    specs = [tool.spec() for tool in tools if isinstance(tool, ClientTool)]
    names = [choice.name] if choice.type == "tool" else None
    for tool in tools:
        if isinstance(tool, Unknown):
            forced = names == [_name(tool)] or (choice.type == "any" and not specs)
            _check_server_tool(tool, forced)
    parallel = parallel and not (names or choice.disable_parallel_tool_use)
    return choose_tools(specs, _MODES[choice.type], names, parallel)


def _check_server_tool(tool: Unknown, forced: bool) -> None:
    """Refuses a tool without a schema, unless Anthropic would run it and no call is forced."""
    kind = tool.type[:64]
    if kind.startswith(_BUILT_IN) or not _ANTHROPIC_TOOL_TYPE.fullmatch(kind):
        reason = f"a tool of type {kind!r} is not supported"
        raise invalid_field("tools", f"{reason}: declare it with an input_schema and no type")
    if forced:
        raise hosted_tool_required(kind)


def _name(tool: Definition) -> str:
    return tool.name if isinstance(tool, ClientTool) else str(tool.field("name") or tool.type)
