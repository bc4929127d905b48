"""The kinds of field that dialects share, and their limits."""

import abc
import json
from dataclasses import replace
from typing import Annotated, Any, TypeVar

import pydantic_core
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, StrictInt

from octavo.api.body import Schema, refusal
from octavo.api.generation import GenerationRequest
from octavo.engine.messages import MOST_ALTERNATIVES, Route
from octavo.text.prompts import Json, Prompt, Shape, Tools

T = TypeVar("T")

MOST_N, MOST_CHOICES = 128, 1024
MOST_STOPS, LONGEST_STOP = 256, 4096
MOST_MESSAGES, MOST_TOOLS = 65536, 1024
MOST_BIASES, MOST_STOP_IDS = 1 << 18, 1024  # the first over all choices
LARGEST_SCHEMA = 1 << 20  # characters
_TOOL_NAME = r"^[A-Za-z0-9_.:/-]{1,128}$"
_TEXT_PARTS = "text", "input_text", "output_text"


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _text_of(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(kind, str) and kind not in _TEXT_PARTS:
            raise ValueError(unreadable(kind))
        if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise ValueError('each part should be {"type": "text", "text": a string}')
    return "\n".join(part["text"] for part in content)


def unreadable(kind: str) -> str:
    return f"a part of type {kind[:32]!r} is not supported: this model reads text"


def read_prompts(value: Any, *, most: int = MOST_CHOICES) -> Any:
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
    return pydantic_core.from_json(value) if isinstance(value, str) else value


def _number(**bounds: Any) -> tuple[Any, ...]:
    return Field(**bounds), BeforeValidator(_not_bool)


Count = Annotated[int, *_number(ge=1)]
Amount = Annotated[int, *_number(ge=0)]
Siblings = Annotated[int, *_number(ge=1, le=MOST_N)]
Alternatives = Annotated[int, *_number(ge=0, le=MOST_ALTERNATIVES)]
Priority = Annotated[int, *_number(ge=-(2**63), lt=2**63)]
Seed = Annotated[int, *_number(ge=-(2**63), lt=2**64)]
TopK = Annotated[int, *_number(ge=-1)]
Temperature = Annotated[float, *_number(ge=0, le=1e6)]
Share = Annotated[float, *_number(ge=0, le=1)]
Penalty = Annotated[float, *_number(ge=-2, le=2)]
Repetition = Annotated[float, *_number(ge=0.01, le=100)]
Bias = Annotated[float, *_number(ge=-100, le=100)]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Stops = Annotated[
    tuple[Annotated[str, Field(max_length=LONGEST_STOP)], ...],
    Field(max_length=MOST_STOPS, fail_fast=True),
    BeforeValidator(_listed, str | list[str]),
    AfterValidator(lambda stops: tuple(filter(None, stops))),
]
Text = Annotated[str, BeforeValidator(_text_of, str | list[dict[str, str]])]
Prompts = Annotated[
    list[str | list[int]], PlainValidator(read_prompts, str | list[int] | list[str | list[int]])
]
Messages = Annotated[list[T], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)]
ToolList = Annotated[list[T], Field(max_length=MOST_TOOLS, fail_fast=True)]
ToolName = Annotated[str, Field(pattern=_TOOL_NAME)]
Object = Annotated[Json, AfterValidator(bounded)]
SchemaOrText = Annotated[Object, BeforeValidator(_json_text, Json | str)]
Source = Annotated[str, Field(max_length=LARGEST_SCHEMA)]
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True), AfterValidator(bounded)]


class Asking(Schema, abc.ABC):
    # A body that asks for a generation.

    smg_prefill_priority: Priority | None = None  # higher runs first, as in SGLang
    smg_decode_priority: Priority | None = None

    @classmethod
    def fits(cls, value: Json) -> bool:
        return True

    @property
    def streamed(self) -> bool:
        return bool(getattr(self, "stream", False))

    @abc.abstractmethod
    def translate(self) -> list[GenerationRequest]: ...

    def in_legs(
        self, requests: list[GenerationRequest], route: Route, legs: int
    ) -> tuple[list[GenerationRequest], Route]:
        """Gives each leg its priority. A lone leg takes the decode leg's, or else the other's."""
        prefill, decode = self.smg_prefill_priority, self.smg_decode_priority
        if decode is None and legs == 1:
            decode = prefill
        route = route._replace(
            prefill_priority=requests[0].priority if prefill is None else -prefill
        )
        return [r if decode is None else replace(r, priority=-decode) for r in requests], route


class Sampling(Schema):
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: TopK | None = None
    min_p: Share | None = None
    repetition_penalty: Repetition | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[dict[int, Bias], Field(max_length=MOST_BIASES)] = {}
    seed: Seed | None = None
    stop: Stops = ()
    stop_token_ids: Annotated[TokenIds, Field(max_length=MOST_STOP_IDS)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    def request(self, prompt: Prompt, **options: Any) -> GenerationRequest:
        values = {name: getattr(self, name) for name in Sampling.model_fields}
        values["stops"] = values.pop("stop")
        values["stop_token_ids"] = frozenset(self.stop_token_ids)
        return GenerationRequest(prompt, **values | options)


def within_limit(requests: list[GenerationRequest]) -> list[GenerationRequest]:
    if sum(request.n for request in requests) > MOST_CHOICES:
        raise refusal("n", f"prompts times n may be {MOST_CHOICES} at most")
    if sum(request.n * len(request.logit_bias) for request in requests) > MOST_BIASES:
        raise refusal("logit_bias", f"its entries times the choices may be {MOST_BIASES} at most")
    return requests


def one_shape(*shapes: Shape | None) -> Shape | None:
    given = [shape for shape in shapes if shape and shape.source is not None]
    if len(given) > 1:
        raise refusal(given[1].field, f"it cannot be given together with {given[0].field}")
    return given[0] if given else None


def any_object(field: str) -> Shape:
    return Shape("json", {"type": "object"}, field)


def tool_spec(
    name: str, description: str | None, parameters: Json | None, strict: bool | None
) -> Json:
    function = {
        "name": name,
        "description": description,
        "parameters": parameters,
        "strict": strict,
    }
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def offer(specs: list[Json], mode: str, names: list[str] | None, parallel: bool) -> Tools | None:
    """`mode` is none, auto or required, and `names` narrows the choice."""
    known = [spec["function"]["name"] for spec in specs]
    if len(set(known)) < len(known):
        raise refusal("tools", f"two are named {max(known, key=known.count)}")
    for spec in specs:
        if (spec["function"].get("parameters") or {}).get("type", "object") != "object":
            raise refusal("tools", f"the parameters of {spec['function']['name']} are no object")
    if mode == "required" and not specs:
        raise refusal("tool_choice", "a call is required, but there are no tools")
    for name in set(names or ()) - set(known):
        raise refusal("tool_choice", f"there is no tool named {name[:128]!r}")
    if mode == "none" or not specs:
        return None
    try:
        bounded(specs)
    except ValueError as error:
        raise refusal("tools", str(error)) from None
    return Tools(specs, mode == "required", None if names is None else tuple(names), parallel)


def read_arguments(text: str) -> Json:
    """As much as can be read of a call's arguments, which may be empty or cut off."""
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False, allow_partial="trailing-strings")
        json.dumps(value, allow_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def tool_call(call_id: str, name: str, arguments: Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def effort_variables(effort: str | None) -> Json:
    """Templates read the one or the other."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
