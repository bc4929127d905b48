"""Builds tools, tool calls and tool results in the form that chat templates take: OpenAI's chat."""

import json

from octavo.api.body import load_json, without_nulls
from octavo.api.protocols.common.field_types import MAX_TOOLS, check_size
from octavo.errors import RequestError, invalid_field
from octavo.tokenizer.types import Json, Tools

CUSTOM_INPUT = "input"  # the one parameter of the function that stands for a custom tool


def tool_spec(name: str, about: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """Returns a function's definition, without the fields that are None."""
    function = {"name": name, "description": about, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": without_nulls(function)}


def tool_call(call_id: str, name: str, arguments: Json) -> Json:
    """Returns an entry for the `tool_calls` of an assistant's message."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(call_id: str, text: str) -> Json:
    """Returns the message that answers a tool call."""
    return {"role": "tool", "content": text, "tool_call_id": call_id}


def choose_tools(
    specs: list[Json], mode: str, names: list[str] | None, parallel: bool
) -> Tools | None:
    """Checks a request's tools and its choice among them. Returns None if none may be called.

    `mode` is none, auto or required. `names` are those that may be called, if not all.
    """
    functions = [spec["function"] for spec in specs]
    known = [function["name"] for function in functions]
    if len(set(known)) < len(known):
        raise invalid_field("tools", f"two are named {max(known, key=known.count)}")
    for function in functions:
        if (function.get("parameters") or {}).get("type", "object") != "object":
            raise invalid_field("tools", f"the parameters of {function['name']} are no object")
    if mode == "required" and not specs:
        raise invalid_field("tool_choice", "a call is required, but there are no tools")
    if unknown := set(names or ()) - set(known):
        raise invalid_field("tool_choice", f"there is no tool named {unknown.pop()[:128]!r}")
    if mode == "none" or not specs:
        return None
    try:
        check_size(specs)
    except ValueError as error:
        raise invalid_field("tools", str(error)) from None
    return Tools(specs, mode == "required", None if names is None else tuple(names), parallel)


def check_tool_count(count: int, field: str) -> None:
    """Refuses more tools than the limit, which a history that adds tools could otherwise pass."""
    if count > MAX_TOOLS:
        raise invalid_field(field, f"a request may have {MAX_TOOLS} tools at most")


def hosted_tool_required(kind: str) -> RequestError:
    """Makes the error for a forced call of a tool that only a vendor's own servers can run."""
    reason = f"a call of {kind[:64]!r} is required, but this server cannot run it"
    return invalid_field("tool_choice", reason)


def read_arguments(text: str) -> Json:
    """Parses a call's arguments into an object, as far as they go if they are cut off.

    Templates take only objects, so anything else is kept under the key `arguments`.
    """
    try:
        value = load_json(text.encode(), allow_inf_nan=False, allow_partial="trailing-strings")
        # A number beyond a float's range has become infinite, which JSON can hold only as text.
        value = json.loads(json.dumps(value), parse_constant=str)
    except ValueError:
        value = text.strip()
    if isinstance(value, dict):
        return value
    return {} if value in (None, "", []) else {"arguments": value}
