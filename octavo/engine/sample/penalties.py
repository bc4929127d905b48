"""The logits processor for the repetition, presence and frequency penalties and `logit_bias`."""

import copy
from array import array
from typing import TYPE_CHECKING

import numpy as np
import torch

from octavo.engine.runner.input_buffers import upload
from octavo.engine.types import Request
from octavo_kernels.ops import Rows

if TYPE_CHECKING:  # a sequence holds its `Penalties`, so that module imports this one
    from octavo.engine.sequence import SampleRow


def apply_penalties(logits: Rows, rows: "list[SampleRow]") -> None:
    """Applies each row's `Penalties`, touching only the logits that they list."""
    edits = {index: row.penalties for index, row in enumerate(rows) if row.penalties}
    if not edits:
        return
    flat, stride = logits.data.view(-1), logits.data.stride(0)
    ids = [np.asarray(each.ids) + index * stride for index, each in edits.items()]
    indices = upload(np.concatenate(ids), flat.device)
    factors = upload(np.concatenate([each.factors for each in edits.values()]), flat.device)
    offsets = upload(np.concatenate([each.offsets for each in edits.values()]), flat.device)
    chosen = flat[indices]
    flat[indices] = torch.where(chosen > 0, chosen / factors, chosen * factors) + offsets


class Penalties:
    """One sequence's penalties and biases, as a short list of edits that grows with its output.

    The logit of `ids[i]` is divided by `factors[i]` if it is positive, and otherwise multiplied by
    it. Then `offsets[i]` is added.
    """

    @classmethod
    def of(cls, request: Request) -> "Penalties | None":
        """Returns the request's penalties, or None if it has neither a penalty nor a bias."""
        sampling = request.sampling
        adds = sampling.presence_penalty or sampling.frequency_penalty or sampling.logit_bias
        return cls(request) if adds or sampling.repetition_penalty != 1 else None

    def __init__(self, request: Request) -> None:
        self._sampling = sampling = request.sampling
        self.ids = array("q", set(request.prompt) if sampling.repetition_penalty != 1 else ())
        self.factors = array("f", [sampling.repetition_penalty]) * len(self.ids)
        self.offsets = array("f", [0]) * len(self.ids)
        self._indices = {token: index for index, token in enumerate(self.ids)}
        self._counts: dict[int, int] = {}  # of each token in the output
        for token, bias in sampling.logit_bias.items():
            self.offsets[self._index_of(token)] = bias
        for token in request.output_tokens:
            self.count(token)

    def count(self, token: int) -> None:
        """Notes one more token of the output."""
        sampling, index = self._sampling, self._index_of(token)
        self._counts[token] = count = self._counts.get(token, 0) + 1
        penalty = sampling.presence_penalty + count * sampling.frequency_penalty
        self.factors[index] = sampling.repetition_penalty
        self.offsets[index] = sampling.logit_bias.get(token, 0) - penalty

    def after(self, token: int) -> "Penalties":
        """Returns a copy that has counted one more token."""
        later = copy.copy(self)
        later.ids, later.factors, later.offsets = self.ids[:], self.factors[:], self.offsets[:]
        later._indices, later._counts = self._indices.copy(), self._counts.copy()
        later.count(token)
        return later

    def _index_of(self, token: int) -> int:
        """Returns a token's index in the list, after adding a neutral edit if it has none."""
        if token not in self._indices:
            self._indices[token] = len(self.ids)
            self.ids.append(token)
            self.factors.append(1)
            self.offsets.append(0)
        return self._indices[token]
