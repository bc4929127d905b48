"""The base classes of every body that asks for a generation, and the helpers that they share."""

import abc
import json
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from octavo.api.body import Schema, Unsupported, agreed, load_json, not_supported
from octavo.api.protocols.common import vendor_fields
from octavo.api.protocols.common.field_types import (
    MAX_BIASES,
    MAX_CHOICES,
    MAX_STOP_IDS,
    NOT_BOOL,
    Amount,
    BadWords,
    LogitBias,
    Priority,
    RequestId,
    Salt,
    Seed,
    Stops,
    TokenIds,
    bounded,
)
from octavo.api.protocols.common.output_format import OutputFormatFields, one_shape
from octavo.api.protocols.common.thinking import ThinkingFields
from octavo.config.sampling_fields import sampling_overrides, with_sampling_fields
from octavo.engine.types import RoutingHints
from octavo.errors import invalid_field
from octavo.frontend.types import GenerationRequest
from octavo.tokenizer.types import Conversation, Json, Prompt, Tools

_UNLIMITED_TOKENS = 2**31 - 1  # clamped to the context, like any other limit


class Asking(Schema, abc.ABC):
    # A body that asks for a generation.
    ignored = vendor_fields.WITHOUT_EFFECT
    unsupported: ClassVar[Unsupported] = vendor_fields.UNSUPPORTED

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
        self, requests: list[GenerationRequest], route: RoutingHints, legs: int
    ) -> tuple[list[GenerationRequest], RoutingHints]:
        """Gives each leg its priority. A lone leg takes the decode leg's, or else the other's."""
        prefill, decode = self.smg_prefill_priority, self.smg_decode_priority
        if decode is None and legs == 1:
            decode = prefill
        route = route._replace(
            prefill_priority=requests[0].priority if prefill is None else -prefill
        )
        return [r if decode is None else replace(r, priority=-decode) for r in requests], route


@with_sampling_fields(NOT_BOOL)
class Sampling(ThinkingFields, OutputFormatFields):
    # The fields that work on every route that generates, under any of their synonyms.
    # A route declares its own limit of tokens, since their defaults differ.
    ignored = vendor_fields.WITHOUT_EFFECT
    unsupported: ClassVar[Unsupported] = vendor_fields.UNSUPPORTED

    repeat_last_n: int = -1  # llama.cpp's window for the penalties; -1 is the whole context
    logit_bias: LogitBias = {}
    bad_words: BadWords = ()
    seed: Seed | None = None
    min_tokens: Amount | None = None
    stop: Stops = ()
    stop_token_ids: Annotated[TokenIds, Field(max_length=MAX_STOP_IDS)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    priority: Priority = 0
    request_id: RequestId | None = None
    cache_salt: Salt = ""
    extra_key: Salt = ""

    @classmethod
    def normalized(cls, body: Json) -> Json:
        """Unpacks SGLang's `sampling_params`, and reads llama.cpp's `n_predict` of -1."""
        if isinstance(body.get("sampling_params"), dict):
            params = body.pop("sampling_params")
            body = merged(body, params)
        if body.get("n_predict") == -1:
            del body["n_predict"]
            if body.keys().isdisjoint(vendor_fields.TOKEN_LIMITS):
                body["n_predict"] = _UNLIMITED_TOKENS
        return super().normalized(body)

    def request(self, prompt: Prompt, **options: Any) -> GenerationRequest:
        """Builds the request. `options` are further fields of it, and win unless they are None."""
        self._check(options.get("max_tokens"))
        values: Json = {
            "sampling": sampling_overrides(self),
            "logit_bias": self.logit_bias,
            "bad_words": self.bad_words,
            "seed": None if self.seed == -1 else self.seed,  # random, to vLLM and llama.cpp
            "min_tokens": self.min_tokens,
            "stops": self.stop,
            "stop_token_ids": frozenset(self.stop_token_ids),
            "keep_stop": self.include_stop_str_in_output,
            "ignore_eos": self.ignore_eos,
            "skip_special_tokens": self.skip_special_tokens,
            "add_special_tokens": self.add_special_tokens,
            "priority": self.priority,
            "label": self.request_id,
            "cache_salt": joined_salt(self.cache_salt, self.extra_key),
            "thinking_budget": self.requested_budget(),
            "shape": one_shape(
                options.pop("shape", None),
                self.output_config.shape_if_any(),
                self.requested_shape(),
            ),
        }
        values |= {name: value for name, value in options.items() if value is not None}
        if isinstance(prompt, Conversation):
            prompt = replace(prompt, variables={**prompt.variables, **self.template_variables()})
        else:
            self.refuse_template_fields()
        return GenerationRequest(prompt, **values)

    def _check(self, max_tokens: int | None) -> None:
        if max_tokens is not None and (self.min_tokens or 0) > max_tokens:
            raise invalid_field("min_tokens", f"it is above the limit of tokens ({max_tokens})")
        given = sampling_overrides(self)
        repeats = given.get("repetition_penalty", 1) != 1
        penalised = repeats or given.get("presence_penalty") or given.get("frequency_penalty")
        if penalised and self.repeat_last_n != -1:
            raise not_supported("repeat_last_n", (-1,))


def merged(outer: Json, sampling_params: Json) -> Json:
    """The fields of a body and of its `sampling_params` as one object. They must not disagree."""
    return outer | {
        name: agreed({name: outer.get(name), f"sampling_params.{name}": value})
        for name, value in sampling_params.items()
        if value is not None
    }


def joined_salt(cache_salt: str, extra_key: str) -> str:
    """SGLang has two fields that divide the prefix cache, and a request may set both."""
    return (
        json.dumps([cache_salt, extra_key]) if cache_salt and extra_key else cache_salt or extra_key
    )


def within_limit(requests: list[GenerationRequest]) -> list[GenerationRequest]:
    if sum(request.n for request in requests) > MAX_CHOICES:
        raise invalid_field("n", f"prompts times n may be {MAX_CHOICES} at most")
    if sum(request.n * len(request.logit_bias) for request in requests) > MAX_BIASES:
        raise invalid_field(
            "logit_bias", f"its entries times the choices may be {MAX_BIASES} at most"
        )
    return requests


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
        raise invalid_field("tools", f"two are named {max(known, key=known.count)}")
    for spec in specs:
        if (spec["function"].get("parameters") or {}).get("type", "object") != "object":
            raise invalid_field(
                "tools", f"the parameters of {spec['function']['name']} are no object"
            )
    if mode == "required" and not specs:
        raise invalid_field("tool_choice", "a call is required, but there are no tools")
    for name in set(names or ()) - set(known):
        raise invalid_field("tool_choice", f"there is no tool named {name[:128]!r}")
    if mode == "none" or not specs:
        return None
    try:
        bounded(specs)
    except ValueError as error:
        raise invalid_field("tools", str(error)) from None
    return Tools(specs, mode == "required", None if names is None else tuple(names), parallel)


def read_arguments(text: str) -> Json:
    """A call's arguments as an object, as far as they go if they are cut off.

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


def tool_call(call_id: str, name: str, arguments: Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
