"""The base classes of every body that asks for a generation, and the sampling fields."""

import abc
import json
from dataclasses import replace
from typing import Any, ClassVar

from octavo.api.body import Schema, Unsupported, agreed, not_supported
from octavo.api.protocols.common import field_types, vendor_fields
from octavo.api.protocols.common.structured_output import StructuredOutputFields
from octavo.api.protocols.common.thinking import ThinkingFields
from octavo.config.sampling_fields import sampling_overrides, with_sampling_fields
from octavo.engine.sampling_params import LogprobsMode
from octavo.engine.types import RoutingHints
from octavo.errors import invalid_field
from octavo.frontend.types import GenerationRequest
from octavo.tokenizer.types import Conversation, Json, Prompt, StructuredOutput

_UNLIMITED_TOKENS = 2**31 - 1  # clamped to the context, like any other limit


class GenerationBody(Schema, abc.ABC):
    """The body of a route that generates. A protocol adds its fields and `translate`."""

    ignored = vendor_fields.WITHOUT_EFFECT
    unsupported: ClassVar[Unsupported] = vendor_fields.UNSUPPORTED

    smg_prefill_priority: field_types.Priority | None = None  # higher runs first, as in SGLang
    smg_decode_priority: field_types.Priority | None = None

    @classmethod
    def fits(cls, value: Json) -> bool:
        """Whether this schema should read the JSON, where one route takes several schemas."""
        return True

    @property
    def streamed(self) -> bool:
        """Whether the response is a stream. A schema without a `stream` field may override this."""
        return bool(getattr(self, "stream", False))

    @abc.abstractmethod
    def translate(self) -> list[GenerationRequest]:
        """Returns one internal request for each prompt, or raises a 400 that names a field."""

    def with_stage_priorities(
        self, requests: list[GenerationRequest], hints: RoutingHints, stages: int
    ) -> tuple[list[GenerationRequest], RoutingHints]:
        """Applies SGLang's priorities for the prefill stage and the decode stage.

        With only one stage, it takes the decode priority, or else the prefill priority.
        """
        prefill, decode = self.smg_prefill_priority, self.smg_decode_priority
        if decode is None and stages == 1:
            decode = prefill
        prefill_priority = requests[0].priority if prefill is None else -prefill
        if decode is not None:
            requests = [replace(request, priority=-decode) for request in requests]
        return requests, hints._replace(prefill_priority=prefill_priority)


@with_sampling_fields(field_types.NOT_BOOL)
class SamplingFields(ThinkingFields, StructuredOutputFields):
    """The sampling fields that every generating route takes, under any of their synonyms.

    `with_sampling_fields` adds those of `SamplingParams`, such as `temperature` and `top_p`. Each
    route declares its own token limit, since their defaults differ.
    """

    ignored = vendor_fields.WITHOUT_EFFECT
    unsupported: ClassVar[Unsupported] = vendor_fields.UNSUPPORTED

    repeat_last_n: int = -1  # llama.cpp's window for the penalties; -1 is the whole context
    logit_bias: field_types.LogitBias = {}
    bad_words: field_types.BadWords = ()
    seed: field_types.Seed | None = None
    min_tokens: field_types.NonNegative | None = None
    stop: field_types.Stops = ()
    stop_token_ids: field_types.StopTokenIds = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    logprobs_mode: LogprobsMode | None = None
    priority: field_types.Priority = 0
    request_id: field_types.RequestId | None = None
    cache_salt: field_types.Salt = ""
    extra_key: field_types.Salt = ""

    @classmethod
    def normalized(cls, body: Json) -> Json:
        """Unpacks SGLang's `sampling_params`, and reads llama.cpp's `n_predict` of -1."""
        if isinstance(body.get("sampling_params"), dict):
            params = body.pop("sampling_params")
            body = merge_sampling_params(body, params)
        if body.get("n_predict") == -1:
            del body["n_predict"]
            if body.keys().isdisjoint(vendor_fields.TOKEN_LIMITS):
                body["n_predict"] = _UNLIMITED_TOKENS
        return super().normalized(body)

    def request(
        self, prompt: Prompt, max_tokens: int | None, *outputs: StructuredOutput | None, **own: Any
    ) -> GenerationRequest:
        """Builds the internal request from these fields, and from those that a route adds.

        `outputs` are the structured outputs that the route's fields ask for. `own` are further
        fields of `GenerationRequest`, which win over those that are set here.
        """
        self._check(max_tokens)
        budget = self.requested_budget()
        output = self.requested_output(*outputs, self.output_config.structured_output())
        if isinstance(prompt, Conversation):
            prompt = replace(prompt, variables={**prompt.variables, **self.template_variables()})
        else:
            self.refuse_template_fields()
        request = GenerationRequest(
            prompt,
            max_tokens=max_tokens,
            sampling=sampling_overrides(self),
            logit_bias=self.logit_bias,
            bad_words=self.bad_words,
            seed=None if self.seed == -1 else self.seed,  # -1 means random to vLLM and llama.cpp
            min_tokens=self.min_tokens,
            stops=self.stop,
            stop_token_ids=frozenset(self.stop_token_ids),
            keep_stop=self.include_stop_str_in_output,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            add_special_tokens=self.add_special_tokens,
            logprobs_mode=self.logprobs_mode,
            priority=self.priority,
            label=self.request_id,
            cache_salt=joined_salt(self.cache_salt, self.extra_key),
            thinking_budget=budget,
            structured_output=output,
        )
        return replace(request, **own)

    def _check(self, max_tokens: int | None) -> None:
        """Refuses values that are valid alone but not together."""
        if max_tokens is not None and (self.min_tokens or 0) > max_tokens:
            raise invalid_field("min_tokens", f"it is above the limit of tokens ({max_tokens})")
        given = sampling_overrides(self)
        repeats = given.get("repetition_penalty", 1) != 1
        penalised = repeats or given.get("presence_penalty") or given.get("frequency_penalty")
        if penalised and self.repeat_last_n != -1:
            raise not_supported("repeat_last_n", (-1,))


def merge_sampling_params(outer: Json, sampling_params: Json) -> Json:
    """Returns a body's fields and those of its `sampling_params` as one. They must not disagree."""
    return outer | {
        name: agreed({name: outer.get(name), f"sampling_params.{name}": value})
        for name, value in sampling_params.items()
        if value is not None
    }


def joined_salt(cache_salt: str, extra_key: str) -> str:
    """Joins SGLang's two fields that partition the prefix cache. A request may set both."""
    if cache_salt and extra_key:
        return json.dumps([cache_salt, extra_key])
    return cache_salt or extra_key


def check_totals(requests: list[GenerationRequest]) -> list[GenerationRequest]:
    """Returns a body's requests, or raises a 400 if together they pass a limit."""
    max_choices, max_biases = field_types.MAX_CHOICES, field_types.MAX_BIASES
    if sum(request.n for request in requests) > max_choices:
        raise invalid_field("n", f"prompts times n may be {max_choices} at most")
    if sum(request.n * len(request.logit_bias) for request in requests) > max_biases:
        reason = f"its entries times the choices may be {max_biases} at most"
        raise invalid_field("logit_bias", reason)
    return requests
