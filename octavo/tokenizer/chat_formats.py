"""How models write tool calls and thoughts. The grammar and the parser both come from here."""

from dataclasses import dataclass, replace

THINK, END_THINK = "<think>", "</think>"
PARAMETER, END_PARAMETER, END_FUNCTION = "<parameter=", "\n</parameter>", "</function>"
PYTHON_TAG = "<|python_tag|>"
# Where one of these is a special token, it must still reach the grammar and the parser as text.
MARKERS = THINK, END_THINK, "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", PYTHON_TAG


@dataclass(frozen=True)
class CallFormat:
    """trigger, lead, then NAME, after_name, ARGUMENTS, after_arguments for each call, then end."""

    triggers: tuple[str, ...]
    lead: str
    before_name: str  # what each name follows, whichever part holds it
    after_name: str
    after_arguments: str
    joint: str | None = None  # between two calls; None repeats the trigger and the lead
    end: str = ""
    anywhere: bool = True  # or only at the answer's start
    xml: bool = False  # or the arguments are JSON


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
HERMES = CallFormat(("<tool_call>",), f"\n{_NAME}", _NAME, _ARGUMENTS, "}\n</tool_call>")
QWEN_XML = CallFormat(
    ("<tool_call>",), "\n<function=", "<function=", ">\n", f"{END_FUNCTION}\n</tool_call>", xml=True
)
LLAMA = CallFormat(
    tuple(
        tag + opening
        for opening in (_NAME, '{"type": "function", "name": "')
        for tag in ("", PYTHON_TAG)
    ),
    "",
    '"name": "',
    '", "parameters": ',
    "}",
    joint=f"; {_NAME}",
    anywhere=False,
)
MISTRAL_LIST = CallFormat(("[TOOL_CALLS]",), f"[{_NAME}", _NAME, _ARGUMENTS, "}", f", {_NAME}", "]")
MISTRAL_SPACED = replace(MISTRAL_LIST, lead=f" [{_NAME}")
MISTRAL_ARGS = CallFormat(("[TOOL_CALLS]",), "", "[TOOL_CALLS]", "[ARGS]", "")
MISTRAL = MISTRAL_LIST, MISTRAL_SPACED, MISTRAL_ARGS


def recognise(rendered: str, name: str) -> CallFormat | None:
    """The format of a conversation in which the assistant has called `name`."""
    for known in (HERMES, QWEN_XML, *MISTRAL, LLAMA):
        # Some of Mistral's templates put the call's id after the name.
        after = "[" if known is MISTRAL_ARGS else known.after_name
        # Llama's list of tools has a name and parameters too, but each on a line of its own.
        if known.triggers[0] + known.lead + name + after in rendered:
            return known
    return None
