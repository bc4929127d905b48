"""A request's penalties and biases, as a short list of edits that grows with its answer."""

import copy
from array import array

from octavo.engine.sampling_params import SamplingParams
from octavo.engine.types import Request


class Penalties:
    """The logit of `ids[i]` is made `factors[i]` times worse, and then gains `offsets[i]`."""

    @classmethod
    def of(cls, request: Request) -> "Penalties | None":
        asked = request.sampling
        neutral = asked.repetition_penalty == 1 and not (
            asked.presence_penalty or asked.frequency_penalty or asked.logit_bias
        )
        if neutral:
            return None
        penalties = cls(asked, request.prompt)
        for token in request.output_tokens:
            penalties.count(token)
        return penalties

    def __init__(self, sampling: SamplingParams, prompt: list[int]) -> None:
        self._sampling = sampling
        self.ids = array("q", set(prompt) if sampling.repetition_penalty != 1 else ())
        self.factors = array("f", [sampling.repetition_penalty]) * len(self.ids)
        self.offsets = array("f", [0]) * len(self.ids)
        self._places = {token: place for place, token in enumerate(self.ids)}
        self._counts: dict[int, int] = {}
        for token, bias in sampling.logit_bias.items():
            self.offsets[self._place(token)] = bias

    def count(self, token: int) -> None:
        """Notes a token of the answer."""
        sampling, place = self._sampling, self._place(token)
        self._counts[token] = count = self._counts.get(token, 0) + 1
        penalty = sampling.presence_penalty + count * sampling.frequency_penalty
        self.factors[place] = sampling.repetition_penalty
        self.offsets[place] = sampling.logit_bias.get(token, 0) - penalty

    def after(self, token: int) -> "Penalties":
        later = copy.copy(self)
        for name in ("ids", "factors", "offsets", "_places", "_counts"):
            setattr(later, name, copy.copy(getattr(self, name)))
        later.count(token)
        return later

    def _place(self, token: int) -> int:
        if token not in self._places:
            self._places[token] = len(self.ids)
            self.ids.append(token)
            self.factors.append(1)
            self.offsets.append(0)
        return self._places[token]
