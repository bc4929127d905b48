"""/generate in SGLang's shape."""

import time
from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator

from octavo.api.body import agreed
from octavo.api.errors import openai_error
from octavo.api.protocols.common import fields
from octavo.api.protocols.common.events import DONE, data
from octavo.api.protocols.common.field_types import (
    MAX_CHOICES,
    Amount,
    Priority,
    RequestId,
    Salt,
    Siblings,
    read_prompts,
)
from octavo.api.protocols.common.fields import Asking, Sampling
from octavo.errors import RequestError, invalid_field
from octavo.frontend.types import Delta, Generation, GenerationRequest
from octavo.tokenizer.types import Json, Prompt

T = TypeVar("T")


class SglangSampling(Sampling):
    field_prefix = "sampling_params."

    max_new_tokens: Amount = 128
    n: Siblings = 1

    def translate(
        self, prompt: Prompt, rid: str | None, cache_salt: str, extra_key: str, priority: int
    ) -> GenerationRequest:
        """The last four arguments are the fields that stand beside `sampling_params`."""
        return self.request(
            prompt,
            n=self.n,
            max_tokens=self.max_new_tokens,
            priority=-_either("priority", priority, self.priority),
            label=_either("rid", rid, self.request_id),
            cache_salt=fields.joined_salt(
                _either("cache_salt", cache_salt, self.cache_salt),
                _either("extra_key", extra_key, self.extra_key),
            ),
        )


def _either(name: str, beside: T, inside: T) -> T:
    """A field that may stand beside `sampling_params` or in it. The two must not disagree."""
    return agreed({name: beside or None, f"sampling_params.{name}": inside or None}) or inside


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _checked(value: Any) -> Any:
    read_prompts(value)
    return value


Each = Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)
RequestIds = Annotated[list[RequestId], Each, BeforeValidator(_listed, RequestId | list[RequestId])]
Salts = Annotated[list[Salt], Each, BeforeValidator(_listed, Salt | list[Salt])]


class SglangBody(Asking):
    ignored = frozenset({"model"})

    text: Annotated[Any, PlainValidator(_checked, str | list[str])] = None
    input_ids: Annotated[Any, PlainValidator(_checked, list[int] | list[list[int]])] = None
    sampling_params: Annotated[
        list[SglangSampling], Each, BeforeValidator(_listed, SglangSampling | list[SglangSampling])
    ] = [SglangSampling()]
    rid: RequestIds | None = Field(default=None, validation_alias=AliasChoices("rid", "request_id"))
    cache_salt: Salts = [""]
    extra_key: Salts = [""]
    priority: Priority = 0  # higher runs first
    stream: bool = False

    @classmethod
    def fits(cls, value: Json) -> bool:
        return value.get("text") is not None or value.get("input_ids") is not None

    @classmethod
    def normalized(cls, body: Json) -> Json:
        """Moves sampling fields that stand beside `sampling_params` into it."""
        beside = {
            k: body.pop(k) for k in sorted(body.keys() & SglangSampling.accepted - cls.accepted)
        }
        if not beside:
            return body
        if not isinstance(params := body.get("sampling_params", {}), dict):
            raise invalid_field(min(beside), "it belongs in each entry of sampling_params")
        return body | {"sampling_params": fields.merged(beside, params)}

    @property
    def given(self) -> Any:
        return self.input_ids if self.text is None else self.text

    def translate(self) -> list[GenerationRequest]:
        if self.text is not None and self.input_ids is not None:
            raise invalid_field("input_ids", "it cannot be given together with text")
        prompts = read_prompts(self.given)

        def spread(name: str, values: list[Any]) -> list[Any]:
            if len(values) not in (1, len(prompts)):
                raise invalid_field(name, f"there are {len(values)}, for {len(prompts)} prompts")
            return values * (len(prompts) // len(values))

        rows = zip(
            spread("sampling_params", self.sampling_params),
            prompts,
            spread("rid", self.rid or [None]),
            spread("cache_salt", self.cache_salt),
            spread("extra_key", self.extra_key),
            strict=True,
        )
        return fields.within_limit(
            [each.translate(p, rid, salt, key, self.priority) for each, p, rid, salt, key in rows]
        )


class SglangWriter:
    def __init__(self, body: SglangBody, generation: Generation) -> None:
        self._generation = generation
        self._labels = [r.label for r in generation.requests for _ in range(r.n)]
        self._several = len(self._labels) > 1 or read_prompts(body.given) is body.given
        self._so_far: dict[int, Delta] = {}

    def whole(self, choices: list[Delta]) -> Any:
        answers = list(map(self._answer, choices))
        return answers if self._several else answers[0]

    def event(self, delta: Delta) -> str:
        if (so_far := self._so_far.setdefault(delta.index, delta)) is not delta:
            so_far.extend(delta)
        return data(self._answer(so_far) | ({"index": delta.index} if self._several else {}))

    def end(self) -> str:
        return DONE

    def error(self, error: RequestError) -> str:
        return data(openai_error(error))

    def _answer(self, choice: Delta) -> Json:
        generation, usage, reason = self._generation, choice.usage, choice.finish_reason
        details: dict[str | None, Json] = {
            "stop": {"matched": choice.stop},
            "length": {"length": usage.completion_tokens},
        }
        own_id = f"{generation.id}-{choice.index}" if self._several else generation.id
        return {
            "text": choice.text(),
            "output_ids": choice.tokens,
            "meta_info": {
                "id": self._labels[choice.index] or own_id,
                "finish_reason": reason and {"type": reason} | details.get(reason, {}),
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.completion_tokens,
                "cached_tokens": usage.cached_tokens,
                "e2e_latency": time.time() - generation.started,
            },
        }
