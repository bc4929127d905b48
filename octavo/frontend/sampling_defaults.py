"""Builds `SamplingParams` from a request, the model's generation config and the server's limits."""

import random
from dataclasses import replace

from octavo.config.sampling_fields import sampling_overrides
from octavo.config.served_model import ServedModel
from octavo.config.settings import Settings
from octavo.engine.sampling_params import SamplingParams, ThinkingBudget
from octavo.frontend.types import GenerationRequest
from octavo.tokenizer.types import Encoded

_SEED_STRIDE = 0xD1B54A32D192ED03  # so that no choice repeats the answer to a nearby seed


class SamplingDefaults:
    """Fills in what a request leaves to the server."""

    def __init__(self, model: ServedModel, settings: Settings) -> None:
        self._model, defaults = model, model.defaults
        self._limit = settings.max_tokens_limit or model.context_length
        self._seeds = random.Random(settings.seed)
        self._logprobs_mode = settings.logprobs_mode
        self._suppressed = frozenset(defaults.suppress_tokens or ())
        self._suppressed_first = frozenset(defaults.begin_suppress_tokens or ())
        eos_ids = {(token,) for token in model.eos_token_ids}  # which transformers never bans
        self._bad_sequences = frozenset(map(tuple, defaults.bad_words_ids or ())) - eos_ids
        self._stops = tuple(filter(None, defaults.stop_strings or ()))

    def apply(self, request: GenerationRequest, encoded: Encoded) -> list[SamplingParams]:
        """Returns the parameters of each choice. The first choice's are the same for any `n`."""
        defaults = self._model.defaults
        greedy = {} if defaults.do_sample else {"temperature": 0.0}
        values = {**sampling_overrides(defaults), **greedy, **request.sampling}
        asked = request.max_tokens, defaults.max_new_tokens, request.default_max_tokens
        max_tokens = min(self._limit, next((n for n in asked if n is not None), self._limit))
        eos_ids = self._model.eos_token_ids | encoded.eos_token_ids
        min_tokens = self._min_tokens(request, encoded)
        if request.ignore_eos:  # a grammar must still be able to end
            eos_ids, min_tokens = (
                (eos_ids, max_tokens) if encoded.grammar else (frozenset(), min_tokens)
            )
        counts = [n for n in (request.top_logprobs, request.prompt_logprobs) if n is not None]
        echoes_logprobs = request.top_logprobs is not None and encoded.echo and encoded.echo.offsets
        first = SamplingParams(
            max_tokens=max_tokens,
            min_tokens=min_tokens,
            seed=self._seeds.getrandbits(64) if request.seed is None else request.seed,
            stop_token_ids=eos_ids | request.stop_token_ids,
            logit_bias=request.logit_bias,
            top_logprobs=max(counts, default=None),
            prompt_logprobs=bool(echoes_logprobs) or request.prompt_logprobs is not None,
            logprobs_mode=request.logprobs_mode or self._logprobs_mode,
            suppress_tokens=self._suppressed,
            begin_suppress_tokens=self._suppressed_first,
            bad_sequences=self._bad_sequences,
            bad_words=encoded.bad_words,
            thinking_budget=_thinking_budget(request.thinking_budget, encoded, max_tokens),
            **values,
        )
        return [
            first,
            *(replace(first, seed=first.seed + i * _SEED_STRIDE) for i in range(1, request.n)),
        ]

    def default_stops(self, request: GenerationRequest) -> tuple[str, ...]:
        """The model's own stop strings. `ignore_eos` turns them off, as it does end tokens."""
        return () if request.ignore_eos else self._stops

    def _min_tokens(self, request: GenerationRequest, encoded: Encoded) -> int:
        if request.min_tokens is not None:
            return request.min_tokens
        defaults = self._model.defaults
        if defaults.min_new_tokens is not None:
            return defaults.min_new_tokens
        return max(0, (defaults.min_length or 0) - len(encoded.ids))


def _thinking_budget(
    tokens: int | None, encoded: Encoded, max_tokens: int
) -> ThinkingBudget | None:
    """Returns the limit on reasoning tokens, or None where it could never take effect."""
    if tokens is None or tokens >= max_tokens:
        return None
    unparsed = "open" if encoded.opens_reasoning else "optional"
    thought = encoded.syntax.reasoning if encoded.syntax else unparsed
    if thought == "none":
        return None
    start, end = encoded.reasoning_format.start, encoded.reasoning_format.end
    return ThinkingBudget(tokens, start.encode(), end.encode(), is_open=thought == "open")
