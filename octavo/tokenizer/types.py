"""The records that go into the tokenizer and come out of it, and those of the output parser."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from octavo.models.vision.types import ImageLayout
from octavo.tokenizer.chat_formats import THINK_TAGS, ReasoningFormat, ToolCallFormat

Json = dict[str, Any]
# Whether an answer has no reasoning, may begin with some, or starts inside reasoning that the
# prompt has opened.
ReasoningMode = Literal["none", "optional", "open"]
# How an XML tool call writes a value: as a string without quotes, as that or `null`, or as JSON.
ValueEncoding = Literal["text", "nullable", "json"]
PieceKind = Literal["text", "reasoning", "call", "arguments"]


@dataclass(frozen=True)
class Tools:
    """The tools that a request offers, with its `tool_choice`."""

    specs: list[Json]  # as in OpenAI's chat API, which is the form that templates take
    required: bool = False  # whether the answer must be a call
    names: tuple[str, ...] | None = None  # those that may be called, if not all
    parallel: bool = True  # whether an answer may have several calls


class ImageInput(NamedTuple):
    """An image in a conversation, as the client gave it."""

    url: str  # a `data:` URL or any other; empty if the client named a stored file
    low_detail: bool = False
    # The request's field, for an image in the turn that is being answered. If any other image
    # cannot be read, the model gets a note in its place.
    field: str | None = None


@dataclass(frozen=True)
class Conversation:
    """A chat prompt, before the chat template has rendered it."""

    messages: list[Json]  # as in OpenAI's chat API, but a tool call's arguments are an object
    tools: Tools | None = None
    # Whether the prompt opens the assistant's turn, leaves the last message open, or does neither.
    ending: Literal["new turn", "continued", "closed"] = "new turn"
    variables: Mapping[str, Any] = field(default_factory=dict)  # `chat_template_kwargs`
    # A message's text has a random mark, on a line of its own, where an image stands. These are
    # by mark. The front end replaces the images by their layouts, in the order of the messages.
    images: Mapping[str, ImageInput] = field(default_factory=dict)
    layouts: Mapping[str, ImageLayout] = field(default_factory=dict)


Prompt = str | list[int] | Conversation


class StructuredOutput(NamedTuple):
    """A constraint on the answer (guided decoding): a JSON schema, regex, choice or grammar."""

    kind: Literal["json", "regex", "choice", "grammar"]
    source: Any  # the schema, the pattern, the list of choices, or GBNF or Lark text
    field: str  # of the request, to name in an error
    lenient: bool = False  # whether to ignore a schema's keywords that cannot be enforced
    strict: bool = False  # whether an object's keys must come in the schema's order


class EncodeJob(NamedTuple):
    """One prompt to tokenize, and what else to prepare for it."""

    prompt: Prompt
    structured_output: StructuredOutput | None = None
    echo: bool = False
    add_special_tokens: bool | None = None  # by default, to a text but not to a conversation
    # False if the prompt is only tokenized or counted. Then it may be empty or exceed the context.
    for_generation: bool = True
    return_token_strs: bool = False
    bad_words: tuple[str, ...] = ()

    @property
    def field(self) -> str:
        """The request's field to name in an error."""
        return prompt_field(self.prompt)

    @property
    def adds_special(self) -> bool:
        """Whether to add special tokens such as BOS. A chat template writes its own."""
        asked = self.add_special_tokens
        return isinstance(self.prompt, str) if asked is None else asked


class Echo(NamedTuple):
    """The text of the prompt that a request with `echo` gets back before its answer."""

    text: str
    offsets: list[int] | None = None  # of each prompt token, if the text is the whole prompt


@dataclass(frozen=True)
class OutputSyntax:
    """Tells the output parser which reasoning and tool calls to expect in one answer."""

    reasoning: ReasoningMode = "none"
    tool_call_format: ToolCallFormat | None = None  # None if no tool can be called
    reasoning_format: ReasoningFormat = THINK_TAGS
    # For XML calls, by tool and parameter. None stands for every parameter that is not listed.
    value_encodings: Mapping[str, Mapping[str | None, ValueEncoding]] = field(default_factory=dict)


@dataclass(frozen=True)
class Encoded:
    """A tokenized prompt, with what generation needs to know from the tokenizer and template."""

    ids: list[int]
    eos_token_ids: frozenset[int] = frozenset()
    stops: tuple[str, ...] = ()  # stop strings that the chat template needs
    grammar: str | None = None  # in llguidance's JSON form
    syntax: OutputSyntax | None = None  # only the answer to a conversation is parsed
    echo: Echo | None = None
    token_strs: list[str] | None = None  # each token's entry in the vocabulary
    bad_words: frozenset[tuple[int, ...]] = frozenset()
    image_starts: tuple[int, ...] = ()  # the position of each run of image tokens
    # These two serve the thinking budget, which also applies to prompts that are no conversation.
    opens_reasoning: bool = False  # whether the prompt ends with the mark that starts reasoning
    reasoning_format: ReasoningFormat = THINK_TAGS


class Piece(NamedTuple):
    """A fragment of a parsed answer.

    The text of a "call" is the tool's name. The "arguments" pieces after it join to a JSON object.
    """

    kind: PieceKind
    text: str


def prompt_field(prompt: Prompt) -> str:
    """Returns the name of the request's field that holds this prompt, for error messages."""
    return "messages" if isinstance(prompt, Conversation) else "prompt"
