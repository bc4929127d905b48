"""Fills in what a request leaves to the server."""

import random
from dataclasses import replace

from octavo.api.generation import GenerationRequest
from octavo.engine.messages import SamplingParams
from octavo.generation_defaults import GenerationDefaults
from octavo.served import ServedModel
from octavo.settings import Settings
from octavo.text.prompts import Encoded

_DEFAULTED = GenerationDefaults.model_fields.keys() - {"max_new_tokens"}
_SEED_STRIDE = 0xD1B54A32D192ED03  # so that no choice repeats the answer to a nearby seed


class SamplingRules:
    def __init__(self, model: ServedModel, settings: Settings) -> None:
        self._model = model
        self._limit = settings.max_tokens_limit or model.context_length
        self._seeds = random.Random(settings.seed)

    def __call__(self, request: GenerationRequest, encoded: Encoded) -> list[SamplingParams]:
        """One for each choice. The first is the same for any `n`."""
        defaults = self._model.defaults
        values = {
            name: getattr(defaults if getattr(request, name) is None else request, name)
            for name in _DEFAULTED
        }
        values["top_k"] = max(0, values["top_k"])
        wishes = request.max_tokens, defaults.max_new_tokens, request.default_max_tokens
        most = min(self._limit, next((w for w in wishes if w is not None), self._limit))
        ends = self._model.eos_token_ids | encoded.eos_token_ids
        least = request.min_tokens
        if request.ignore_eos:  # a grammar must still be able to end
            ends, least = (ends, most) if encoded.grammar else (frozenset(), least)
        scored = request.alternatives is not None
        first = SamplingParams(
            max_tokens=most,
            min_tokens=least,
            seed=self._seeds.getrandbits(64) if request.seed is None else request.seed,
            stop_token_ids=ends | request.stop_token_ids,
            logit_bias=request.logit_bias,
            alternatives=request.alternatives,
            scores_prompt=bool(scored and encoded.echo and encoded.echo.offsets),
            **values,
        )
        return [
            first,
            *(replace(first, seed=first.seed + i * _SEED_STRIDE) for i in range(1, request.n)),
        ]
