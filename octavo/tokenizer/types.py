"""What goes into the tokenizer and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from octavo.tokenizer.tool_parser import Syntax

Json = dict[str, Any]


@dataclass(frozen=True)
class Tools:
    specs: list[Json]  # in the form of OpenAI's chat, which templates take
    required: bool = False
    names: tuple[str, ...] | None = None  # those that may be called, if not all
    parallel: bool = True


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]  # a tool call's arguments are an object
    tools: Tools | None = None
    ending: Literal["new turn", "continued", "closed"] = "new turn"
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template


Prompt = str | list[int] | Conversation


class StructuredOutput(NamedTuple):
    """What the answer must be."""

    kind: Literal["json", "regex", "choice", "grammar"]
    source: Any
    field: str  # of the request, to name in an error
    lenient: bool = False  # whether a schema's keywords that cannot be enforced are passed over
    strict: bool = False  # whether an object's keys come in the schema's order


class EncodeJob(NamedTuple):
    prompt: Prompt
    shape: StructuredOutput | None = None
    echo: bool = False
    add_special_tokens: bool | None = None  # by default, to a text but not to a conversation
    answered: bool = True  # otherwise it is only counted, and may be empty or outrun the context
    pieces: bool = False  # whether each token's entry in the vocabulary is wanted
    bad_words: tuple[str, ...] = ()


class Echo(NamedTuple):
    text: str
    offsets: list[int] | None = None  # of each prompt token, if the text is the whole prompt


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    eos_token_ids: frozenset[int] = frozenset()
    stops: tuple[str, ...] = ()
    grammar: str | None = None
    syntax: Syntax | None = None  # of the answer to a conversation
    echo: Echo | None = None
    pieces: list[str] | None = None
    bad_words: frozenset[tuple[int, ...]] = frozenset()
    opens_thought: bool = False  # whether the prompt ends with the tag that begins one


def field_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Conversation) else "prompt"
