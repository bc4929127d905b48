"""Log-probabilities of one step's drawn tokens and prompt tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octavo.engine.runner.input_buffers import fetch, upload
from octavo.engine.sampling_params import MAX_TOP_LOGPROBS
from octavo.engine.sequence import Drawing
from octavo.engine.step import Chunk
from octavo.engine.types import MASKED_LOGPROB, Logprobs
from octavo_kernels.ops import Rows


class Scoring:
    """Made before the draw, since min_p edits the logits. Only `collect` waits for the device."""

    def __init__(self, logits: Rows, chunks: list[Chunk], sampled: list[Drawing]) -> None:
        self._drawn = {r: s for r, s in enumerate(sampled) if s.sampling.top_logprobs is not None}
        self._prompts = [(c.sequence, c.sequence.tokens[at + 1]) for c in chunks for at in c.scores]
        self._logprobs: Tensor | None = None
        self._results: list[Callable[[], list[Any]]] = []
        if rows := [*self._drawn, *range(len(sampled), len(sampled) + len(self._prompts))]:
            chosen = logits.data[upload(rows, logits.data.device), : logits.width]
            self._logprobs = chosen.log_softmax(1)

    def pick(self, drawn: Tensor) -> None:
        logprobs, self._logprobs = self._logprobs, None
        if logprobs is None:
            return
        rows = upload(list(self._drawn), drawn.device, torch.int64)
        known = upload([token for _, token in self._prompts], drawn.device, torch.int64)
        tokens = torch.cat([drawn[rows].long().clamp(min=0), known])
        # Always as many, or the order of ties would depend on what others ask for.
        top, ids = logprobs.topk(min(MAX_TOP_LOGPROBS, logprobs.shape[1]))
        values = torch.cat([logprobs.gather(1, tokens[:, None]), top], 1)
        self._results = [
            fetch(values.nan_to_num(MASKED_LOGPROB).clamp(min=MASKED_LOGPROB)),
            fetch(ids),
        ]

    def collect(self) -> dict[Drawing, Logprobs]:
        """The drawn tokens' scores. Those of prompts join their sequences' `prompt_logprobs`."""
        if not self._results:
            return {}
        sequences = [*self._drawn.values(), *(sequence for sequence, _ in self._prompts)]
        scores = [
            Logprobs(own, list(zip(ids[: sequence.sampling.top_logprobs or 0], top, strict=False)))
            for sequence, (own, *top), ids in zip(
                sequences, *(wait() for wait in self._results), strict=True
            )
        ]
        for (sequence, _), score in zip(self._prompts, scores[len(self._drawn) :], strict=True):
            sequence.prompt_logprobs.append(score)
        return dict(zip(self._drawn.values(), scores, strict=False))
