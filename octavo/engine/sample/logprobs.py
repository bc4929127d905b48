"""Logprobs of the tokens that a step samples, and of the prompt tokens that it computes.

A request's `logprobs_mode` says at which stage of sampling its scores are taken:

    raw                  as the model gives them; a prompt's always are
    before_temperature   after penalties, `logit_bias` and masks
    processed            also after `min_p`, the temperature, top-k and top-p
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octavo.engine.runner.input_buffers import download, upload
from octavo.engine.sampling_params import GREEDY_BELOW, MAX_TOP_LOGPROBS, SamplingParams
from octavo.engine.sequence import SampleRow
from octavo.engine.step import Chunk
from octavo.engine.types import MASKED_LOGPROB, Logprobs
from octavo_kernels.ops import Rows


class StepLogprobs:
    """Computes one step's logprobs, for the rows that ask for them.

    Make it before any logits processor runs, call `before_temperature` between their two rounds,
    and call `gather` after sampling. These only queue work on the device, and `collect` waits.
    """

    def __init__(self, logits: Rows, chunks: list[Chunk], rows: list[SampleRow]) -> None:
        self._sampled = {i: r for i, r in enumerate(rows) if r.sampling.top_logprobs is not None}
        # The sequence and the prompt token of each row of logits that follows the sampled ones.
        self._prompts = [
            (c.sequence, c.sequence.tokens[at + 1]) for c in chunks for at in c.logprobs_at
        ]
        self._scores: Tensor | None = None  # a row for each of `_sampled`, and then of `_prompts`
        self._downloads: list[Callable[[], list[Any]]] = []
        if indices := [*self._sampled, *range(len(rows), len(rows) + len(self._prompts))]:
            # Sliced only if needed: on a CPU, one torch call costs 2% of a small model's step.
            self._logits = logits.data[:, : logits.width]
            self._scores = self._logits[upload(indices, self._logits.device)]

    def before_temperature(self) -> None:
        """Takes the logits anew for the rows in that mode."""
        if self._scores is not None and (rows := self._rows_in("before_temperature")):
            places, indices = (
                upload([*each], self._logits.device) for each in (rows, rows.values())
            )
            self._scores[places] = self._logits[indices]

    def gather(self, sampled_ids: Tensor) -> None:
        """Picks each row's own token and its likeliest tokens, and starts to download them."""
        scores, self._scores = self._scores, None
        if scores is None:
            return
        indices = upload(list(self._sampled), scores.device, torch.int64)
        prompt_ids = upload([token for _, token in self._prompts], scores.device, torch.int64)
        tokens = torch.cat([sampled_ids[indices].long().clamp(min=0), prompt_ids])[:, None]
        for place, index in self._rows_in("processed_logprobs", "processed_logits").items():
            sampling = self._sampled[index].sampling
            scores[place] = _as_sampled(self._logits[index], sampling, tokens[place])
        logprobs = scores.log_softmax(1)
        for place in self._rows_in("raw_logits", "processed_logits"):
            logprobs[place] = scores[place]
        # Always the same number, or the order of ties would depend on what other requests ask for.
        top, top_ids = logprobs.topk(min(MAX_TOP_LOGPROBS, logprobs.shape[1]))
        own = logprobs.gather(1, tokens)
        values = torch.cat([own, top], 1).nan_to_num(MASKED_LOGPROB).clamp(min=MASKED_LOGPROB)
        ranks = 1 + (logprobs > own).sum(1, keepdim=True)
        self._downloads = [download(values), download(torch.cat([ranks, top_ids], 1))]

    def collect(self) -> dict[SampleRow, Logprobs]:
        """Returns the sampled tokens' logprobs, and adds the prompts' to their sequences."""
        if not self._downloads:
            return {}
        values, top_ids = (wait() for wait in self._downloads)
        rows = [*self._sampled.values(), *(sequence for sequence, _ in self._prompts)]
        found = [
            Logprobs(own, list(zip(ids[: row.sampling.top_logprobs or 0], top, strict=False)), rank)
            for row, (own, *top), (rank, *ids) in zip(rows, values, top_ids, strict=True)
        ]
        for (sequence, _), logprobs in zip(self._prompts, found[len(self._sampled) :], strict=True):
            sequence.prompt_logprobs.append(logprobs)
        return dict(zip(self._sampled.values(), found, strict=False))

    def _rows_in(self, *modes: str) -> dict[int, int]:
        """Maps the place in `_scores` of each sampled row in these modes to its row of logits."""
        return {
            place: index
            for place, (index, row) in enumerate(self._sampled.items())
            if row.sampling.logprobs_mode in modes
        }


def _as_sampled(logits: Tensor, sampling: SamplingParams, token: Tensor) -> Tensor:
    """Applies the temperature, top-k and top-p to one row, as the sampling kernel does.

    The kernel sums in another order, so at the edge of top-p it may have sampled a `token` that
    this would mask. That one is kept.
    """
    if sampling.temperature < GREEDY_BELOW:
        return logits
    kept = scaled = logits / sampling.temperature
    if 0 < sampling.top_k < len(kept):
        kept = kept.masked_fill(kept < kept.topk(sampling.top_k).values[-1], -math.inf)
    if sampling.top_p < 1:
        ranked = kept.sort(descending=True).values
        last = (ranked.double().softmax(0).cumsum(0)[:-1] < sampling.top_p).sum(0, keepdim=True)
        kept = kept.masked_fill(kept < ranked[last], -math.inf)
    return kept.scatter(0, token, scaled[token])
