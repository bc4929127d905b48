"""The interface of a model that keeps a cache of its own in place of octavo's paged KV cache."""

from typing import Any, Protocol

import torch
from torch import Tensor


class OwnCacheModel(Protocol):
    """A causal language model's forward pass. `engine/runner/own_cache_runner.py` calls it."""

    device: torch.device

    def __call__(
        self, ids: Tensor, positions: Tensor, mask: Tensor, cache: Any, keep: int
    ) -> tuple[Tensor, Any]:
        """Returns the logits of the last `keep` tokens, [batch, keep, vocabulary], and the cache.

        `ids` and `positions` are [batch, tokens], and `mask` is [batch, cached + tokens] with 0 for
        padding. All are int64. A cache is None at first, and then any nest of dicts, lists and
        objects with tensors in it, whose first dimension is the batch. It may be changed in place.
        """
