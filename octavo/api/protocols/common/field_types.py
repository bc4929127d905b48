"""The pydantic types of the fields that protocols share, with their limits."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, StrictInt

from octavo.api.body import load_json
from octavo.engine.sampling_params import MAX_TOP_LOGPROBS
from octavo.tokenizer.types import Json

T = TypeVar("T")

MAX_N, MAX_CHOICES = 128, 1024
MAX_STOPS, MAX_STOP_LENGTH = 256, 4096
MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH = 256, 256
MAX_ID_LENGTH, MAX_SALT_LENGTH = 256, 1024
MAX_MESSAGES, MAX_TOOLS = 65536, 1024
MAX_BIASES, MAX_STOP_IDS = 1 << 18, 1024  # the biases are counted over all choices
MAX_SCHEMA_LENGTH = 1 << 20  # characters
_TOOL_NAME = r"^[A-Za-z0-9_.:/-]{1,128}$"


def _not_bool(value: object) -> object:
    """Refuses true and false, which pydantic would read as 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def read_prompts(value: Any, *, most: int = MAX_CHOICES) -> Any:
    """Checks one prompt or a batch of them. Returns a batch itself, or a new batch of one."""
    several = isinstance(value, list) and value and isinstance(value[0], str | list)
    if several and len(value) > most:
        raise ValueError(f"a request may have {most} prompts at most")
    prompts = value if several else [value]
    for prompt in prompts:
        is_token_ids = type(prompt) is list and set(map(type, prompt)) <= {int}
        if not (is_token_ids or isinstance(prompt, str)):
            raise ValueError("Input should be a string, a list of token ids, or a list of those")
    return prompts


def check_size(value: T) -> T:
    """Returns a JSON value as it is, or raises ValueError if its text is over the limit."""
    if len(json.dumps(value, allow_nan=False, ensure_ascii=False)) > MAX_SCHEMA_LENGTH:
        raise ValueError(f"it is over {MAX_SCHEMA_LENGTH >> 20} MiB")
    return value


def from_string(expand: Callable[[str], object], accepted: Any) -> BeforeValidator:
    """Lets a string stand for a field's full form. `accepted` is the type that OpenAPI shows."""
    return BeforeValidator(lambda v: expand(v) if isinstance(v, str) else v, accepted)


def _pairs_as_object(value: object) -> object:
    """Reads a list of [token, bias] pairs, which llama.cpp also takes for `logit_bias`."""
    if isinstance(value, list) and all(isinstance(p, list) and len(p) == 2 for p in value):
        return {str(token): bias for token, bias in value}
    return value


NOT_BOOL = BeforeValidator(_not_bool)


def _number(**bounds: Any) -> tuple[Any, ...]:
    """Annotates a number with these bounds."""
    return Field(**bounds), NOT_BOOL


Positive = Annotated[int, *_number(ge=1)]
NonNegative = Annotated[int, *_number(ge=0)]
ChoiceCount = Annotated[int, *_number(ge=1, le=MAX_N)]
TopLogprobs = Annotated[int, *_number(ge=0, le=MAX_TOP_LOGPROBS)]
Priority = Annotated[int, *_number(ge=-(2**63), lt=2**63)]
Seed = Annotated[int, *_number(ge=-(2**63), lt=2**64)]
Bias = Annotated[float, *_number(ge=-100, le=100)]
LogitBias = Annotated[
    dict[int, Bias], Field(max_length=MAX_BIASES), BeforeValidator(_pairs_as_object)
]
TokenBudget = Annotated[int, *_number(ge=-1, lt=2**63)]  # -1 is no limit
RequestId = Annotated[str, Field(max_length=MAX_ID_LENGTH)]
Salt = Annotated[str, Field(max_length=MAX_SALT_LENGTH)]
BadWords = Annotated[
    tuple[Annotated[str, Field(min_length=1, max_length=MAX_BAD_WORD_LENGTH)], ...],
    Field(max_length=MAX_BAD_WORDS, fail_fast=True),
]
# Stops at its first bad entry: an error for each of millions would take long to build.
FailFastList = Annotated[list[T], Field(fail_fast=True)]
TokenIds = FailFastList[StrictInt]
StopTokenIds = Annotated[TokenIds, Field(max_length=MAX_STOP_IDS)]
Stops = Annotated[
    tuple[Annotated[str, Field(max_length=MAX_STOP_LENGTH)], ...],
    Field(max_length=MAX_STOPS, fail_fast=True),
    from_string(lambda stop: [stop], str | list[str]),
    AfterValidator(lambda stops: tuple(filter(None, stops))),
]
PromptInput = str | list[int] | list[str | list[int]]  # one prompt or a batch, as text or as ids
Prompts = Annotated[list[str | list[int]], PlainValidator(read_prompts, PromptInput)]
Messages = Annotated[list[T], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
ToolList = Annotated[list[T], Field(max_length=MAX_TOOLS, fail_fast=True)]
ToolName = Annotated[str, Field(pattern=_TOOL_NAME)]
ToolMode = Literal["none", "auto", "required"]
JsonObject = Annotated[Json, AfterValidator(check_size)]
SchemaOrText = Annotated[JsonObject, from_string(lambda text: load_json(text.encode()), Json | str)]
GrammarText = Annotated[str, Field(max_length=MAX_SCHEMA_LENGTH)]
ChoiceList = Annotated[list[str], Field(min_length=1, fail_fast=True), AfterValidator(check_size)]
