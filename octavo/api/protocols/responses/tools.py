"""Translates the tools of /v1/responses. The model sees each client-run tool as a function."""

from collections.abc import Iterable, Iterator
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field

from octavo.api.body import Schema
from octavo.api.protocols.common import field_types
from octavo.api.protocols.common.placeholders import Unknown, by_type
from octavo.api.protocols.common.tools import (
    check_tool_count,
    choose_tools,
    hosted_tool_required,
    tool_spec,
)
from octavo.api.protocols.openai.tools import CustomTool, Function, NamedTool, or_mode
from octavo.errors import invalid_field
from octavo.tokenizer.types import Json, Tools

# The client runs these, but their schemas are known only to OpenAI's models.
_BUILT_IN = "local_shell", "shell", "apply_patch", "computer"
_NAMED_TYPES = "function", "custom", "namespace"
_MAX_REFERENCES = 2 * field_types.MAX_TOOLS  # each may take a pass over all tools
_IGNORED = frozenset({"defer_loading", "allowed_callers", "output_schema", "async"})


class FunctionTool(Function):
    """A function that the model may call."""

    ignored = _IGNORED

    type: Literal["function"]


class FreeformTool(CustomTool):
    """A custom tool, which takes free text."""

    ignored = _IGNORED

    type: Literal["custom"]


class Namespace(Schema):
    """A named group of tools. The model knows each as `namespace.name`."""

    type: Literal["namespace"]
    name: field_types.ToolName
    description: str | None = None
    tools: field_types.ToolList[Annotated[FunctionTool | FreeformTool, Field(discriminator="type")]]


