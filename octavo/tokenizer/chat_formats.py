"""Describes, as data, how each model family marks its reasoning and its tool calls.

To support a new model, add a `ToolCallFormat` to `TOOL_CALL_FORMATS`, a `ReasoningFormat` to
`REASONING_FORMATS`, or both. Nothing else changes: the format is detected in the model's chat
template, `grammar/compiler.py` holds the model to it, and `parsers/` reads it. The two lists are
separate because models combine them freely.
"""

from typing import NamedTuple


class ReasoningFormat(NamedTuple):
    """The marks around the reasoning with which an answer may begin."""

    start: str
    end: str


class XmlArguments(NamedTuple):
    """The tags of a format that writes a call's arguments one by one, and not as a JSON object.

    Each argument is `before_key KEY after_key VALUE after_value separator`. A string value has no
    quotes, and any other value is JSON.
    """

    before_key: str
    after_key: str
    after_value: str
    separator: str
    end: str  # tells the parser that no argument follows; the format's `after_arguments` begins so
    key_pattern: str  # a regex for keys that the schema does not list; it must exclude `after_key`


class ToolCallFormat(NamedTuple):
    """The syntax of a model's tool calls, and what its chat template demands of earlier calls.

    The model writes one of the `triggers`, then `lead`, then `NAME after_name ARGUMENTS
    after_arguments` for each call, with `separator` between calls, and then `end`.
    """

    triggers: tuple[str, ...]  # the first is the one that the chat template writes
    lead: str
    # The parser finds each name by this text, so trigger + lead and `separator` both end with it.
    before_name: str
    after_name: str
    after_arguments: str
    # The marks above that a tokenizer may have as special tokens, which are normally left out of
    # the text. These still reach the grammar and the parser.
    special_tokens: tuple[str, ...]
    separator: str | None = None  # None repeats the trigger and the lead
    end: str = ""  # for a format that closes a list of calls; it needs a `separator`
    after_text: bool = True  # whether a call may follow text, or must begin the answer
    xml: XmlArguments | None = None  # None means that the arguments are one JSON object
    after_name_in_template: str | None = None  # for detection, if it is not always `after_name`
    one_call_per_message: bool = False  # whether the template refuses parallel calls
    short_call_ids: bool = False  # whether the template demands ids of nine letters and digits


THINK_TAGS = ReasoningFormat("<think>", "</think>")

_NAME = '{"name": "'
_LLAMA_OPENINGS = _NAME, '{"type": "function", "name": "'

# <tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>
HERMES = ToolCallFormat(
    triggers=("<tool_call>",),
    lead=f"\n{_NAME}",
    before_name=_NAME,
    after_name='", "arguments": ',
    after_arguments="}\n</tool_call>",
    special_tokens=("<tool_call>", "</tool_call>"),
)
# <tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>
QWEN_XML = HERMES._replace(
    lead="\n<function=",
    before_name="<function=",
    after_name=">\n",
    after_arguments="</function>\n</tool_call>",
    xml=XmlArguments("<parameter=", ">\n", "\n</parameter>", "\n", "</function>", r"[^<>\n]{1,64}"),
)
# [TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}, {"name": ...}]
MISTRAL_LIST = ToolCallFormat(
    triggers=("[TOOL_CALLS]",),
    lead=f"[{_NAME}",
    before_name=_NAME,
    after_name='", "arguments": ',
    after_arguments="}",
    special_tokens=("[TOOL_CALLS]",),
    separator=f", {_NAME}",
    end="]",
    short_call_ids=True,
)
# The same, with a space before the list.
MISTRAL_SPACED = MISTRAL_LIST._replace(lead=f" [{_NAME}")
# [TOOL_CALLS]f[ARGS]{"a": 1}
MISTRAL_ARGS = ToolCallFormat(
    triggers=("[TOOL_CALLS]",),
    lead="",
    before_name="[TOOL_CALLS]",
    after_name="[ARGS]",
    after_arguments="",
    special_tokens=("[TOOL_CALLS]", "[ARGS]"),
    after_name_in_template="[",  # some templates put [CALL_ID] and the id before [ARGS]
    short_call_ids=True,
)
# {"name": "f", "parameters": {"a": 1}}; {"name": ...}, with or without <|python_tag|> before it
LLAMA = ToolCallFormat(
    triggers=tuple(tag + opening for opening in _LLAMA_OPENINGS for tag in ("", "<|python_tag|>")),
    lead="",
    before_name='"name": "',
    after_name='", "parameters": ',
    after_arguments="}",
    special_tokens=("<|python_tag|>",),
    separator=f"; {_NAME}",
    after_text=False,
    one_call_per_message=True,
)

# In each list, the first format that matches a chat template is the model's. If none does, the
# model gets THINK_TAGS, and is told in its system prompt to call tools in the HERMES format.
REASONING_FORMATS = [THINK_TAGS]
TOOL_CALL_FORMATS = [HERMES, QWEN_XML, MISTRAL_LIST, MISTRAL_SPACED, MISTRAL_ARGS, LLAMA]


def detect_reasoning_format(template: str) -> ReasoningFormat | None:
    """Finds the format whose end mark occurs in a chat template's source."""
    return next((known for known in REASONING_FORMATS if known.end in template), None)


def detect_tool_call_format(rendered: str, name: str) -> ToolCallFormat | None:
    """Finds the format of a rendered conversation in which the assistant has called `name`."""
    for known in TOOL_CALL_FORMATS:
        # Llama's list of tools has a name and parameters too. It does not match, because each of
        # them is on a line of its own.
        after_name = known.after_name_in_template or known.after_name
        if known.triggers[0] + known.lead + name + after_name in rendered:
            return known
    return None
