"""SGLang's protocol: /generate with `text` or `input_ids`."""

import time
from dataclasses import replace
from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator

from octavo.api.body import agreed
from octavo.api.protocols.common import field_types
from octavo.api.protocols.common.generation import (
    GenerationBody,
    SamplingFields,
    check_totals,
    joined_salt,
    merge_sampling_params,
)
from octavo.api.protocols.common.writer import Writer, sse_data
from octavo.errors import invalid_field
from octavo.frontend.types import Alternative, Delta, Generation, GenerationRequest, TokenLogprob
from octavo.tokenizer.types import Json, Prompt

T = TypeVar("T")


class SglangSampling(SamplingFields):
    """SGLang's `sampling_params`."""

    field_prefix = "sampling_params."

    max_new_tokens: field_types.NonNegative = 128
    n: field_types.ChoiceCount = 1

    def translate(
        self, prompt: Prompt, rid: str | None, cache_salt: str, extra_key: str, priority: int
    ) -> GenerationRequest:
        """Returns one prompt's request. The last four arguments stand beside `sampling_params`."""
        return self.request(
            prompt,
            self.max_new_tokens,
            n=self.n,
            priority=-_either("priority", priority, self.priority),
            label=_either("rid", rid, self.request_id),
            cache_salt=joined_salt(
                _either("cache_salt", cache_salt, self.cache_salt),
                _either("extra_key", extra_key, self.extra_key),
            ),
        )


def _either(name: str, beside: T, inside: T) -> T:
    """Returns a field that may stand beside `sampling_params` or in it. The two must agree."""
    return agreed({name: beside or None, f"sampling_params.{name}": inside or None}) or inside


def _check_prompts(value: Any) -> Any:
    """Checks one prompt or a batch, and keeps its form, since the response's form follows it."""
    field_types.read_prompts(value)
    return value


def _per_prompt(item: Any) -> tuple[Any, ...]:
    """Annotates a list with one entry for each prompt. A lone value holds for all prompts."""
    limits = Field(min_length=1, max_length=field_types.MAX_CHOICES, fail_fast=True)
    return limits, BeforeValidator(lambda v: v if isinstance(v, list) else [v], item | list[item])


RequestIds = Annotated[list[field_types.RequestId], *_per_prompt(field_types.RequestId)]
Salts = Annotated[list[field_types.Salt], *_per_prompt(field_types.Salt)]
_Start = Annotated[int, field_types.NOT_BOOL, Field(ge=-1)]
Flags = Annotated[list[bool], *_per_prompt(bool)]
Starts = Annotated[list[_Start], *_per_prompt(_Start)]
Counts = Annotated[list[field_types.TopLogprobs], *_per_prompt(field_types.TopLogprobs)]
SamplingList = Annotated[list[SglangSampling], *_per_prompt(SglangSampling)]