class ToolSearch(Schema):
    """The tool that finds more tools. It is left out unless the client runs it."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: field_types.JsonObject | None = None


_Tool = FunctionTool | FreeformTool | Namespace | ToolSearch | Unknown
Definition = Annotated[_Tool, by_type(default="function")]


class Reference(NamedTool):
    """A reference to a tool, to a namespace, or to all tools of a type."""

    ignored = frozenset({"server_label"})

    namespace: str | None = None


class ResponsesToolChoice(Reference):
    """A `tool_choice` object: one tool that must be called, or a set of allowed tools."""

    unsupported: ClassVar = {"allowed_tools": ()}  # chat's form

    mode: field_types.ToolMode = "auto"
    tools: Annotated[field_types.ToolList[Reference], Field(min_length=1)] | None = None


ToolChoiceOrMode = Annotated[ResponsesToolChoice, or_mode(ResponsesToolChoice)]


class Addition(Schema):
    """A tool to add: a new definition, or a reference to one that was removed."""

    definition: Definition | None = None
    reference: Reference | None = None


class ToolUpdate(Schema):
    """The changes that a `configuration_update` item makes to the tools."""

    add: field_types.ToolList[Addition] = []
    remove: field_types.ToolList[Reference] = []
    replace: field_types.ToolList[Addition] | None = None


class ClientTool(NamedTuple):
    """A tool that the client runs."""

    type: str  # function, custom or tool_search
    name: str
    namespace: str | None
    spec: Json  # as a function, for the template


def full_name(namespace: str | None, name: str) -> str:
    """Returns the name by which the model knows a tool."""
    return f"{namespace}.{name}" if namespace else name


class ToolSet:
    """The tools of a request, as its `tools` and then its input items define and remove them."""

    def __init__(self, definitions: list[Definition]) -> None:
        self.defined: dict[str, ClientTool] = {}  # by full name
        self._removed: set[str] = set()
        self._hosted: list[str] = []  # types
        self._references = 0
        self.define(definitions, "tools")

    @property
    def specs(self) -> list[Json]:
        """The tools that have not been removed, in the chat template's form."""
        return [tool.spec for name, tool in self.defined.items() if name not in self._removed]

    def define(self, definitions: Iterable[Definition], field: str) -> list[str]:
        """Adds tools, in place of earlier ones of the same name. Returns their full names."""
        added: dict[str, ClientTool] = {}
        for definition in definitions:
            for tool in self._client_tools(definition, field):
                if (name := full_name(tool.namespace, tool.name)) in added:
                    raise invalid_field(field, f"two are named {name}")
                added[name] = self.defined[name] = tool
                check_tool_count(len(self.defined), field)
        self._removed.difference_update(added)
        return list(added)

    def update(self, update: ToolUpdate, field: str) -> None:
        """Applies a `configuration_update` item's changes. `field` is its name in errors."""
        if update.replace is not None:
            self._removed = set(self.defined)
        for reference in update.remove:
            self._removed.update(self._find(reference))
        for addition in update.replace or update.add:
            if addition.definition:
                self.define([addition.definition], field)
            elif addition.reference:
                self._removed.difference_update(self._find(addition.reference))

    def resolve(self, choice: ResponsesToolChoice, parallel: bool) -> Tools | None:
        """Returns what the model may call. Hosted tools are left out, so none can be forced."""
        forced = choice.type != "allowed_tools"
        mode, specs = "required" if forced else choice.mode, self.specs
        names: list[str] | None = None
        hosted = self._hosted
        references = [choice] if forced else choice.tools
        if references:
            names = list(dict.fromkeys(name for each in references for name in self._chosen(each)))
            hosted = [each.type for each in references]
        if not (specs if names is None else names):
            if mode == "required" and hosted:
                raise hosted_tool_required(hosted[0])
            specs = []
        return choose_tools(specs, mode, names, parallel and not forced)

    def _chosen(self, reference: Reference) -> list[str]:
        """Returns the full names of the tools that `tool_choice` means by this reference.

        A tool may be chosen without its namespace. An unknown name is kept, to be refused later.
        """
        found = self._find(reference)
        if found or reference.type not in _NAMED_TYPES:
            return found
        wanted = full_name(reference.namespace, reference.tool)
        return [name for name, tool in self.defined.items() if tool.name == wanted] or [wanted]

    def _find(self, reference: Reference) -> list[str]:
        """Returns the full names of the defined tools that a reference means."""
        self._references += 1
        if self._references > _MAX_REFERENCES:
            reason = f"a request may refer to them {_MAX_REFERENCES} times at most"
            raise invalid_field("tools", reason)
        tools = self.defined.items()
        if reference.type == "namespace":
            return [name for name, tool in tools if tool.namespace == reference.name]
        if reference.type not in ("function", "custom"):
            return [name for name, tool in tools if tool.type == reference.type]
        wanted = full_name(reference.namespace, reference.tool)
        return [wanted] if wanted in self.defined else []

    def _client_tools(self, definition: Definition, field: str) -> Iterator[ClientTool]:
        """Yields a definition's client-run tools. Notes a hosted one, and refuses any other."""
        match definition:
            case FunctionTool() | FreeformTool():
                yield _as_function(definition)
            case Namespace():
                for index, member in enumerate(definition.tools):
                    preface = None if index else definition.description  # once is enough
                    yield _as_function(member, definition.name, preface)
            case ToolSearch(execution="client"):
                spec = tool_spec("tool_search", definition.description, definition.parameters, None)
                yield ClientTool("tool_search", "tool_search", None, spec)
            case Unknown() if not _is_hosted(definition):
                reason = f"a tool of type {definition.type[:64]!r} is not supported"
                advice = "declare it as a function, with its parameters"
                raise invalid_field(field, f"{reason}: {advice}")
            case _:
                self._hosted.append(definition.type)


def _as_function(
    tool: FunctionTool | FreeformTool, namespace: str | None = None, preface: str | None = None
) -> ClientTool:
    """Describes a tool as a function. `preface` is the description of its namespace."""
    about = tool.description
    if preface:
        about = f"(About all of {namespace}: {preface})\n{about or ''}"
    strict = tool.strict if isinstance(tool, FunctionTool) else None
    spec = tool_spec(full_name(namespace, tool.name), about, tool.parameters, strict)
    return ClientTool(tool.type, tool.name, namespace, spec)


def _is_hosted(tool: Unknown) -> bool:
    """Whether OpenAI's servers would run it. A tool that the client describes has a name."""
    environment = tool.field("environment")
    if isinstance(environment, dict) and str(environment.get("type")).startswith("container"):
        return True
    return not (tool.type.startswith(_BUILT_IN) or tool.field("name") or tool.field("function"))
