"""Logprobs of the tokens that a step samples, and of the prompt tokens that it computes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octavo.engine.runner.input_buffers import download, upload
from octavo.engine.sampling_params import MAX_TOP_LOGPROBS
from octavo.engine.sequence import SampleRow
from octavo.engine.step import Chunk
from octavo.engine.types import MASKED_LOGPROB, Logprobs
from octavo_kernels.ops import Rows


class StepLogprobs:
    """Computes one step's logprobs, for the rows that ask for them.

    The constructor takes the log-softmax, before `min_p` edits the logits. Call `gather` after
    sampling. Both only queue work on the device, and `collect` waits for it.
    """

    def __init__(self, logits: Rows, chunks: list[Chunk], rows: list[SampleRow]) -> None:
        self._sampled = {i: r for i, r in enumerate(rows) if r.sampling.top_logprobs is not None}
        # The sequence and the prompt token of each row of logits that follows the sampled ones.
        self._prompts = [
            (c.sequence, c.sequence.tokens[at + 1]) for c in chunks for at in c.logprobs_at
        ]
        self._logprobs: Tensor | None = None
        self._downloads: list[Callable[[], list[Any]]] = []
        if indices := [*self._sampled, *range(len(rows), len(rows) + len(self._prompts))]:
            chosen = logits.data[upload(indices, logits.data.device), : logits.width]
            self._logprobs = chosen.log_softmax(1)

    def gather(self, sampled_ids: Tensor) -> None:
        """Picks each row's own token and its likeliest tokens, and starts to download them."""
        logprobs, self._logprobs = self._logprobs, None
        if logprobs is None:
            return
        indices = upload(list(self._sampled), logprobs.device, torch.int64)
        prompt_ids = upload([token for _, token in self._prompts], logprobs.device, torch.int64)
        tokens = torch.cat([sampled_ids[indices].long().clamp(min=0), prompt_ids])
        # Always the same number, or the order of ties would depend on what other requests ask for.
        top, top_ids = logprobs.topk(min(MAX_TOP_LOGPROBS, logprobs.shape[1]))
        values = torch.cat([logprobs.gather(1, tokens[:, None]), top], 1)
        values = values.nan_to_num(MASKED_LOGPROB).clamp(min=MASKED_LOGPROB)
        self._downloads = [download(values), download(top_ids)]

    def collect(self) -> dict[SampleRow, Logprobs]:
        """Returns the sampled tokens' logprobs, and adds the prompts' to their sequences."""
        if not self._downloads:
            return {}
        values, top_ids = (wait() for wait in self._downloads)
        rows = [*self._sampled.values(), *(sequence for sequence, _ in self._prompts)]
        found = [
            Logprobs(own, list(zip(ids[: row.sampling.top_logprobs or 0], top, strict=False)))
            for row, (own, *top), ids in zip(rows, values, top_ids, strict=True)
        ]
        for (sequence, _), logprobs in zip(self._prompts, found[len(self._sampled) :], strict=True):
            sequence.prompt_logprobs.append(logprobs)
        return dict(zip(self._sampled.values(), found, strict=False))
