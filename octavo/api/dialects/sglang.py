"""/generate in SGLang's shape."""

import time
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, PlainValidator

from octavo.api.body import refusal
from octavo.api.dialects import fields
from octavo.api.dialects.events import DONE, data
from octavo.api.dialects.fields import (
    MOST_CHOICES,
    Amount,
    Asking,
    Priority,
    Sampling,
    SchemaOrText,
    Seed,
    Siblings,
    Source,
)
from octavo.api.dialects.openai_answer import error_body
from octavo.api.generation import Delta, Generation, GenerationRequest
from octavo.errors import RequestError
from octavo.text.prompts import Json, Prompt, Shape


class SglangSampling(Sampling):
    ignored = frozenset({"spaces_between_special_tokens", "stream_interval"})
    unsupported: ClassVar = {"structural_tag": (), "stop_regex": ([],)}

    max_new_tokens: Amount = 128
    min_new_tokens: Amount = 0
    n: Siblings = 1
    sampling_seed: Seed | None = None
    no_stop_trim: bool = False
    json_schema: SchemaOrText | None = None
    regex: Source | None = None
    ebnf: Source | None = None

    def translate(self, prompt: Prompt, label: str | None, priority: int) -> GenerationRequest:
        return self.request(
            prompt,
            n=self.n,
            max_tokens=self.max_new_tokens,
            min_tokens=self.min_new_tokens,
            keep_stop=self.no_stop_trim,
            shape=fields.one_shape(
                Shape("json", self.json_schema, "sampling_params.json_schema"),
                Shape("regex", self.regex, "sampling_params.regex"),
                Shape("grammar", self.ebnf, "sampling_params.ebnf"),
            ),
            priority=priority,
            label=label,
            seed=self.seed if self.sampling_seed is None else self.sampling_seed,
        )


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _checked(value: Any) -> Any:
    fields.read_prompts(value)
    return value


Label = Annotated[str, Field(max_length=256)]
Each = Field(min_length=1, max_length=MOST_CHOICES, fail_fast=True)


class SglangBody(Asking):
    ignored = frozenset({"model", "log_metrics", "logprob_start_len", "return_text_in_logprobs"})
    unsupported: ClassVar = {
        "return_logprob": (False,),
        "top_logprobs_num": (0,),
        "return_hidden_states": (False,),
        "input_embeds": (),
        "image_data": ([],),
        "lora_path": (),
    }

    text: Annotated[Any, PlainValidator(_checked, str | list[str])] = None
    input_ids: Annotated[Any, PlainValidator(_checked, list[int] | list[list[int]])] = None
    sampling_params: Annotated[
        list[SglangSampling], Each, BeforeValidator(_listed, SglangSampling | list[SglangSampling])
    ] = [SglangSampling()]
    rid: Annotated[list[Label], Each, BeforeValidator(_listed, Label | list[Label])] | None = None
    priority: Priority = 0  # higher runs first
    stream: bool = False

    @classmethod
    def fits(cls, value: Json) -> bool:
        return value.get("text") is not None or value.get("input_ids") is not None

    @property
    def given(self) -> Any:
        return self.input_ids if self.text is None else self.text

    def translate(self) -> list[GenerationRequest]:
        if self.text is not None and self.input_ids is not None:
            raise refusal("input_ids", "it cannot be given together with text")
        prompts = fields.read_prompts(self.given)

        def spread(name: str, values: list[Any]) -> list[Any]:
            if len(values) not in (1, len(prompts)):
                raise refusal(name, f"there are {len(values)}, for {len(prompts)} prompts")
            return values * (len(prompts) // len(values))

        settings = spread("sampling_params", self.sampling_params)
        rows = zip(settings, prompts, spread("rid", self.rid or [None]), strict=True)
        return fields.within_limit(
            [each.translate(p, rid, -self.priority) for each, p, rid in rows]
        )


class SglangWriter:
    def __init__(self, body: SglangBody, generation: Generation) -> None:
        self._generation = generation
        self._labels = [r.label for r in generation.requests for _ in range(r.n)]
        self._several = len(self._labels) > 1 or fields.read_prompts(body.given) is body.given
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
        return data(error_body(error))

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
