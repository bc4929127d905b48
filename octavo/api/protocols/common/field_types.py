"""The types of the fields that dialects share, with their limits."""

import json
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, StrictInt

from octavo.api.body import load_json
from octavo.engine.sampling_params import MAX_TOP_LOGPROBS
from octavo.tokenizer.types import Json

T = TypeVar("T")

MAX_N, MAX_CHOICES = 128, 1024
MAX_STOPS, LONGEST_STOP = 256, 4096
MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH = 256, 256
MAX_ID_LENGTH, MAX_SALT_LENGTH = 256, 1024
MAX_MESSAGES, MAX_TOOLS = 65536, 1024
MAX_BIASES, MAX_STOP_IDS = 1 << 18, 1024  # the first over all choices
LARGEST_SCHEMA = 1 << 20  # characters
_TOOL_NAME = r"^[A-Za-z0-9_.:/-]{1,128}$"


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def unreadable(kind: str) -> str:
    return f"a part of type {kind[:32]!r} is not supported: this model reads text"


def read_prompts(value: Any, *, most: int = MAX_CHOICES) -> Any:
    """A batch as it is, and a lone prompt as a batch of one."""
    several = isinstance(value, list) and value and isinstance(value[0], str | list)
    if several and len(value) > most:
        raise ValueError(f"a request may have {most} prompts at most")
    for prompt in value if several else [value]:
        if not (
            isinstance(prompt, str) or (type(prompt) is list and set(map(type, prompt)) <= {int})
        ):
            raise ValueError("Input should be a string, a list of token ids, or a list of those")
    return value if several else [value]


def bounded(value: T) -> T:
    if len(json.dumps(value, allow_nan=False, ensure_ascii=False)) > LARGEST_SCHEMA:
        raise ValueError(f"it is over {LARGEST_SCHEMA >> 20} MiB")
    return value


def _json_text(value: object) -> object:
    return load_json(value.encode()) if isinstance(value, str) else value


def _pairs_as_object(value: object) -> object:
    """llama.cpp also takes biases as a list of [token, bias]."""
    if isinstance(value, list) and all(isinstance(p, list) and len(p) == 2 for p in value):
        return {str(token): bias for token, bias in value}
    return value


NOT_BOOL = BeforeValidator(_not_bool)


def _number(**bounds: Any) -> tuple[Any, ...]:
    return Field(**bounds), NOT_BOOL


Count = Annotated[int, *_number(ge=1)]
Amount = Annotated[int, *_number(ge=0)]
Siblings = Annotated[int, *_number(ge=1, le=MAX_N)]
Alternatives = Annotated[int, *_number(ge=0, le=MAX_TOP_LOGPROBS)]
Priority = Annotated[int, *_number(ge=-(2**63), lt=2**63)]
Seed = Annotated[int, *_number(ge=-(2**63), lt=2**64)]
Bias = Annotated[float, *_number(ge=-100, le=100)]
LogitBias = Annotated[
    dict[int, Bias], Field(max_length=MAX_BIASES), BeforeValidator(_pairs_as_object)
]
Budget = Annotated[int, *_number(ge=-1, lt=2**63)]  # -1 is no limit
RequestId = Annotated[str, Field(max_length=MAX_ID_LENGTH)]
Salt = Annotated[str, Field(max_length=MAX_SALT_LENGTH)]
BadWords = Annotated[
    tuple[Annotated[str, Field(min_length=1, max_length=MAX_BAD_WORD_LENGTH)], ...],
    Field(max_length=MAX_BAD_WORDS, fail_fast=True),
]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Stops = Annotated[
    tuple[Annotated[str, Field(max_length=LONGEST_STOP)], ...],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(_listed, str | list[str]),
    AfterValidator(lambda stops: tuple(filter(None, stops))),
]
Prompts = Annotated[
    list[str | list[int]], PlainValidator(read_prompts, str | list[int] | list[str | list[int]])
]
Messages = Annotated[list[T], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
ToolList = Annotated[list[T], Field(max_length=MAX_TOOLS, fail_fast=True)]
ToolName = Annotated[str, Field(pattern=_TOOL_NAME)]
Object = Annotated[Json, AfterValidator(bounded)]
SchemaOrText = Annotated[Object, BeforeValidator(_json_text, Json | str)]
Source = Annotated[str, Field(max_length=LARGEST_SCHEMA)]
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True), AfterValidator(bounded)]
