"""The tools of /v1/responses. The model sees each one that the client runs as a function."""

from collections.abc import Iterable, Iterator
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Discriminator, Field, Tag

from octavo.api.body import Schema
from octavo.api.protocols.common import fields
from octavo.api.protocols.common.field_types import MAX_TOOLS, Object, ToolList, ToolName
from octavo.api.protocols.common.placeholders import Unknown, by_type
from octavo.api.protocols.openai import tools as openai_tools
from octavo.api.protocols.openai.tools import Function, Named, mode_as_object
from octavo.errors import invalid_field
from octavo.tokenizer.types import Json, Tools

TOOL_SEARCH = "tool_search"
# The client runs these, but their schemas are known only to OpenAI's models.
_BUILT_IN = "local_shell", "shell", "apply_patch", "computer"
_NAMED = "function", "custom", "namespace"
_MAX_REFERENCES = 2 * MAX_TOOLS
_NO_BEARING = frozenset({"defer_loading", "allowed_callers", "output_schema", "async"})


class FunctionTool(Function):
    ignored = _NO_BEARING

    type: Literal["function"]


class CustomTool(openai_tools.CustomTool):
    ignored = _NO_BEARING

    type: Literal["custom"]

    @property
    def parameters(self) -> Json:
        return dict(self.spec()["function"]["parameters"])


class Namespace(Schema):
    type: Literal["namespace"]
    name: ToolName
    description: str | None = None
    tools: ToolList[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


class ToolSearch(Schema):
    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: Object | None = None


Definition = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[ToolSearch, Tag(TOOL_SEARCH)]
    | Annotated[Unknown, Tag("unknown")],
    Discriminator(by_type({"function", "custom", "namespace", TOOL_SEARCH}, default="function")),
]


class Reference(Named):
    ignored = frozenset({"server_label"})

    namespace: str | None = None


class ToolChoice(Reference):
    unsupported: ClassVar = {"allowed_tools": ()}  # chat's form

    mode: Literal["none", "auto", "required"] = "auto"
    tools: Annotated[ToolList[Reference], Field(min_length=1)] | None = None


ChoiceOfTool = Annotated[
    ToolChoice, BeforeValidator(mode_as_object, Literal["none", "auto", "required"] | ToolChoice)
]


class Addition(Schema):
    definition: Definition | None = None
    reference: Reference | None = None


class ToolUpdate(Schema):
    add: ToolList[Addition] = []
    remove: ToolList[Reference] = []
    replace: ToolList[Addition] | None = None


class ClientTool(NamedTuple):
    """A tool that the client runs."""

    type: str  # function, custom or tool_search
    name: str
    namespace: str | None
    spec: Json  # as a function, for the template


def full_name(namespace: str | None, name: str) -> str:
    """The name by which the model knows a tool."""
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
        return [tool.spec for name, tool in self.defined.items() if name not in self._removed]

    def define(self, definitions: Iterable[Definition], field: str) -> list[str]:
        """Adds tools, in place of earlier ones of the same name. Returns their full names."""
        added: dict[str, ClientTool] = {}
        for definition in definitions:
            for tool in self._client_tools(definition, field):
                if (name := full_name(tool.namespace, tool.name)) in added:
                    raise invalid_field(field, f"two are named {name}")
                added[name] = self.defined[name] = tool
                if len(self.defined) > MAX_TOOLS:
                    raise invalid_field(field, f"a request may have {MAX_TOOLS} tools at most")
        self._removed.difference_update(added)
        return list(added)

    def update(self, update: ToolUpdate, field: str) -> None:
        if update.replace is not None:
            self._removed = set(self.defined)
        for reference in update.remove:
            self._removed.update(self._find(reference))
        for addition in update.replace or update.add:
            if addition.definition:
                self.define([addition.definition], field)
            elif addition.reference:
                self._removed.difference_update(self._find(addition.reference))

    def offer(self, choice: ToolChoice, parallel: bool) -> Tools | None:
        """What the model may call. Hosted tools are left out, so a call of one cannot be forced."""
        forced = choice.type != "allowed_tools"
        mode, specs = "required" if forced else choice.mode, self.specs
        names: list[str] | None = None
        hosted = self._hosted
        if references := [choice] if forced else choice.tools:
            names = list(dict.fromkeys(name for each in references for name in self._chosen(each)))
            hosted = [each.type for each in references]
        if not (specs if names is None else names):
            if mode == "required" and hosted:
                reason = f"a call of {hosted[0][:64]!r} is required, but this server cannot run it"
                raise invalid_field("tool_choice", reason)
            specs = []
        return fields.offer(specs, mode, names, parallel and not forced)

    def _chosen(self, reference: Reference) -> list[str]:
        """A tool may be chosen without its namespace. An unknown name is kept, to be refused."""
        if (found := self._find(reference)) or reference.type not in _NAMED:
            return found
        wanted = full_name(reference.namespace, reference.tool)
        return [name for name, tool in self.defined.items() if tool.name == wanted] or [wanted]

    def _find(self, reference: Reference) -> list[str]:
        self._references += 1
        if self._references > _MAX_REFERENCES:
            raise invalid_field(
                "tools", f"a request may refer to them {_MAX_REFERENCES} times at most"
            )
        tools = self.defined.items()
        if reference.type == "namespace":
            return [name for name, tool in tools if tool.namespace == reference.name]
        if reference.type not in ("function", "custom"):
            return [name for name, tool in tools if tool.type == reference.type]
        wanted = full_name(reference.namespace, reference.tool)
        return [wanted] if wanted in self.defined else []

    def _client_tools(self, definition: Definition, field: str) -> Iterator[ClientTool]:
        match definition:
            case FunctionTool() | CustomTool():
                yield _as_function(definition)
            case Namespace():
                for place, member in enumerate(definition.tools):
                    preface = None if place else definition.description  # once is enough
                    yield _as_function(member, definition.name, preface)
            case ToolSearch(execution="client"):
                about, parameters = definition.description, definition.parameters
                spec = fields.tool_spec(TOOL_SEARCH, about, parameters, None)
                yield ClientTool(TOOL_SEARCH, TOOL_SEARCH, None, spec)
            case Unknown() if not _is_hosted(definition):
                reason = f"a tool of type {definition.type[:64]!r} is not supported"
                raise invalid_field(
                    field, f"{reason}: declare it as a function, with its parameters"
                )
            case _:
                self._hosted.append(definition.type)


def _as_function(
    tool: FunctionTool | CustomTool, namespace: str | None = None, preface: str | None = None
) -> ClientTool:
    about = tool.description
    if preface:
        about = f"(About all of {namespace}: {preface})\n{about or ''}"
    strict = tool.strict if isinstance(tool, FunctionTool) else None
    spec = fields.tool_spec(full_name(namespace, tool.name), about, tool.parameters, strict)
    return ClientTool(tool.type, tool.name, namespace, spec)


def _is_hosted(tool: Unknown) -> bool:
    """Whether OpenAI's servers would run it. A tool that the client describes has a name."""
    environment = tool.field("environment")
    if isinstance(environment, dict) and str(environment.get("type")).startswith("container"):
        return True
    return not (tool.type.startswith(_BUILT_IN) or tool.field("name") or tool.field("function"))