class SglangBody(GenerationBody):
    """The body of /generate in SGLang's form: one prompt, or a batch with settings for each."""

    ignored = frozenset({"model"})

    text: Annotated[Any, PlainValidator(_check_prompts, str | list[str])] = None
    input_ids: Annotated[Any, PlainValidator(_check_prompts, list[int] | list[list[int]])] = None
    sampling_params: SamplingList = [SglangSampling()]
    rid: RequestIds | None = Field(default=None, validation_alias=AliasChoices("rid", "request_id"))
    cache_salt: Salts = [""]
    extra_key: Salts = [""]
    priority: field_types.Priority = 0  # higher runs first
    stream: bool = False
    return_logprob: Flags = [False]
    logprob_start_len: Starts = [-1]  # the first prompt token to list; -1 lists only the last
    top_logprobs_num: Counts = [0]
    return_text_in_logprobs: bool = False

    @classmethod
    def fits(cls, value: Json) -> bool:
        return value.get("text") is not None or value.get("input_ids") is not None

    @classmethod
    def normalized(cls, body: Json) -> Json:
        """Moves sampling fields that stand beside `sampling_params` into it."""
        misplaced = body.keys() & (SglangSampling.accepted - cls.accepted)
        beside = {name: body.pop(name) for name in sorted(misplaced)}
        if not beside:
            return body
        if not isinstance(params := body.get("sampling_params", {}), dict):
            raise invalid_field(min(beside), "it belongs in each entry of sampling_params")
        return body | {"sampling_params": merge_sampling_params(beside, params)}

    @property
    def prompt_input(self) -> Any:
        return self.input_ids if self.text is None else self.text

    def translate(self) -> list[GenerationRequest]:
        if self.text is not None and self.input_ids is not None:
            raise invalid_field("input_ids", "it cannot be given together with text")
        prompts = field_types.read_prompts(self.prompt_input)

        def spread(name: str, values: list[Any]) -> list[Any]:
            """Returns one value for each prompt."""
            if len(values) not in (1, len(prompts)):
                raise invalid_field(name, f"there are {len(values)}, for {len(prompts)} prompts")
            return values * (len(prompts) // len(values))

        requests = map(
            SglangSampling.translate,
            spread("sampling_params", self.sampling_params),
            prompts,
            spread("rid", self.rid or [None]),
            spread("cache_salt", self.cache_salt),
            spread("extra_key", self.extra_key),
            [self.priority] * len(prompts),
        )
        names = "return_logprob", "logprob_start_len", "top_logprobs_num"
        options = (spread(name, getattr(self, name)) for name in names)
        return check_totals(list(map(_with_logprobs, requests, *options)))


def _with_logprobs(
    request: GenerationRequest, is_wanted: bool, start: int, alternatives: int
) -> GenerationRequest:
    if not is_wanted:
        return request
    of_prompt = None if start < 0 else alternatives
    return replace(
        request, top_logprobs=alternatives, prompt_logprobs=of_prompt, logprobs_for_ids=True
    )


class SglangWriter(Writer[SglangBody]):
    """Writes SGLang's response. Each event of a stream has the whole text so far."""

    def __init__(self, body: SglangBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._request_ids = [r.label for r in generation.requests for _ in range(r.n)]
        self._prompt_of = [i for i, r in enumerate(generation.requests) for _ in range(r.n)]
        # Only one prompt that is not in a list, with one choice, is answered without a list.
        in_list = field_types.read_prompts(body.prompt_input) is body.prompt_input
        self._is_batch = in_list or len(self._request_ids) > 1
        self._so_far: dict[int, Delta] = {}

    def response(self, choices: list[Delta]) -> Any:
        answers = list(map(self._answer, choices))
        return answers if self._is_batch else answers[0]

    def stream_delta(self, delta: Delta) -> str:
        if (so_far := self._so_far.setdefault(delta.index, delta)) is not delta:
            so_far.extend(delta)
        return sse_data(self._answer(so_far) | ({"index": delta.index} if self._is_batch else {}))

    def _answer(self, choice: Delta) -> Json:
        generation, usage, reason = self.generation, choice.usage, choice.finish_reason
        details: dict[str | None, Json] = {
            "stop": {"matched": choice.stop},
            "length": {"length": usage.completion_tokens},
        }
        own_id = f"{generation.id}-{choice.index}" if self._is_batch else generation.id
        return {
            "text": choice.text(),
            "output_ids": choice.tokens,
            "meta_info": {
                "id": self._request_ids[choice.index] or own_id,
                "finish_reason": reason and {"type": reason} | details.get(reason, {}),
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.completion_tokens,
                "cached_tokens": usage.cached_tokens,
                "e2e_latency": time.time() - generation.started,
                "system_fingerprint": generation.fingerprint,
                **self._logprobs(choice),
            },
        }

    def _logprobs(self, choice: Delta) -> Json:
        """Returns the fields of `return_logprob`. The first prompt token listed has no score."""
        index, starts = self._prompt_of[choice.index], self.body.logprob_start_len
        if (alternatives := self.generation.requests[index].top_logprobs) is None:
            return {}

        def entry(each: TokenLogprob | Alternative) -> tuple[float | None, int, str | None]:
            has_text = self.body.return_text_in_logprobs and each.token
            return each.logprob, each.id, each.token.decode(errors="replace") if has_text else None

        last = TokenLogprob(self.generation.prompt_ids[index][-1], b"", 0, None, [])
        first, *rest = choice.prompt_logprobs[starts[index % len(starts)] :] or [last]
        sides = {
            "input": [first._replace(logprob=None, top_logprobs=[]), *rest],
            "output": choice.logprobs,
        }
        fields: Json = {}
        for side, tokens in sides.items():
            fields[f"{side}_token_logprobs"] = list(map(entry, tokens))
            if alternatives:
                tops = (list(map(entry, each.top_logprobs)) or None for each in tokens)
                fields[f"{side}_top_logprobs"] = list(tops)
        return fields
