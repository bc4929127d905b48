"""A model that keeps a cache of its own, as the engine drives it."""

from typing import Any, Protocol

import torch
from torch import Tensor


class Stepper(Protocol):
    device: torch.device

    def __call__(
        self, ids: Tensor, positions: Tensor, mask: Tensor, cache: Any, keep: int
    ) -> tuple[Tensor, Any]:
        """Gives the logits of the last `keep` tokens, [batch, keep, vocabulary], and the new cache.

        `ids` and `positions` are [batch, tokens], and `mask` is [batch, cached + tokens] with 0
        for padding. All are int64. A cache is None at first, and then any nest of dicts, lists and
        objects with tensors in it, whose first dimension is the batch. It may be changed in place.
        """
